"""One rank's part in a group: the cache of its node, and its ties to other nodes."""

from __future__ import annotations

import logging
import re
import time
import weakref
from collections.abc import Callable

from damacy.agent.agent import Agent
from damacy.agent.chunks.pieces import Collection
from damacy.agent.fair_share import ranks_on_node
from damacy.agent.group.formation import Formation
from damacy.agent.group.labels import DeclaredCollections
from damacy.agent.group.node.cache import NodeCache
from damacy.agent.group.node.filling import Filler, Writers
from damacy.agent.group.node.ranks import NodeRanks
from damacy.agent.group.peers import Cluster, Peers
from damacy.agent.group.records import NodeShare
from damacy.agent.group.settings import GroupError, GroupSettings

_log = logging.getLogger("damacy")

_CLOSE_TIMEOUT_S = 1.0


class GroupSession:
    """Joins the group. It has no `cluster` if all ranks are on this node.

    `keys` are the files of a collection that peers may ask for. `earlier` is the `formation` of
    this process's last session with the same settings.
    """

    formation: Formation

    def __init__(
        self,
        settings: GroupSettings,
        cache_bytes: int,
        keys: re.Pattern[str],
        cluster: Cluster | None,
        is_wanted: Callable[[], bool],
        earlier: Formation | None,
    ) -> None:
        self.settings = settings
        self.cache_bytes = cache_bytes  # this rank's part
        self.declared = DeclaredCollections(settings.data, keys)
        self.cache: NodeCache | None = None
        self.peers: Peers | None = None
        self._fillers = weakref.WeakSet[Filler]()
        try:
            self._ranks = NodeRanks(settings, cache_bytes, is_wanted)
            self._writers = Writers(settings, self._ranks)
            try:
                self._join(cluster, is_wanted, earlier)
            except BaseException:
                self.close()
                raise
        except GroupError as error:
            raise GroupError(f"cannot join the group {settings.name!r}: {error}") from None
        self.declared.settled_at = time.monotonic() + settings.peer_timeout_s

    def new_filler(self, agent: Agent) -> Filler | None:
        """For one more reader of the node's cache, if there is one."""
        if not self.cache:
            return None
        filler = Filler(self.cache, self._writers, agent)
        self._fillers.add(filler)
        return filler

    def declare(self, collection: Collection) -> None:
        if self.peers and self.peers.owned:
            self.peers.owned.declare(collection)

    def post(self, key: str, value: str) -> str:
        """Returns the first value that any rank gave for `key`. Both are plain words."""
        first = self._ranks.table.post(key, value)
        return self.peers.membership.post(key, first) if self.peers else first

    def close(self) -> None:
        if self.peers:
            self.peers.close()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for filler in list(self._fillers):  # another thread may still be closing their engines
            filler.stop()
            filler.join(deadline, reads_ended=False)
        self._ranks.close(deadline + _CLOSE_TIMEOUT_S)

    def _join(
        self, cluster: Cluster | None, is_wanted: Callable[[], bool], earlier: Formation | None
    ) -> None:
        ranks, excused = self._ranks, earlier.excused if earlier else set()
        if cluster:
            self.peers = Peers(
                self.settings, cluster, ranks.node, self.cache_bytes, self._writers.advances
            )
            self.peers.membership.join(is_wanted, excused)
            expected = 1 if earlier or ranks.table.is_settled else ranks_on_node() or 1
            parts = self.peers.membership.await_neighbours(expected, is_wanted)
        else:
            parts = ranks.await_all(is_wanted, excused)
        all_parts = (earlier.expected_parts(self.cache_bytes) if earlier else {}) | parts
        first_rank, nbytes = ranks.table.settle(all_parts)
        exporters = self.peers.membership.exporting_ranks() if self.peers else set()
        self.formation = Formation(self.settings, all_parts, exporters)
        if sum(parts.values()) > nbytes:
            _log.warning(
                "the cache of this node keeps the %d bytes that its first ranks gave it, though"
                " their host_cache_bytes now add up to %d; it grows once all have left the group",
                nbytes,
                sum(parts.values()),
            )
        if nbytes:
            self.cache = NodeCache(ranks.files, nbytes, ranks.life)
        if cluster and self.peers:
            share = NodeShare(first_rank, nbytes)
            self.peers.serve(self.new_filler(cluster.agent), self.declared, share, is_wanted)
