"""A rank's ties to the ranks of other nodes, and its exports. Only a group with etcd has them."""

from __future__ import annotations

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from damacy.agent.agent import CLOSE_TIMEOUT_S, Agent
from damacy.agent.checksums import crc32
from damacy.agent.chunks.chain import TierChain
from damacy.agent.chunks.tiers import Tier
from damacy.agent.group.exchange import Exchange
from damacy.agent.group.exports import Exports
from damacy.agent.group.labels import DeclaredCollections
from damacy.agent.group.link import Link
from damacy.agent.group.membership import Membership
from damacy.agent.group.node.filling import Filler
from damacy.agent.group.owned_chunks import OwnedChunks
from damacy.agent.group.pull import Pull, Pulled, Wanted
from damacy.agent.group.records import GroupKeys, KeyValueStore, Member, NodeShare
from damacy.agent.group.roster import View
from damacy.agent.group.serving import Server
from damacy.agent.group.settings import GroupError, GroupSettings
from damacy.agent.workers import Workers

_log = logging.getLogger("damacy")

_LEAVE_TIMEOUT_S = 1.0


class Cluster(NamedTuple):
    """What reaches beyond the node."""

    store: KeyValueStore
    open_link: Callable[[str], Link]  # takes the name of its NIXL agent
    agent: Agent  # reads storage for peers
    open_tiers: Callable[[Agent], Sequence[Tier]]  # those between the cache and storage


class Peers:
    """Call `membership.join`, and then `serve`. It closes the cluster's agent."""

    server: Server  # from `serve` on

    def __init__(
        self,
        settings: GroupSettings,
        cluster: Cluster,
        node: str,
        cache_bytes: int,
        advances: Callable[[], int],
    ) -> None:
        crc32()  # so that its absence is an error now
        self.settings = settings
        self.storage_options = cluster.agent.settings.storage_options
        self.owned: OwnedChunks | None = None
        self.exports = None
        if settings.exports:
            self.exports = Exports(settings.exports, cluster.agent, 2 * settings.peer_timeout_s)
        pools = {"cache": cache_bytes} if cache_bytes else {}
        if self.exports:
            pools["relay"] = self.exports.relay.region.nbytes
        keys = GroupKeys(settings.namespace, settings.name, settings.job)
        own = Member(
            agent=keys.agent(settings.rank, secrets.token_hex(8)),
            rank=settings.rank,
            world_size=settings.world_size,
            host=socket.gethostname(),
            pid=os.getpid(),
            transport=settings.transport,
            node=node,
            pools=pools,
            data=list(settings.data),
            exports=dict(settings.exports),
        )
        self.membership = Membership(settings, cluster.store, own)
        self._agent, self._open_tiers = cluster.agent, cluster.open_tiers
        self._below = TierChain(self._agent, ())
        self._pools: tuple[Workers, ...] = ()
        self._link = cluster.open_link(own.agent)
        self.exchange = Exchange(settings, self._link, advances)

    def serve(
        self,
        filler: Filler | None,
        declared: DeclaredCollections,
        share: NodeShare,
        is_wanted: Callable[[], bool],
    ) -> None:
        """Open the node's cache, if it has one, and the exports to peers."""
        if filler:
            self._below = TierChain(self._agent, self._open_tiers(self._agent))
            self.owned = OwnedChunks(self.settings, self._agent, declared, filler, self._below)
            self._link.register(filler.cache.region)
        if self.exports:
            self._link.register(self.exports.relay.region)
        metadata = self._link.metadata()  # before the exchange adds memory that is not for peers
        membership = self.membership
        self.server = Server(membership.own, self.exchange, self.owned, self.exports)
        self._pools = self.server.pools
        self.exchange.start(lambda: membership.view, self.server.serve)
        membership.serve(metadata, share, is_wanted)

    def view(self) -> View:
        """The members now. Raises GroupError if another process has taken this rank."""
        if displaced := self.membership.displaced:
            raise GroupError(displaced)
        return self.membership.view

    def pull(self, peer: Member, wanted: Wanted) -> Future[Pulled]:
        return Pull(self.exchange, self.server.quick, peer, wanted).outcome

    def close(self) -> None:
        """The entry goes first, so that peers stop asking before there is no one to answer."""
        started = time.monotonic()
        self.exchange.stop_asking()
        self.membership.leave(started + _LEAVE_TIMEOUT_S)
        self.exchange.await_quiet(started + _LEAVE_TIMEOUT_S)
        filler = self.owned.filler if self.owned else None
        for part in filter(None, [filler, self._below, self.exports, *self._pools]):
            part.stop()
        deadline = started + CLOSE_TIMEOUT_S / 2
        if not self.exchange.close(deadline):
            _log.warning("left the group while a peer is stuck; the cache stays allocated")
        reads_ended = self._agent.close(deadline - time.monotonic())
        reads_ended &= self._below.join(deadline)
        if filler:
            filler.join(deadline, reads_ended)
        for pool in self._pools:
            pool.join(deadline)
