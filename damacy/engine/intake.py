"""The first stage: requests start to be planned as they come. And how many should come."""

from __future__ import annotations

import math
from collections import deque
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

from damacy.agent.workers import Workers
from damacy.diagnostics.replay.record import PlannedChunks
from damacy.engine.pace import Pace
from damacy.engine.planner import MAX_PLACEMENTS, PlannedBatch, Planner
from damacy.engine.slots import Slots
from damacy.plan.request import BatchRequest

MAX_DEPTH = 64
_BUNDLES_IN_FLIGHT = 16  # whose plans must be affordable together


class PlanJob(NamedTuple):
    request: BatchRequest
    planned: Future[PlannedBatch]

    def planned_chunks(self) -> PlannedChunks | None:
        if not self.planned.done() or self.planned.cancelled() or self.planned.exception():
            return None
        batch = self.planned.result()
        return PlannedChunks(batch.plan.chunks, batch.blobs, [each.uri for each in batch.arrays])


class Intake:
    """Apart from the engine, so that what feeds it does not keep that alive."""

    def __init__(self, planner: Planner, workers: Workers, pace: Pace) -> None:
        self.queue: SimpleQueue[PlanJob | Exception] = SimpleQueue()
        self.undelivered: deque[PlanJob] = deque()
        self._planner, self._workers, self._pace = planner, workers, pace

    def start(self, request: BatchRequest) -> None:
        job = PlanJob(request, self._workers.submit(self._plan, request))
        self.undelivered.append(job)
        self.queue.put(job)

    def _plan(self, request: BatchRequest) -> PlannedBatch:
        self._pace.make_way()
        return self._planner.plan(request)


def depth_and_bundle(planned: PlannedBatch, slots: Slots, staging_waves: int) -> tuple[int, int]:
    """For batches like this one: how many in flight are of use, and how many go in a bundle.

    Enough to keep every wave buffer full, if their plans are of a modest size.
    """
    batches = planned.request.batches
    per_wave = 1 / max(planned.waves / batches, 1 / MAX_DEPTH)
    affordable = MAX_PLACEMENTS * batches // len(planned.plan.placements)
    most = min(slots.batches_each, affordable // _BUNDLES_IN_FLIGHT)
    bundle = max(1, min(int(per_wave), most))
    to_fill = math.ceil((staging_waves + 2) * per_wave)
    return min(to_fill + slots.count * bundle, affordable, MAX_DEPTH), bundle
