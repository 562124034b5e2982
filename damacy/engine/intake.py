"""The first stage: requests start to be planned as they come."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

from damacy.agent.arrays import ints
from damacy.agent.workers import Workers
from damacy.diagnostics.replay.record import PlannedChunks
from damacy.engine.pace import Pace
from damacy.engine.planner import PlannedBatch, Planner
from damacy.plan.request import BatchRequest


class PlanJob(NamedTuple):
    """A request, and its plan to come."""

    request: BatchRequest
    planned: Future[PlannedBatch]

    def planned_chunks(self) -> PlannedChunks | None:
        if not self.planned.done() or self.planned.cancelled() or self.planned.exception():
            return None
        batch = self.planned.result()
        # A record names each file as its array does, whichever blob holds it.
        chunks = batch.plan.chunks.copy()
        chunks["offset"] -= ints(file.extent.offset for file in batch.files)[chunks["file"]]
        blobs = [file.extent.as_blob(file.uri) for file in batch.files]
        return PlannedChunks(chunks, blobs, [each.uri for each in batch.arrays])


class Intake:
    """Starts to plan each request. It is apart from the engine, so as not to keep that alive."""

    def __init__(self, planner: Planner, workers: Workers, pace: Pace) -> None:
        self.queue: SimpleQueue[PlanJob | Exception] = SimpleQueue()
        self.undelivered: deque[PlanJob] = deque()
        self._planner, self._workers, self._pace = planner, workers, pace

    def start(self, request: BatchRequest) -> None:
        job = PlanJob(request, self._workers.submit(self._plan, request))
        self.undelivered.append(job)
        self.queue.put(job)

    def _plan(self, request: BatchRequest) -> PlannedBatch:
        self._pace.pause_if_asked()
        return self._planner.plan(request)
