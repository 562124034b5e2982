"""A wave: the chunks that share one buffer and one call of the decoder.

It is a run of segments, each part of one batch. A large batch takes several waves, and small
batches share one, since a GPU decoder needs thousands of streams a call.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from damacy.agent import Agent, Transfer
from damacy.agent.backend import TARGET
from damacy.agent.memory import Lease
from damacy.compiled import Ints2
from damacy.engine.planner import PlannedBatch
from damacy.plan.tables import USAGE, Limits
from damacy.plan.waves import take_chunks


@dataclass(frozen=True)
class Segment:
    batch: PlannedBatch
    rows: range  # of the batch's chunks
    sources: range  # the same chunks, as rows of the wave
    reads: Ints2
    transfer: Transfer

    @property
    def ends_batch(self) -> bool:
        return self.rows.stop == len(self.batch.plan.chunks)

    def row_of(self, source: int) -> int:
        return self.rows[source - self.sources.start]


class Wave:
    def __init__(self, lease: Lease, limits: Limits, agent: Agent) -> None:
        self.lease = lease
        self.segments: list[Segment] = []
        self.reserved = np.zeros(1, USAGE)
        self._limits = limits
        self._agent = agent

    def take(self, batch: PlannedBatch, first: int) -> int:
        """Start to fetch as many chunks from `first` on as fit. Returns the first one left."""
        before = int(self.reserved["chunks"][0])
        room = len(batch.plan.ranges) - int(batch.plan.chunks["first_range"][first])
        reads = np.empty((room, 4), np.int64)
        longest = self._agent.settings.max_read_bytes
        stop, n_reads = take_chunks(batch.plan, first, self._limits, longest, self.reserved, reads)
        if stop > first:
            reads = reads[:n_reads]
            reads[:, TARGET] += self.lease.start
            transfer = self._agent.gather(batch.blobs, reads, self.lease.pool.region)
            sources = range(before, before + stop - first)
            self.segments.append(Segment(batch, range(first, stop), sources, reads, transfer))
        return stop
