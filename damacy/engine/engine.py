"""The way of a batch. Each stage has a thread, and hands waves to the next through a queue.

    plan     crops -> tables, with the metadata that this takes (several batches at once)
    fetch    fills a wave with planned chunks, and starts its reads
    prepare  waits for the reads, builds the device's tables, and starts the upload
    launch   starts the decoder, then assembles each segment into its batch's slot
    finish   waits for the device, checks its verdicts, and delivers the batch

An error takes the place of a wave in the queues, so it arrives after every batch before it.
"""

from __future__ import annotations

import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

from damacy.agent import Agent, AgentClosed, AgentError, BackendUnavailable, Settings
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.memory import Lease, Pool
from damacy.agent.workers import Workers, join_threads, start_thread, usable_cores
from damacy.catalog.catalog import Catalog
from damacy.catalog.requests import Requests
from damacy.config import Config
from damacy.device import Device, Outcome, Run, Slot
from damacy.engine.planner import MAX_PLACEMENTS, PlannedBatch, Planner, Request
from damacy.engine.prepare import Preparer, damaged
from damacy.engine.slots import Slots
from damacy.engine.wave import Segment, Wave
from damacy.errors import DamacyError, InvalidArgument, OutOfMemory, StorageError
from damacy.log import log
from damacy.plugins import select_backend
from damacy.stats import Recorder

Item = TypeVar("Item")

_PLANNERS = 4
_METADATA_CONCURRENCY = 32
_MAX_DEPTH = 64


class Finished(NamedTuple):
    request: Request
    slot: Slot


class _Assembling(NamedTuple):
    segment: Segment
    slot: Slot
    outcome: Outcome
    last_use_of: Lease | None


class Engine:
    """`deliver` gets each submitted batch in order, or else the error that ends them all."""

    def __init__(
        self,
        config: Config,
        device: Device,
        recorder: Recorder,
        deliver: Callable[[Finished | DamacyError], None],
    ) -> None:
        self.device = device
        self.slots = Slots(device.slots)
        self.useful_depth = self.slots.count  # batches in flight beyond which more gain nothing
        self._recorder = recorder
        self._deliver = deliver
        self._closing = threading.Lock()
        self._stopped = False

        cpus, limits = device.cpus, device.limits
        longest = config.max_read_op_bytes or Settings.max_read_bytes
        settings = Settings(
            threads=config.n_io_threads,
            max_read_bytes=longest,
            cpus=cpus,
            storage_options=config.storage_options or {},
        )
        self._agent = Agent(select_backend, settings)
        for region in device.regions:
            self._agent.register(region)
        self._staging = Pool(device.staging, device.staging_waves)
        concurrency = config.metadata_io_concurrency or _METADATA_CONCURRENCY
        requests = Requests(self._agent, concurrency, recorder, config.metadata_latency, cpus)
        self._catalog = Catalog(requests, config, limits, recorder, _PLANNERS)
        max_chunk_bytes = config.max_chunk_uncompressed_bytes
        self._planner = Planner(self._catalog, limits, max_chunk_bytes, _cwd(), recorder)
        self._planners = Workers("plan", _PLANNERS, cpus)
        self._codecs = Workers("codec", len(cpus) or usable_cores(), cpus)
        self._preparer = Preparer(limits, self._codecs, recorder)

        self._plans: SimpleQueue[Future[PlannedBatch] | Exception] = SimpleQueue()
        self._fetching: SimpleQueue[Wave | Exception] = SimpleQueue()
        self._uploading: SimpleQueue[tuple[Wave, Run] | Exception] = SimpleQueue()
        self._assembling: SimpleQueue[_Assembling | Exception] = SimpleQueue()
        stages = {
            "fetch": (self._fetch, self._fetching.put),
            "prepare": (self._prepare, self._uploading.put),
            "launch": (self._launch, self._assembling.put),
            "finish": (self._finish, self._fail),
        }
        self._threads = [
            start_thread(name, partial(_run_stage, *stage), cpus) for name, stage in stages.items()
        ]

    def submit(self, request: Request) -> None:
        self._plans.put(self._planners.submit(self._planner.plan, request))

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        with self._closing:
            if self._stopped:
                return
            self._stopped = True
            queues = self._plans, self._fetching, self._uploading, self._assembling
            for queue in queues:
                queue.put(AgentClosed())
            self.slots.close()
            self._staging.close()
            parts = self._planners, self._codecs, self._catalog
            for part in *parts, self.device:
                part.stop()
            ended = [self._agent.close(deadline - time.monotonic())]
            ended += [part.join(deadline) for part in parts]
            if stages_ended := join_threads(self._threads, deadline):
                self.device.close(deadline)
                for queue in queues:  # what is left in them holds slots
                    while not queue.empty():
                        queue.get()
            if not (stages_ended and all(ended)):
                log.warning("closed while storage or the GPU is stuck; its memory stays allocated")

    def _items(self, queue: SimpleQueue[Item | Exception]) -> Iterator[Item]:
        while True:
            item = queue.get()
            if self._stopped:
                raise AgentClosed
            if isinstance(item, Exception):
                raise item
            self._recorder.count(worker_steps=1)
            yield item

    def _fetch(self) -> None:
        limits = self.device.limits
        wave = None
        for planned in self._items(self._plans):
            if wave and (not planned.done() or planned.exception()):
                self._fetching.put(wave)
                wave = None
            batch, first = planned.result(), 0
            self._adapt_depth(batch)
            while True:
                if not wave:
                    # While this waits, more batches get planned, and so the wave gets fuller.
                    nbytes = max(limits.input_bytes, int(batch.lone_input_bytes[first]))
                    wave = Wave(self._staging.lease(nbytes), limits, self._agent)
                first = wave.take(batch, first)
                whole = first == len(batch.plan.chunks)
                if not whole or self._plans.empty():
                    self._fetching.put(wave)
                    wave = None
                if whole:
                    break

    def _adapt_depth(self, batch: PlannedBatch) -> None:
        """Enough batches to keep every wave buffer full, if their plans are of a modest size."""
        waves = self.device.staging_waves + 1
        to_fill = math.ceil(waves / max(batch.waves, 1 / _MAX_DEPTH))
        affordable = MAX_PLACEMENTS // len(batch.plan.placements)
        self.useful_depth = min(to_fill + self.slots.count, affordable, _MAX_DEPTH)

    def _prepare(self) -> None:
        for wave in self._items(self._fetching):
            staged, error = self._preparer.prepare(wave)
            if staged:
                self._uploading.put((wave, self.device.upload(staged)))
            if error:
                raise error

    def _launch(self) -> None:
        for wave, run in self._items(self._uploading):
            run.decode()
            self._recorder.count(waves_emitted=1, chunks_dispatched=wave.segments[-1].sources.stop)
            for segment in wave.segments:
                if segment.rows.start == 0:
                    started = time.perf_counter()
                    slot = self.slots.take()
                    self._recorder.stage("bind_wait", time.perf_counter() - started)
                outcome = run.assemble(segment.sources, slot)
                lease = wave.lease if segment is wave.segments[-1] else None
                self._assembling.put(_Assembling(segment, slot, outcome, lease))

    def _finish(self) -> None:
        for segment, slot, outcome, lease in self._items(self._assembling):
            if verdict := outcome():
                raise damaged(segment, segment.row_of(verdict[0]), verdict[1])
            if lease:
                lease.release()
            if segment.ends_batch:
                self._deliver(Finished(segment.batch.request, slot))

    def _fail(self, error: Exception) -> None:
        if not self._stopped:
            self._deliver(_typed(error))


def _run_stage(stage: Callable[[], None], report: Callable[[Exception], None]) -> None:
    try:
        stage()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # else the error would keep a slot allocated
        report(error)


def _typed(error: Exception) -> DamacyError:
    if isinstance(error, DamacyError):
        return error
    typed: DamacyError
    if isinstance(error, BackendUnavailable):
        typed = InvalidArgument(str(error))
    elif isinstance(error, AgentError):
        typed = StorageError(str(error))
    elif isinstance(error, MemoryError):
        typed = OutOfMemory(f"the host is out of memory ({error}); use smaller batches")
    else:
        typed = DamacyError(f"internal error, please report it: {error!r}")
    typed.__cause__ = error
    return typed


def _cwd() -> str | None:
    """Relative paths keep their meaning if the program changes folder later."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
