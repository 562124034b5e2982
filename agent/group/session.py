"""One rank's part in a group: its cache, its exports, and its ties to the others."""

from __future__ import annotations

import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future

from damacy.agent.agent import CLOSE_TIMEOUT_S, Agent
from damacy.agent.group.checksums import crc32c
from damacy.agent.group.exchange import Exchange
from damacy.agent.group.exports import Exports
from damacy.agent.group.labels import Collection, DeclaredCollections
from damacy.agent.group.link import Link
from damacy.agent.group.membership import Membership
from damacy.agent.group.owned_chunks import OwnedChunks
from damacy.agent.group.pull import Pull, Pulled, Wanted
from damacy.agent.group.records import GroupKeys, KeyValueStore, Member
from damacy.agent.group.serving import Server
from damacy.agent.group.settings import GroupSettings

_log = logging.getLogger("damacy")

_LEAVE_TIMEOUT_S = 1.0


class GroupSession:
    """`agent` reads storage for the group, and is closed with it. `keys` are those it may read."""

    def __init__(
        self,
        settings: GroupSettings,
        cache_bytes: int,
        keys: re.Pattern[str],
        agent: Agent,
        store: KeyValueStore,
        open_link: Callable[[str], Link],
        is_wanted: Callable[[], bool],
    ) -> None:
        crc32c()  # so that its absence is an error now
        self.settings = settings
        self.storage_options = agent.settings.storage_options
        self.declared = DeclaredCollections(settings.data, keys)
        self.owned = (
            OwnedChunks(settings, agent, self.declared, cache_bytes) if cache_bytes else None
        )
        self.exports = None
        pools = {"cache": self.owned.cache.region} if self.owned else {}
        if settings.exports:
            self.exports = Exports(settings.exports, agent, 2 * settings.peer_timeout_s)
            pools["relay"] = self.exports.relay.region
        self._agent = agent

        name = GroupKeys(settings.namespace, settings.name, settings.job).agent(
            settings.rank, secrets.token_hex(8)
        )
        link = open_link(name)
        try:
            for region in pools.values():
                link.register(region)
            metadata = link.metadata()  # before the exchange adds memory that is not for peers
            self.exchange = Exchange(settings, link)
        except BaseException:
            link.close()
            raise
        own = Member(
            agent=name,
            rank=settings.rank,
            world_size=settings.world_size,
            host=socket.gethostname(),
            pid=os.getpid(),
            transport=settings.transport,
            pools={pool: region.nbytes for pool, region in pools.items()},
            data=list(settings.data),
            exports=dict(settings.exports),
        )
        self.membership = membership = Membership(settings, store, own, metadata)
        self.server = Server(own, self.exchange, self.owned, self.exports)
        self.exchange.start(lambda: membership.view, self.server.serve)
        try:
            membership.join(is_wanted)
        except BaseException:
            self.close()
            raise
        self.declared.settled_at = time.monotonic() + settings.peer_timeout_s

    def declare(self, collection: Collection) -> None:
        if self.owned:
            self.owned.declare(collection)

    def pull(self, peer: Member, wanted: Wanted) -> Future[Pulled]:
        return Pull(self.exchange, self.server.quick, peer, wanted).outcome

    def close(self) -> None:
        """The entry goes first, so that peers stop asking before there is no one to answer."""
        started = time.monotonic()
        self.membership.leave(started + _LEAVE_TIMEOUT_S)
        for part in filter(None, [self.owned, self.exports]):
            part.close()
        for pool in self.server.pools:
            pool.stop()
        deadline = started + CLOSE_TIMEOUT_S / 2
        if not self.exchange.close(deadline):
            _log.warning("left the group while a peer is stuck; the cache stays allocated")
        self._agent.close(deadline - time.monotonic())
        for pool in self.server.pools:
            pool.join(deadline)
