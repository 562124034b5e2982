"""Connects the engine to a rank group, whose peers are a tier of the chunk store."""

from __future__ import annotations

import hashlib
import logging
import re
import time
import weakref
from collections.abc import Sequence
from functools import partial

from damacy.agent import Agent, AgentError
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.group.fetching import Fetcher
from damacy.agent.group.labels import Collection
from damacy.agent.group.session import GroupSession
from damacy.agent.group.settings import NODE_SCHEME
from damacy.agent.uris import scheme_of
from damacy.config import Config
from damacy.devices.interface import Device
from damacy.distributed.rank_group import settings_of
from damacy.engine.agent_settings import agent_settings
from damacy.errors import InvalidArgument, OutOfMemory
from damacy.plugins.cluster.handles import GroupHandle
from damacy.plugins.objects.options import StorageOptions
from damacy.store.catalog.arrays import ArrayEntry, storage_format
from damacy.store.catalog.files import FileKey

_log = logging.getLogger("damacy")

_CHUNK_KEY = re.compile(r"(?:c|[0-9]+)(?:[./][0-9]+)*")  # peers get no other file of an array


def group_handle(config: Config) -> GroupHandle:
    assert config.group
    settings = agent_settings(config)
    return GroupHandle(
        partial(settings_of, config.group), config.host_cache_bytes, _CHUNK_KEY, settings
    )


def join(handle: GroupHandle) -> GroupSession:
    try:
        return handle.session()
    except AgentError as error:
        raise InvalidArgument(str(error), "create") from None
    except (OSError, OverflowError, MemoryError) as error:
        raise OutOfMemory(
            f"cannot allocate the group's cache ({error}); lower host_cache_bytes", "create"
        ) from error


class Sharing:
    """An engine's part in a rank group. If it cannot join, it closes the agent and the device."""

    def __init__(self, config: Config, agent: Agent, device: Device) -> None:
        self._group = group_handle(config)
        try:
            self.peers = Fetcher(join(self._group), agent)
        except BaseException:
            agent.close()
            device.close(time.monotonic() + CLOSE_TIMEOUT_S)
            raise
        self._collections = weakref.WeakKeyDictionary[ArrayEntry, Collection | None]()
        self._storage_options = agent.settings.storage_options
        self._warned = False

    def collections(
        self, keys: Sequence[FileKey], unless_direct: bool = False
    ) -> list[Collection | None]:
        """Name the array of each file to the group; None for one that is not shared."""
        return [
            None if unless_direct and array.direct else self._collection(array) for array, _ in keys
        ]

    def close(self) -> None:
        self.peers.stop()
        self._group.close()

    def _collection(self, array: ArrayEntry) -> Collection | None:
        if array not in self._collections:
            self._collections[array] = self._declare(array) if self._can_share(array.uri) else None
        return self._collections[array]

    def _can_share(self, uri: str) -> bool:
        """Whether the group reaches the same store.

        The cache is filled with the options of the first to join, which may lead elsewhere.
        """
        if scheme_of(uri) in ("", NODE_SCHEME):
            return True
        theirs = self._group.session().storage_options
        if StorageOptions(theirs).of(uri) == StorageOptions(self._storage_options).of(uri):
            return True
        if not self._warned:
            self._warned = True
            _log.warning(
                "%r is read without the group, which this process joined with other options for"
                " its store; give all its loaders and pipelines the same storage_options",
                uri,
            )
        return False

    def _declare(self, array: ArrayEntry) -> Collection:
        facts = array.metadata.shape, storage_format(array.metadata)
        collection = Collection(array.uri, hashlib.sha256(repr(facts).encode()).hexdigest()[:16])
        self._group.session().declare(collection)
        return collection
