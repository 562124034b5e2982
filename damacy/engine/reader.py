"""The engine's front end, under Pipeline and Loader: requests go in, results come out in order."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from damacy.agent import AgentClosed
from damacy.config import Config
from damacy.devices.choice import open_device
from damacy.devices.cuda import dead_context
from damacy.devices.interface import Slot
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.stats import Recorder, Stats
from damacy.engine.closing import closer, stopped_on_failure
from damacy.engine.engine import Engine
from damacy.engine.results import Failed, Finished, Result
from damacy.errors import DamacyError, PoolStarved, ShutdownError, raised_again
from damacy.plan.request import BatchRequest

Answer = TypeVar("Answer")


class _Mailbox:
    """Where the engine leaves its results. It does not refer to the Reader, which can so die."""

    def __init__(self) -> None:
        self.results: list[Result] = []
        self.bells: list[threading.Lock] = []  # one for each thread that waits

    def put(self, result: Result) -> None:
        self.results.append(result)
        self.ring()

    def ring(self) -> None:
        while self.bells:
            with suppress(IndexError):  # another thread rang it
                self.bells.pop().release()


class Reader:
    """Opens a device and runs an engine on it, until `close` or until it is dropped.

    One thread calls `submit` and `take`. Several threads instead hold `lock` around the parts of
    `take`: `peek`, `advance` and `new_bell`. Any thread may close it.
    """

    def __init__(
        self, config: Config, batch_bytes: int, name: str = "loader", box_bytes: int = 0
    ) -> None:
        self.recorder = Recorder()
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self._name, self._timeout = name, config.pop_timeout_s
        self._mailbox = _Mailbox()
        self.ring = self._mailbox.ring  # wakes the threads in `wait`
        self._submitted = self.taken = self._unwanted = self._emitted = 0
        # What its user has made of the next slot, ahead of time. It goes when that slot does.
        self.readied: tuple[Slot, Any] | None = None
        device = open_device(config, batch_bytes, self.recorder, box_bytes)
        with stopped_on_failure(device):
            mailbox = self._mailbox
            engine = Engine(config, device, self.recorder, mailbox.put, mailbox.results.__len__)
            self._close_engine = closer(self, engine)
        self._engine: Engine | None = engine
        self.device, self.slots, self.read_ahead = device.label, engine.slots, engine.read_ahead

    @property
    def closed(self) -> bool:
        return self._engine is None

    @property
    def in_flight(self) -> int:
        """Requests that were submitted, and neither taken nor abandoned."""
        return self._submitted - self.taken - self._unwanted

    @property
    def has_room(self) -> bool:
        return self._submitted - self.taken - self._unwanted < self.read_ahead.depth

    @property
    def is_well_ahead(self) -> bool:
        """Whether further requests can wait, to be made several at a time."""
        return self.has_result and self.in_flight > self.read_ahead.refill_depth

    @property
    def has_result(self) -> bool:
        return bool(self._mailbox.results)

    def engine(self, what: str = "pop") -> Engine:
        """Return the engine, or raise ShutdownError for the call `what`."""
        if engine := self._engine:
            return engine
        raise self._closed_error(what)

    def submit(self, request: BatchRequest, what: str = "pop") -> None:
        try:
            self.engine(what).submit(request)
        except AgentClosed:  # by another thread
            raise self._closed_error(what) from None
        self._submitted += 1

    def abandon(self) -> None:
        """Forget the requests in flight."""
        self._unwanted += self.in_flight
        self.readied = None
        self.read_ahead.reset()

    def end_step(self) -> None:
        """Note that the user's loop asks for a batch. What follows is no part of its step."""
        pace = self.engine().pace
        pace.end_step(self.has_result)
        if pace.is_pausing and self.device != "cpu":
            self.read_ahead.deepen_for_full_waves()
        self.start_held()

    def start_held(self, no_more_come: bool = False) -> None:
        """Start the requests that need wait no longer to be bundled."""
        self.engine().start_held(no_more_come)

    def take(self) -> Slot | DamacyError:
        """Wait for the next request's slot, or its error. One that ends the engine is raised."""
        started, engine = time.perf_counter(), self.engine()
        while self._unwanted:
            result = self._next()
            self._unwanted -= 1
            if isinstance(result, Finished):
                self.slots.give_back(result.slot)
        if not self.has_result:
            self.read_ahead.deepen()
        result = self._next()
        self.recorder.stage("pop_wait", time.perf_counter() - started)
        engine.pace.start_step()
        return result.slot if isinstance(result, Finished) else result.error

    def peek(self) -> Result | None:
        """Return the next result if it has come, or in its place the error of a dead device."""
        engine, result = self.engine(), next(iter(self._mailbox.results), None)
        if result is None:
            return None
        suspect = not isinstance(result, Finished)
        if not (suspect or dead_context.sightings):
            return result
        return engine.fatal_error(self._batches_in_flight(), suspect) or result

    def next_slot(self) -> Slot | None:
        """Return what `take` will, if that is a slot and has come."""
        result = None if self._unwanted else next(iter(self._mailbox.results), None)
        return result.slot if isinstance(result, Finished) else None

    def advance(self) -> None:
        """Drop the result that `peek` returned."""
        del self._mailbox.results[:1]  # no call, since Ctrl-C could then come between these two
        self.taken += 1

    def deadline(self, started: float) -> float:
        return math.inf if self._timeout is None else started + self._timeout

    def new_bell(self, deadline: float, why: str = "") -> threading.Lock:
        """Return a lock for `wait`. Past the deadline, raise PoolStarved with the cause `why`.

        It is no Condition, since Ctrl-C in its wait could leave its lock unheld.
        """
        if time.perf_counter() >= deadline:
            raise self._starved(why)
        self.start_held()
        if engine := self._engine:
            engine.pace.hurry()
        bell = threading.Lock()
        bell.acquire()
        self._mailbox.bells.append(bell)
        return bell

    def wait(self, bell: threading.Lock, deadline: float) -> None:
        """Sleep until there is a result, the reader closes, `ring` is called or time is up."""
        if not (self.has_result or self.closed):
            left = max(0.0, deadline - time.perf_counter())
            bell.acquire(timeout=min(left, threading.TIMEOUT_MAX))

    @traced("pop")
    def timed(self, get_batch: Callable[[float], Answer]) -> Answer:
        """Call `get_batch` with the time now, and count it in the stats as the user's wait."""
        asked_at = self.recorder.asked_at = time.perf_counter()
        try:
            return get_batch(asked_at)
        except (PoolStarved, KeyboardInterrupt):
            self.recorder.gave_up(asked_at, self._holdup())
            raise
        finally:
            self.recorder.asked_at = 0.0

    def note_emitted(self, asked_at: float) -> None:
        """Count a batch that goes to the user."""
        self.recorder.emitted(asked_at)
        self._emitted += 1

    def stats(self) -> Stats:
        return self.recorder.snapshot(self._holdup())

    def explain(self, error: BaseException) -> None:
        """Add to the user's error what is known of a CUDA context that has died."""
        if (engine := self._engine) and os.getpid() == self.pid:
            dead_context.explain_if_dead(error, engine.device, self._batches_in_flight())

    def raise_if_dead(self) -> None:
        """Check the device, after a fault in the batch that was just taken."""
        engine = self._engine
        if engine and (dead := engine.fatal_error(self._batches_in_flight(taken=1), True)):
            raise dead from None

    def close(self) -> None:
        """Stop the engine. In a forked process, which has none of its threads, do nothing."""
        if os.getpid() != self.pid:
            return
        with self.lock:
            self._engine = None
            self.ring()
        self._close_engine()
        self._mailbox.results.clear()
        self.readied = None

    def _next(self) -> Finished | Failed:
        deadline = self.deadline(time.perf_counter())
        while (result := self.peek()) is None:
            self.wait(self.new_bell(deadline), deadline)
        if isinstance(result, DamacyError):
            self.close()
            raise raised_again(result, "pop")
        self.advance()
        return result

    def _batches_in_flight(self, taken: int = 0) -> range:
        return range(self._emitted, self._emitted + taken + self.in_flight)

    def _holdup(self) -> str:
        """Name the report's row that keeps the user waiting; "" if it is one of the engine's."""
        if self.has_result or not self.in_flight:
            return "samples"
        return "slots" if self.slots.are_all_out else ""

    def _starved(self, why: str) -> PoolStarved:
        if not why and self.slots.are_all_out:
            why = (
                f"all {self.slots.count} output slots are held; release batches and drop the"
                " tensors made from them (clone those to keep), or raise max_gpu_memory_bytes"
            )
        why = why or "storage is slow or stalled; check it, or raise pop_timeout_s"
        return PoolStarved(f"no batch after {self._timeout:g} s: {why}")

    def _closed_error(self, what: str) -> ShutdownError:
        return ShutdownError(f"the {self._name} is closed", what)
