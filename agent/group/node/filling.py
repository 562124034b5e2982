"""Sees claimed pieces into the node's cache: this rank's own, and those of ranks that fail.

All of it runs on threads of its own. Other ranks wait for what this one has claimed, so that must
not depend on whether its training loop takes batches.
"""

from __future__ import annotations

import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints, Ints2, ints
from damacy.agent.backend import BLOB, Failures
from damacy.agent.cache import CacheLookup
from damacy.agent.chunks.pieces import Blobs, Reads, Release
from damacy.agent.chunks.tiers import Read
from damacy.agent.compiled import whole_reads
from damacy.agent.errors import AgentClosed, TransferTimeout
from damacy.agent.group.node.cache import ABANDONED, DISCARDED, FILLED, NodeCache, NodeKeys
from damacy.agent.group.node.ranks import NodeRanks, rank_of
from damacy.agent.group.settings import GroupSettings
from damacy.agent.transfer import Transfer
from damacy.agent.workers import Workers

_log = logging.getLogger("damacy")

_PUBLISHERS, _WAITERS = 16, 4
_LOOK_S = 0.02  # between two looks at whether a writer is alive


class Lookup(NamedTuple):
    """Some pieces, what the cache has of them, and how to read them."""

    source: Blobs
    pieces: Ints2
    found: CacheLookup
    below: Read


@dataclass
class _Watched:
    """Times are counted in looks, so that they stand still while this process does."""

    beats: int = -1
    advances: int = -1
    pieces: int = -1
    silent_s: float = 0.0
    idle_s: float = 0.0


class Writers:
    """The lives of this node that are not worth waiting for. Safe between threads."""

    def __init__(self, settings: GroupSettings, ranks: NodeRanks) -> None:
        self.is_alive, self.own_reads = ranks.is_alive, ranks.reads
        self._settings = settings
        self._ranks = ranks
        self._stalled: dict[int, tuple[int, float]] = {}  # its beats then, and until when
        self._seen_advances = 0

    def advances(self) -> int:
        """It goes up while the reads move on that this rank makes, or waits for."""
        return self._ranks.advances + self._seen_advances

    def passed_over(self) -> Ints:
        for life, (beats, until) in list(self._stalled.items()):
            has_woken = self._ranks.record_of(life).beats != beats
            if not self.is_alive(life) or (has_woken and time.monotonic() > until):
                self._stalled.pop(life, None)
        return ints(list(self._stalled))

    def has_stalled(self, life: int, pieces: int, watched: _Watched) -> bool:
        """Call it after each look, with the number of pieces that are still awaited of it."""
        settings, record = self._settings, self._ranks.record_of(life)
        watched.silent_s = watched.silent_s + _LOOK_S if record.beats == watched.beats else 0
        # Its pieces are published only when all of their read has landed, which may take long.
        has_moved = (pieces, record.advances) != (watched.pieces, watched.advances)
        self._seen_advances += has_moved
        watched.idle_s = 0 if has_moved else watched.idle_s + _LOOK_S
        watched.beats, watched.advances, watched.pieces = record.beats, record.advances, pieces
        if watched.silent_s > settings.peer_timeout_s:
            shunned_s, reason = 0.0, f"it was silent for {settings.peer_timeout_s:g} s"
        elif watched.idle_s > settings.patience_s:
            shunned_s = settings.patience_s
            reason = f"it completed no read in {settings.patience_s:g} s"
        else:
            return life in self._stalled
        verdict = record.beats, time.monotonic() + shunned_s
        if self._stalled.setdefault(life, verdict) is verdict and life != self._ranks.life:
            _log.warning(
                "doing without rank %d (process %d): %s", rank_of(life), record.pid, reason
            )
        return True


class Filler:
    """For one reader of the node's cache, with one way to storage."""

    def __init__(self, cache: NodeCache, writers: Writers, agent: Agent) -> None:
        self.cache = cache
        self._keys = NodeKeys(agent)
        self._writers = writers
        self._publishers = Workers("node-fill", _PUBLISHERS)
        self.waiters = Workers("node-wait", _WAITERS)
        self._claims: dict[object, Ints] = {}  # entries that a read may be writing
        self._lock = threading.Lock()
        self._stopped = False

    def look_up(self, source: Blobs, pieces: Ints2, may_claim: Ints, below: Read) -> Lookup:
        """The rows that it gives as CLAIMED must go to `fill` at once."""
        self._check_open()
        keys, passed_over = self._keys.of(source), self._writers.passed_over()
        return Lookup(
            source, pieces, self.cache.look_up(keys, pieces, may_claim, passed_over), below
        )

    def fill(self, lookup: Lookup, rows: Ints) -> tuple[Transfer, Future[Failures]]:
        """Start to read claimed rows. The future ends once other ranks can use them."""
        entries, claim = lookup.found.entry[rows], object()
        with self._lock:
            if self._stopped:
                self.cache.release(entries, ABANDONED)
            self._check_open()
            self._claims[claim] = entries
        try:
            region = self.cache.region
            reads = whole_reads(lookup.pieces, rows, lookup.found.address, region.address)
            transfer = lookup.below(Reads(lookup.source, reads, region, hold=self._hold))
            published = self._publishers.submit(self._publish, claim, reads, transfer)
        except BaseException:
            self._lose(claim)
            raise
        own_reads = self._writers.own_reads
        own_reads.add(transfer)
        published.add_done_callback(lambda _: own_reads.discard(transfer))
        return transfer, published

    def wait(self, lookup: Lookup, rows: Ints) -> Ints:
        """For rows that others have claimed. Returns those that will not be there."""
        cache, entries = self.cache, lookup.found.entry
        watched: dict[int, _Watched] = {}
        lost = [rows[:0]]
        while len(rows):
            self._check_open()
            states = cache.await_writers(entries[rows], _LOOK_S)
            awaited = states != FILLED
            for state in set(states.tolist()) - {FILLED}:
                chosen = states == state
                if state == ABANDONED or (state > 0 and not self._writers.is_alive(state)):
                    taken = np.flatnonzero(chosen)[cache.take_over(entries[rows[chosen]], state)]
                    if len(taken):  # each has one try
                        self.fill(lookup, rows[taken])[1].result()
                        failed = cache.await_writers(entries[rows[taken]], 0) != FILLED
                        lost.append(rows[taken[failed]])
                        awaited[taken] = False
                elif state == DISCARDED or self._writers.has_stalled(
                    state, int(chosen.sum()), watched.setdefault(state, _Watched())
                ):
                    lost.append(rows[chosen])
                    awaited[chosen] = False
            rows = rows[awaited]
        return np.sort(np.concatenate(lost))

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        self._publishers.stop()
        self.waiters.stop()

    def join(self, deadline: float, reads_ended: bool) -> bool:
        """Give up the claims that are left. Their room is lost unless all reads have ended."""
        ended = [workers.join(deadline) for workers in (self._publishers, self.waiters)]
        while self._claims:
            self.cache.release(self._claims.popitem()[1], ABANDONED if reads_ended else DISCARDED)
        return all(ended)

    def _hold(self) -> Release:
        """What has landed is never written again, so the cache need only stay mapped."""
        return [self.cache].clear

    def _check_open(self) -> None:
        if self._stopped:
            raise AgentClosed("this rank has left the group")

    def _publish(self, claim: object, reads: Ints2, transfer: Transfer) -> Failures:
        try:
            failures = transfer.failures()
        except BaseException:
            self._lose(claim)
            raise
        with self._lock:
            self._check_open()  # a read that was stopped may seem to have ended
            entries = self._claims.pop(claim)
        # Only this rank has the index that could settle a doubt, and it may yet use these bytes.
        if doubted := transfer.doubted:
            self.cache.release(entries[np.isin(reads[:, BLOB], list(doubted))], DISCARDED)
        if any(isinstance(error, TransferTimeout) for error in failures.values()):
            self.cache.release(entries, DISCARDED)  # other rows may not have ended either
        self.cache.release(entries[list(failures)], ABANDONED)
        self.cache.release(np.delete(entries, list(failures)), FILLED)
        return failures

    def _lose(self, claim: object) -> None:
        """Its reads may go on. While it closes, `join` will know better."""
        with self._lock:
            if not self._stopped:
                self.cache.release(self._claims.pop(claim), DISCARDED)
