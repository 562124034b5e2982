"""Holds a bucket's two HTTP clients, and chooses between them."""

from __future__ import annotations

from datetime import timedelta
from enum import Enum, auto
from pathlib import Path
from typing import Any

from damacy.plugins.objects.connector import Access
from damacy.plugins.objects.obstore_runtime import check_obstore_runs, obstore_runs
from damacy.plugins.objects.options import BucketOptions
from damacy.plugins.objects.urllib3_store import Urllib3Store


class Via(Enum):
    OBSTORE_IF_ABLE = auto()
    URLLIB3_IF_ABLE = auto()
    OBSTORE_ONLY = auto()


class Clients:
    def __init__(self, access: Access, options: BucketOptions) -> None:
        self.access = access
        self.urllib3 = access.address and Urllib3Store(access.address, access.ca_bundle, options)
        self._obstore = access.store and _new_obstore(access, options)

    def store(self, via: Via) -> Any:
        """Raises an AgentError if it takes obstore, and that does not run in this process."""
        if self.urllib3 and via is Via.URLLIB3_IF_ABLE:
            return self.urllib3
        if self.urllib3 and via is Via.OBSTORE_IF_ABLE and not (self._obstore and obstore_runs()):
            return self.urllib3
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
