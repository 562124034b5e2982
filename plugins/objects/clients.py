"""Holds a bucket's two HTTP clients, and chooses between them."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import timedelta
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import obstore

from damacy.agent.thread_limits import spare_bytes
from damacy.plugins.compiled import ObstoreCall
from damacy.plugins.objects.connector import Access
from damacy.plugins.objects.faults import FaultKind, RequestFault
from damacy.plugins.objects.obstore_runtime import check_obstore_runs, obstore_runs
from damacy.plugins.objects.options import BucketOptions
from damacy.plugins.objects.urllib3_store import Urllib3Store


class Via(Enum):
    OBSTORE_IF_ABLE = auto()
    URLLIB3_IF_ABLE = auto()
    OBSTORE_ONLY = auto()


class ObstoreClient:
    """What gives an ObstoreCall needs an ObstoreLoop as the running loop."""

    def __init__(self, access: Access, options: BucketOptions) -> None:
        self._store = _new_obstore(access, options)
        self._key = access.obstore_key

    def head(self, key: str) -> Any:
        return obstore.head(self._store, self._key(key))

    def get(self, key: str, *, options: Any) -> Any:
        return obstore.get(self._store, self._key(key), options=options)

    def start_head(self, key: str) -> ObstoreCall:
        return cast(ObstoreCall, obstore.head_async(self._store, self._key(key)))

    def start_get(self, key: str, options: Any) -> ObstoreCall:
        return cast(ObstoreCall, obstore.get_async(self._store, self._key(key), options=options))

    def pages(self, prefix: str, keys: int) -> Callable[[], ObstoreCall]:
        """Each call starts to get so many more, or else ends with StopAsyncIteration."""
        stream = obstore.list(self._store, prefix or None, chunk_size=keys)
        return cast(Callable[[], ObstoreCall], stream.__anext__)

    def start_folders(self, prefix: str) -> ObstoreCall:
        return cast(ObstoreCall, obstore.list_with_delimiter_async(self._store, prefix or None))


class Clients:
    def __init__(self, access: Access, options: BucketOptions) -> None:
        self.access = access
        self.urllib3 = access.address and Urllib3Store(access.address, access.ca_bundle, options)
        self._obstore = ObstoreClient(access, options) if access.store else None

    @cached_property
    def asynchronous(self) -> ObstoreClient | None:
        """None under a limit on address space too: obstore ends such calls on ever more threads."""
        return self._obstore if spare_bytes() == math.inf and obstore_runs() else None

    def store(self, via: Via) -> Any:
        """For a request that blocks. Raises an AgentError if it needs obstore in a fork."""
        if self.urllib3 and via is Via.URLLIB3_IF_ABLE:
            return self.urllib3
        shuns_obstore = self.access.may_leak_token or not self._obstore
        if self.urllib3 and via is Via.OBSTORE_IF_ABLE and (shuns_obstore or not obstore_runs()):
            return self.urllib3
        if not self._obstore:
            raise RequestFault(FaultKind.REFUSED, "only obstore can make this request")
        check_obstore_runs()
        return self._obstore


def _new_obstore(access: Access, options: BucketOptions) -> Any:
    stall = timedelta(seconds=min(options.stall_timeout_s, options.deadline_s))
    client_options: dict[str, Any] = {
        "allow_http": True,  # only an endpoint that says http:// uses it
        "connect_timeout": stall,
        "read_timeout": stall,
        "timeout": timedelta(seconds=options.deadline_s),
    }
    if access.headers:
        client_options["default_headers"] = dict(access.headers)
    if access.ca_bundle:
        client_options["root_certificate"] = Path(access.ca_bundle).read_bytes()
    arguments: dict[str, Any] = {"config": dict(access.config)} if access.config else {}
    if credential := access.credential:
        # Not in `config`, where obstore would mix it with the environment's.
        arguments["credential_provider"] = lambda: {**credential, "expires_at": None}
    # Its own retries cannot be stopped by close(), and leave out some faults.
    retry_config = {"max_retries": 0}
    return access.store(
        access.name, client_options=client_options, retry_config=retry_config, **arguments
    )
