"""A wave: the chunks that share one upload and one call of the decoder.

It is a run of segments, each part of one batch. A large batch takes several waves, and small
batches share one, since a GPU decoder needs thousands of streams a call. The chunks' bytes stay
in the chunk store: a wave has only its tables, and a list of moves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from damacy.agent.arrays import Ints2
from damacy.agent.chunks.pieces import Release
from damacy.agent.memory import Lease
from damacy.devices.interface import AssemblyStep
from damacy.engine.fetch import Fetched
from damacy.engine.planner import PlannedBatch
from damacy.formats.metadata import Bytes
from damacy.plan.compiled import table_room, take_chunks
from damacy.plan.tables import USAGE, Limits
from damacy.plan.waves import MAX_SEGMENTS, WaveRules


@dataclass
class Segment:
    """The chunks of one batch within a wave."""

    batch: PlannedBatch
    fetched: Fetched  # that of its first chunk
    rows: range  # of the batch's chunks
    step: AssemblyStep | None = None  # once it is prepared, unless its batch has failed

    @property
    def ends_batch(self) -> bool:
        return self.rows.stop == len(self.batch.plan.chunks)


class Wave:
    """Segments, and the pinned buffer for their tables."""

    def __init__(self, lease: Lease, limits: Limits, rules: WaveRules) -> None:
        self.segments: list[Segment] = []
        self.moves: list[Ints2] = []
        self.reserved = np.zeros(1, USAGE)
        self._lease = lease
        self._limits, self._rules = limits, rules
        self._releases: list[Release] = [lease.release]

    @property
    def fullness(self) -> float:
        """The largest share that it uses of any limit."""
        used, limits = self.reserved[0], self._limits
        work = used["decoded_bytes"] + used["scratch_bytes"]
        return float(max(used["staged_bytes"] / limits.input_bytes, work / limits.work_bytes))

    def take(self, fetched: Fetched, first: int) -> int:
        """Add as many chunks from `first` on as fit. Returns the first one left."""
        if len(self.segments) == MAX_SEGMENTS:
            return first
        stop, moves = take_chunks(
            fetched.batch.plan, first, fetched.rows.stop, self._limits, self._rules, self.reserved
        )
        if stop > first:
            last = self.segments[-1] if self.segments else None
            if last and last.batch is fetched.batch:
                last.rows = range(last.rows.start, stop)
            else:
                self.segments.append(Segment(fetched.batch, fetched, range(first, stop)))
            self._releases.append(fetched.hold())
            if len(moves):
                self.moves.append(moves)
        return stop

    def table_buffer(self) -> tuple[Bytes, bool]:
        """Return room for the tables, and whether it is pinned. A lone chunk's may not be."""
        nbytes = table_room(self.reserved)
        if nbytes <= self._rules.table_bytes:
            return self._lease.bytes, True
        return np.empty(nbytes, np.uint8), False

    def release(self) -> None:
        """Give back the tables' buffer and the chunks' bytes."""
        while self._releases:
            self._releases.pop()()
