"""Connects the engine to a rank group, whose node cache and peers are tiers of its store."""

from __future__ import annotations

import hashlib
import logging
import re
import time
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from damacy.agent import Agent, AgentError, Blob, Region
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.chunks.pieces import Collection
from damacy.agent.fair_share import memory_limit
from damacy.agent.group.node.mapping import fault_in
from damacy.agent.group.node_tier import NodeTier
from damacy.agent.group.peer_tier import PeerTier
from damacy.agent.group.session import GroupSession
from damacy.agent.group.settings import NODE_SCHEME
from damacy.agent.uris import scheme_of
from damacy.config import Config
from damacy.devices.interface import Device
from damacy.distributed.rank_group import settings_of
from damacy.distributed.snapshots import SnapshotAgreement
from damacy.engine.agent_settings import agent_settings
from damacy.engine.disk_tier import disk_tier
from damacy.engine.packed_collections import blobs_of, with_key
from damacy.errors import InvalidArgument, OutOfMemory
from damacy.plugins.cluster.handles import GroupHandle
from damacy.plugins.objects.options import StorageOptions
from damacy.store.catalog.arrays import ArrayEntry, storage_format
from damacy.store.catalog.files import FileKey
from damacy.store.locations import snapshots_of

_log = logging.getLogger("damacy")

_SERVERS_KEPT = 1 << 16  # one for each blob
_CHUNK_KEY = re.compile(r"(?:c|[0-9]+)(?:[./][0-9]+)*")  # peers get no other file of an array


def group_handle(config: Config) -> GroupHandle:
    assert config.group
    settings = agent_settings(config)
    return GroupHandle(
        partial(settings_of, config.group),
        config.host_cache_bytes,
        _CHUNK_KEY,
        settings,
        partial(disk_tier, config),
    )


def join(handle: GroupHandle) -> GroupSession:
    try:
        return handle.session()
    except AgentError as error:
        raise InvalidArgument(str(error), "create") from None
    except (OSError, OverflowError, MemoryError) as error:
        raise _no_room(error) from error


def _pin(device: Device, cache: Region) -> None:
    if device.label == "cpu":  # its pages cost nothing until they are used
        return
    if cache.nbytes >= (limit := memory_limit()):
        raise _no_room(f"the ranks of this node give it {cache.nbytes} bytes, of {limit} in all")
    try:
        fault_in(cache)
        device.pin(cache)
    except OutOfMemory as error:
        raise _no_room(error) from error


def _no_room(reason: object) -> OutOfMemory:
    return OutOfMemory(
        f"cannot allocate the group's cache ({reason}); lower host_cache_bytes", "create"
    )


class Sharing:
    """An engine's part in a rank group. If it cannot join, it closes the agent and the device."""

    def __init__(self, config: Config, agent: Agent, device: Device) -> None:
        self._group = group_handle(config)
        try:
            session = join(self._group)
            if session.cache:
                _pin(device, agent.register(session.cache.region))
        except BaseException:
            self._group.close()
            agent.close()
            device.close(time.monotonic() + CLOSE_TIMEOUT_S)
            raise
        filler, peers = session.new_filler(agent), session.peers
        self.node = NodeTier(filler, peers) if filler else None
        self.peers = PeerTier(peers, agent.settings) if peers else None
        self._collections = weakref.WeakKeyDictionary[ArrayEntry, Collection | None]()
        self._server_of = lru_cache(_SERVERS_KEPT)(agent.server_of)
        self._own_options = StorageOptions(agent.settings.storage_options)
        self._group_options = StorageOptions(peers.storage_options if peers else {})
        self._agreement = SnapshotAgreement()
        self._warned = False

    def collections(
        self, keys: Sequence[FileKey], blobs: Sequence[Blob], unless_direct: bool = False
    ) -> list[Collection | None]:
        """Name the array of each file to other nodes; None for one that they are not asked for."""
        return [
            with_key(self._collection(array), array, number, blob, self._server_of)
            if array.packed_in
            else (None if unless_direct and array.direct else self._collection(array))
            for (array, number), blob in (zip(keys, blobs, strict=True) if self.peers else ())
        ]

    def agree_on_snapshot(self, named: str, pinned: str) -> None:
        """Raise if another rank has pinned the same branch to another snapshot."""
        self._agreement.check(named, snapshots_of([pinned]), self._group.session().post)

    def close_at_exit(self, close_engine: Callable[[], None]) -> None:
        """Have this method called before the process leaves the group."""
        self._group.close_reader = weakref.WeakMethod(close_engine)

    def stop(self) -> None:
        if self.node:
            self.node.filler.stop()

    def close(self, deadline: float, reads_ended: bool) -> None:
        """Leave the group. Other ranks take over this one's claims, if their reads have ended."""
        if self.node:
            self.node.filler.join(deadline, reads_ended)
        self._group.close()

    def _collection(self, array: ArrayEntry) -> Collection | None:
        if array not in self._collections:
            self._collections[array] = self._declare(array) if self._can_share(array) else None
        return self._collections[array]

    def _can_share(self, array: ArrayEntry) -> bool:
        """Whether other nodes reach the same store.

        A rank serves them with the options of the first to join, which may lead elsewhere.
        """
        uri = array.uri
        if scheme_of(uri) in ("", NODE_SCHEME) and not array.packed_in:
            return True
        theirs, ours = self._group_options, self._own_options
        # References may lead to any bucket.
        if theirs == ours if array.packed_in else theirs.of(uri) == ours.of(uri):
            return True
        if not self._warned:
            self._warned = True
            _log.warning(
                "%r is read without the group's other nodes: this process joined with other options"
                " for its store; give all its loaders and pipelines the same storage_options",
                uri,
            )
        return False

    def _declare(self, array: ArrayEntry) -> Collection:
        facts = array.metadata.shape, storage_format(array.metadata)
        collection = Collection(array.uri, hashlib.sha256(repr(facts).encode()).hexdigest()[:16])
        if array.packed_in:
            collection = collection._replace(locate=partial(blobs_of, array.packed_in, array.uri))
        else:
            collection = collection._replace(server=self._server_of(array.uri))
        self._group.session().declare(collection)
        return collection
