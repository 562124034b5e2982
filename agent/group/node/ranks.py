"""This process among the ranks of its node. A *life* is one stay of one process as a rank."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Callable, Set

from damacy.agent.group.node.meeting import Meeting, meet
from damacy.agent.group.node.rank_table import RankRecord, RankTable
from damacy.agent.group.settings import (
    MAX_WORLD_SIZE,
    GroupError,
    GroupSettings,
    check_wanted,
    missing_ranks,
)
from damacy.agent.transfer import Transfer
from damacy.agent.workers import join_threads, start_thread

_BEATS_PER_TIMEOUT = 8
_RETRY_S = 0.01


class NodeRanks:
    """Meets the others. Its thread greets those that come later, and shows what this one does."""

    def __init__(self, settings: GroupSettings, cache_bytes: int, is_wanted: Callable[[], bool]):
        # With etcd, a rank whose neighbours are all frozen can be a node by itself.
        timeout_s = settings.peer_timeout_s if settings.endpoints else settings.join_timeout_s
        meeting = meet(settings, timeout_s, is_wanted)
        if not (meeting or settings.endpoints):
            raise GroupError(f"its ranks on this node were silent for {timeout_s:g} s; end them")
        self._meeting = meeting or Meeting.found(None, settings)
        self.files, self.node = self._meeting.files, self._meeting.node.hex()
        self.table = RankTable(self._meeting)
        self.life = (1 + secrets.randbits(40)) * MAX_WORLD_SIZE + settings.rank
        self.reads: set[Transfer] = set()  # into the cache, which others may be waiting for
        self._settings = settings
        self._record = RankRecord(os.getpid(), cache_bytes, 0, 0)
        self._stopped = False
        try:
            self.table.try_lock(self.life)
            if not settings.endpoints:  # else etcd decides who has a rank
                self._take_rank()
            self.table.write(settings.rank, self._record)
            self._thread = start_thread("group-node", self._run, frozenset())
        except BaseException:
            self._meeting.close()
            raise

    def await_all(
        self, is_wanted: Callable[[], bool], excused: Set[int] = frozenset()
    ) -> dict[int, int]:
        """Wait until all but the excused are here, or were. Returns the cache bytes by rank."""
        settings = self._settings
        deadline = time.monotonic() + settings.join_timeout_s
        while True:
            records = self.table.others() | {settings.rank: self._record}
            if len(records.keys() | excused) == settings.world_size or self.table.is_settled:
                return {rank: record.cache_bytes for rank, record in records.items()}
            if time.monotonic() > deadline:
                raise GroupError(missing_ranks(settings, records, "on this node"))
            check_wanted(is_wanted)
            time.sleep(_RETRY_S)

    @property
    def advances(self) -> int:
        return self._record.advances

    def is_alive(self, life: int) -> bool:
        return life == self.life or self.table.is_locked(life)

    def record_of(self, life: int) -> RankRecord:
        return self.table.read(rank_of(life))

    def close(self, deadline: float) -> None:
        """The others take this process for dead from now on, so no claim of it may be left."""
        self._stopped = True
        self._meeting.stop_greeting()
        if join_threads([self._thread], deadline):
            self._meeting.close()

    def _take_rank(self) -> None:
        settings, theirs = self._settings, self._meeting.world_size
        if theirs != settings.world_size:
            raise GroupError(
                f"its ranks on this node have world_size={theirs}, but rank {settings.rank} has"
                f" {settings.world_size}; give all the same"
            )
        deadline = time.monotonic() + settings.peer_timeout_s  # its holder may be about to end
        while not self.table.try_lock(settings.rank):
            if time.monotonic() > deadline:
                raise GroupError(
                    f"rank {settings.rank} (process {self.record_of(self.life).pid}) is running,"
                    f" and this process is rank {settings.rank} too; give each process its own"
                    " rank, and each job its own name"
                )
            time.sleep(_RETRY_S)

    def _run(self) -> None:
        progress: object = {}
        while not self._stopped:
            self._meeting.greet(self._settings.peer_timeout_s / _BEATS_PER_TIMEOUT)
            before, progress = progress, {id(read): read.progress() for read in self.reads.copy()}
            beats, advances = self._record.beats + 1, self._record.advances + (progress != before)
            self._record = self._record._replace(beats=beats, advances=advances)
            self.table.write(self._settings.rank, self._record)


def rank_of(life: int) -> int:
    return life % MAX_WORLD_SIZE
