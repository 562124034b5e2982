"""Runs a batch's stages. Each stage has a thread, and hands its work to the next by a queue.

    plan     crops -> tables, with the metadata that this takes (several batches at once)
    fetch    asks the chunk store for the planned chunks, as far ahead as its ring allows
    host     decodes the chunks that the device leaves to it, on all cores (host_stage.py)
    prepare  waits for their bytes, packs them into waves, and builds the device's tables
    launch   starts the upload and the decoder, then assembles each segment into its batch's slot
    finish   waits for the device, checks its verdicts, and delivers the batch

To these stages, a bundle of small batches is one batch. One more thread, `ahead`, does for a Loader
what would else lie between two training steps.

An error travels through the same queues, so it arrives after every batch before it.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from damacy.agent import AgentClosed
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.workers import ThreadRefused, join_threads, start_thread
from damacy.config import Config
from damacy.devices.interface import Device, Outcome, Slot, WaveRun
from damacy.diagnostics.log import log
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.stats import Recorder
from damacy.engine.bundles import Bundler
from damacy.engine.damage import damaged
from damacy.engine.doubts import Outdated
from damacy.engine.fetch import Fetched
from damacy.engine.host_stage import HostJob
from damacy.engine.intake import Intake
from damacy.engine.pace import Pace
from damacy.engine.parts import EngineParts
from damacy.engine.planner import PlannedBatch
from damacy.engine.results import Failed, Finished, Result, interrupted
from damacy.engine.wave import Segment, Wave
from damacy.errors import DamacyError, typed
from damacy.plan.request import BatchRequest

Item = TypeVar("Item")


class _Fetching(NamedTuple):
    fetched: Fetched
    on_host: HostJob | None


class _Prepared(NamedTuple):
    segments: list[Segment]
    run: WaveRun | None  # None if all their batches have failed


class _Assembling(NamedTuple):
    segment: Segment
    slot: Slot | None  # of its batch, unless that failed before it took one
    outcome: Outcome | None
    ends_wave: bool


class Engine:
    """Runs the stages that turn requests into filled slots.

    `deliver` gets each submitted batch in order, up to an error that ends them all. `count_ready`
    says how many of them have yet to be taken.
    """

    def __init__(
        self,
        config: Config,
        device: Device,
        recorder: Recorder,
        deliver: Callable[[Result], None],
        count_ready: Callable[[], int],
    ) -> None:
        self.device = device
        self.pace = Pace()
        self._recorder = recorder
        self._debug_sync = config.debug_sync  # then a stage that waits holds up all pipelines
        self._deliver, self._count_ready = deliver, count_ready
        self._closing = threading.Lock()
        self._stopped = False

        self._parts = parts = EngineParts(config, device, recorder)
        self.slots, self.read_ahead = parts.slots, parts.read_ahead
        self._intake = Intake(parts.planner, parts.planners, self.pace)
        self._bundler = Bundler(self.slots, self._intake.start, deliver, count_ready)
        # None says that a wave has ended.
        self._fetching: SimpleQueue[_Fetching | Failed | Exception | None] = SimpleQueue()
        self._prepared: SimpleQueue[_Prepared | Failed | Exception] = SimpleQueue()
        self._assembling: SimpleQueue[_Assembling | Failed | Exception] = SimpleQueue()
        self._step_jobs: SimpleQueue[weakref.WeakMethod[Callable[[], None]] | Exception]
        self._step_jobs = SimpleQueue()
        self._unstarted: deque[WaveRun] = deque()  # those of `_prepared`
        self._awaits_slot = False
        self._threads: list[threading.Thread] = []
        if parts.sharing:
            parts.sharing.close_at_exit(self.close)

    def submit(self, request: BatchRequest) -> None:
        self._start_requests(self._add, request)

    def start_held(self, no_more_come: bool) -> None:
        """Start the requests that wait to be bundled, if few batches are left before them."""
        bundler = self._bundler
        if bundler.holds_any:
            with contextlib.suppress(AgentClosed):  # by another thread, which the next call notices
                self._start_requests(bundler.start_all if no_more_come else bundler.start_if_due)

    def _add(self, request: BatchRequest) -> None:
        if not self._threads:
            self._start_stages()
        self._bundler.add(request)

    def _start_requests(self, start: Callable[..., None], *arguments: object) -> None:
        try:
            start(*arguments)
        except AgentClosed:
            raise
        except ThreadRefused as error:
            self._deliver(typed(error))
            raise typed(error) from error
        except BaseException as error:  # from a signal's handler; results would be out of step
            self._deliver(interrupted(error))
            raise

    def during_step(self, job: weakref.WeakMethod[Callable[[], None]]) -> None:
        """Call it on a thread of ours, once the user's step is under way. It may be left out."""
        self._step_jobs.put(job)

    def look_again(self) -> None:
        """Make the batches submitted from now on check what was found absent before."""
        self._parts.catalog.changes.look_again()

    def fatal_error(self, in_flight: range, suspect: bool) -> DamacyError | None:
        """Return a dead device's error, with the record of the oldest unfinished batch."""
        error = self.device.fatal_error(in_flight, suspect)
        return error and self._of_next_batch(error)

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        with self._closing:
            if self._stopped:
                return
            self._stopped = True
            queues = self._intake.queue, self._fetching, self._prepared, self._assembling
            self._step_jobs.put(AgentClosed())
            for queue in queues:
                queue.put(AgentClosed())
            self.slots.close()
            self.pace.hurry()
            parts_ended = self._parts.stop(deadline)
            if stages_ended := join_threads(self._threads, deadline):
                self.device.close(deadline)
                self._intake.undelivered.clear()
                self._unstarted.clear()
                for queue in queues:  # what is left in them holds slots
                    with contextlib.suppress(Empty):
                        while True:
                            queue.get_nowait()
                    queue.put(AgentClosed())  # for a stage whose start Ctrl-C kept us from noting
            if not (stages_ended and parts_ended):
                log.warning("closed while storage or the GPU is stuck; its memory stays allocated")

    def _start_stages(self) -> None:
        """Start the threads. In `__init__`, Ctrl-C would leave some that nobody can close."""
        stages: dict[str, tuple[Callable[[], None], Callable[[Exception], None]]] = {
            "fetch": (self._fetch, self._fetching.put),
            "prepare": (self._prepare, self._prepared.put),
            "launch": (self._launch, self._assembling.put),
            "finish": (self._finish, self._fail),
            "ahead": (self._run_step_jobs, self._fail),
        }
        with self._closing:
            if self._stopped:
                raise AgentClosed("the engine is closed")
            for name, stage in () if self._threads else stages.items():
                self._threads.append(
                    start_thread(name, partial(_run_stage, *stage), self.device.cpus)
                )

    def _items(self, queue: SimpleQueue[Item | Exception]) -> Iterator[Item]:
        while True:
            item = queue.get()
            self.pace.pause_if_asked()
            if self._stopped:
                raise AgentClosed
            if isinstance(item, Exception):
                raise item
            self._recorder.count(worker_steps=1)
            yield item

    def _run_step_jobs(self) -> None:
        for job in self._items(self._step_jobs):
            if method := job():
                method()
                del method  # its owner may be all that keeps this engine open

    def _fetch(self) -> None:
        for request, planned in self._items(self._intake.queue):
            started = self._recorder.begin("plan_wait")
            error = planned.exception()
            self._recorder.stage("plan_wait", time.perf_counter() - started)
            if isinstance(error, Exception):
                self._fetching.put(Failed(request, typed(error)))
                continue
            batch, first = planned.result(), 0
            self.read_ahead.fit_to(batch)
            self._parts.store.ring.wanted_bytes = self.read_ahead.ring_bytes
            if self.read_ahead.bundle_size != self._bundler.size:
                self._bundler.resize(self.read_ahead.bundle_size)
            while first < len(batch.plan.chunks):
                first = self._acquire(batch, first)
            self._recorder.peak("read_ahead_bytes", self._parts.store.ring.nbytes)

    @traced("fetch")
    def _acquire(self, batch: PlannedBatch, first: int) -> int:
        """Start to fetch chunks from `first` on, once there is room. Returns the first left."""
        host = self._parts.host_stage if batch.has_host_chunks else None
        stop = host.run_end(batch, first) if host else None
        acquired = self._parts.store.acquire(batch.pieces, first, stop)
        batch.acquired.append(acquired)
        fetched = Fetched(batch, acquired, self._parts.doubts, self._recorder)
        self._fetching.put(_Fetching(fetched, host.start(fetched) if host else None))
        return acquired.rows.stop

    def _prepare(self) -> None:
        packer = self._parts.packer
        try:
            for item in self._items(self._fetching):
                if isinstance(item, _Fetching):
                    packer.add(*item, self._prepare_wave)
                if isinstance(item, Failed):
                    packer.flush(self._prepare_wave)
                    self._prepared.put(item)
                elif self._fetching.empty() and packer.device_needs_work:
                    packer.flush(self._prepare_wave)
        except Exception:
            if not self._stopped:
                packer.flush(self._prepare_wave)  # its batches come before the error
            raise

    def _prepare_wave(self, wave: Wave) -> None:
        self.pace.pause_if_asked()
        staged = self._parts.preparer.prepare(wave)
        run = self.device.plan_run(staged) if staged else None
        if run:
            self._unstarted.append(run)
            if self._awaits_slot and len(self._unstarted) == 1:
                self.slots.wake()
        self._prepared.put(_Prepared(wave.segments, run))

    def _launch(self) -> None:
        slot, scratch, pace = None, self.device.box_scratch, self.pace
        await_next = partial(pace.wait_until_late_in_next_step, self._count_ready)
        for item in self._items(self._prepared):
            if isinstance(item, Failed):
                self._assembling.put(item)
                continue
            run, steps = item.run, itertools.count()
            if run:
                may_wait = pace.follows_long_step and not self._debug_sync
                self._unstarted.popleft().start(await_next if may_wait else None)
                self._recorder.count(waves_emitted=1)
            for segment in item.segments:
                outcome = None
                if run and segment.step:
                    slot = slot or self._take_slot()
                    outcome = run.assemble(next(steps), scratch or slot)
                    if scratch and segment.ends_batch:
                        table = segment.batch.request.resampling
                        assert table is not None
                        outcome = self.device.resample(table, slot, outcome)
                    self._recorder.count(chunks_dispatched=len(segment.rows))
                ends_wave = segment is item.segments[-1]
                self._assembling.put(_Assembling(segment, slot, outcome, ends_wave))
                slot = None if segment.ends_batch else slot

    def _take_slot(self) -> Slot:
        self._awaits_slot = True
        self._upload_ahead()
        started = self._recorder.begin("bind_wait")
        slot = self.slots.take(self._upload_ahead)
        self._awaits_slot = False
        self._recorder.stage("bind_wait", time.perf_counter() - started)
        self.pace.pause_if_asked()
        if self.device.label != "cpu":
            self.pace.wait_until_late_in_step(self._count_ready)
        return slot

    def _upload_ahead(self) -> None:
        """Else the next wave's upload would wait for this one's slot."""
        if self._unstarted:
            self._unstarted[0].upload_ahead()

    def _finish(self) -> None:
        for item in self._items(self._assembling):
            if isinstance(item, Failed):
                self._parts.doubts.note_error(item.error)
                self._end_batch(Failed(item.request, self._of_next_batch(item.error)))
                continue
            segment, slot, outcome, ends_wave = item
            batch = segment.batch
            if outcome and segment.step and (damage := outcome()):
                source, fault = damage
                row = segment.rows[source - segment.step.sources.start]
                batch.error = batch.error or damaged(batch, row, fault)
            self.pace.pause_if_asked()  # a wave that had to wait for a step ends with it
            if ends_wave:
                self._parts.packer.note_wave_ended()
                if self._parts.packer.has_open_wave:
                    self._fetching.put(None)
            if not batch.error:
                self._confirm(segment)
            if not segment.ends_batch:
                continue
            if batch.error:
                self._parts.doubts.note_failure(batch)
                if slot:
                    self.slots.take_back_unused(slot)
            if isinstance(batch.error, Outdated):
                self._intake.undelivered.popleft()
                self._bundler.repeat_uncached()
            elif batch.error:
                self._end_batch(Failed(batch.request, self._of_next_batch(batch.error)))
            else:
                assert slot
                self._end_batch(Finished(batch.request, slot))

    def _confirm(self, segment: Segment) -> None:
        """Let the caches keep these chunks, which have passed their checks and were decoded."""
        if self._parts.store.has_memory_tier:
            hits, misses = self._parts.store.confirm(segment.batch.acquired, segment.rows)
            self._recorder.count(host_cache_hits=hits, host_cache_misses=misses)
        if self._parts.gpu_cache:
            hits, misses = self._parts.gpu_cache.confirm(segment.batch.in_gpu_cache, segment.rows)
            self._recorder.count(gpu_cache_hits=hits, gpu_cache_misses=misses)

    def _end_batch(self, result: Finished | Failed) -> None:
        self._intake.undelivered.popleft()
        self._bundler.finish(result)

    def _fail(self, error: Exception) -> None:
        if not self._stopped:
            self._deliver(self._of_next_batch(error))

    def _of_next_batch(self, error: Exception) -> DamacyError:
        """Type the error, and add the record of the batch in whose place it is delivered."""
        jobs = self._intake.undelivered.copy()  # another thread may take from it
        if not jobs:
            return typed(error)
        return self._parts.with_record(typed(error), jobs[0].request, jobs[0].planned_chunks())


def _run_stage(stage: Callable[[], None], report: Callable[[Exception], None]) -> None:
    try:
        stage()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # else the error would keep a slot allocated
        report(error)
    except BaseException as panic:  # of a Rust library; else the reader would wait for ever
        report(RuntimeError(f"{type(panic).__name__}: {panic}"))
