"""A wave: the chunks that share one buffer and one call of the decoder.

It is a run of segments, each part of one batch. A large batch takes several waves, and small
batches share one, since a GPU decoder needs thousands of streams a call.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from damacy.agent import Agent, Transfer
from damacy.agent.arrays import Ints2
from damacy.agent.memory import Lease
from damacy.devices.interface import AssemblyStep, Device
from damacy.diagnostics.nvtx import traced
from damacy.engine.planner import PlannedBatch
from damacy.plan.compiled import take_chunks
from damacy.plan.tables import USAGE
from damacy.plan.waves import MAX_SEGMENTS, WaveBuffer, range_padding

if TYPE_CHECKING:
    from damacy.engine.sharing import Sharing


@dataclass
class Segment:
    """The chunks of one batch within a wave."""

    batch: PlannedBatch
    rows: range  # of the batch's chunks
    transfers: list[tuple[Ints2, Transfer]]  # each with its reads
    step: AssemblyStep | None = None  # once it is prepared, unless its batch has failed

    @property
    def ends_batch(self) -> bool:
        return self.rows.stop == len(self.batch.plan.chunks)


class Wave:
    """A staging buffer, and the segments that are being fetched into it."""

    def __init__(self, lease: Lease, device: Device, agent: Agent, sharing: Sharing | None) -> None:
        self.lease = lease
        self.segments: list[Segment] = []
        self.moves: list[Ints2] = []
        self.reserved = np.zeros(1, USAGE)
        self._limits = device.limits
        self._agent = agent
        self._sharing = sharing
        direct, cache = device.direct, device.host_cache
        self._regions = device.staging, direct.region if direct else None, cache
        self._buffer = WaveBuffer(
            lease.start,
            lease.address,
            cache.address if cache else 0,
            device.label != "cpu" and bool(direct or cache),
            range_padding(bool(direct)),
            agent.settings.max_read_bytes,
        )

    @traced("fetch")
    def take(self, batch: PlannedBatch, first: int) -> int:
        """Start to fetch as many chunks from `first` on as fit. Returns the first one left."""
        if len(self.segments) == MAX_SEGMENTS:
            return first
        rows = batch.rows_among(first, len(batch.plan.chunks))
        stop, *tables, moves = take_chunks(
            batch.plan, batch.chunk_sources, first, self._limits, self._buffer, self.reserved, rows
        )
        if stop > first:
            transfers = [
                self._sharing.gather(batch, range(first, stop), self.lease.start)
                if self._sharing and region is self._regions[0]
                else (reads, self._agent.gather(batch.blobs, reads, region))
                for reads, region in zip(tables, self._regions, strict=True)
                if region and len(reads)
            ]
            self.segments.append(Segment(batch, range(first, stop), transfers))
            if len(moves):
                self.moves.append(moves)
        return stop
