"""An engine, for one thread that submits requests and takes their results in order."""

from __future__ import annotations

import os
import threading
import time
from queue import Empty, SimpleQueue

from damacy.agent import AgentClosed
from damacy.config import Config
from damacy.devices.choice import open_device
from damacy.devices.cuda.dead_context import explain_if_dead
from damacy.devices.interface import Slot
from damacy.diagnostics.stats import Recorder
from damacy.engine.engine import Engine
from damacy.engine.front import closer, holdup, starved, stopped_on_failure
from damacy.engine.results import Failed, Finished
from damacy.errors import DamacyError, ShutdownError, raised_again
from damacy.plan.request import BatchRequest


class Reader:
    def __init__(self, config: Config, batch_bytes: int) -> None:
        self.recorder = Recorder()
        self.pid = os.getpid()
        self.in_flight = 0
        self.closed = False
        device = open_device(config, batch_bytes, self.recorder)
        self.device = device.label
        self._results: SimpleQueue[Finished | Failed | DamacyError] = SimpleQueue()
        with stopped_on_failure(device):
            self._engine = Engine(config, device, self.recorder, self._results.put)
            self._finalizer = closer(self, self._engine)
        self._timeout = config.pop_timeout_s
        self._unwanted = 0
        self._least_depth = -(-(config.lookahead_samples or 1) // config.samples_per_batch) + 2
        self.depth = self._least_depth  # requests to keep in flight
        self.slots = self._engine.slots.count
        self.give_back = self._engine.slots.give_back

    def submit(self, request: BatchRequest) -> None:
        try:
            self._engine.submit(request)
        except AgentClosed:  # by another thread
            raise ShutdownError("the loader is closed") from None
        self.in_flight += 1

    def abandon(self) -> None:
        """Forget the requests in flight."""
        self._unwanted += self.in_flight
        self.in_flight = 0
        self.depth = self._least_depth

    def look_again(self) -> None:
        """For chunks that were absent, and may have been written since."""
        self._engine.look_again()

    def take(self) -> Slot | DamacyError:
        """The next request's slot, or its error. An error that ends the engine is raised."""
        started = time.monotonic()
        self._engine.pace.end_step(not self._results.empty())
        while self._unwanted:
            result = self._next()
            self._unwanted -= 1
            if isinstance(result, Finished):
                self.give_back(result.slot)
        if self._results.empty():
            self.depth = self._engine.deeper(self.depth)
        result = self._next()
        self.in_flight -= 1
        self.recorder.stage("pop_wait", time.monotonic() - started)
        self._engine.pace.start_step()
        return result.slot if isinstance(result, Finished) else result.error

    def holdup(self) -> str:
        return holdup(self._engine.slots, self.in_flight, not self._results.empty())

    def explain(self, error: BaseException) -> None:
        if not self.closed and os.getpid() == self.pid:
            explain_if_dead(error, self._engine.device, self._batches_in_flight())

    def raise_if_dead(self) -> None:
        """For a fault in the batch that was just taken."""
        if dead := self._engine.fatal_error(self._batches_in_flight(taken=1), True):
            raise dead from None

    def _batches_in_flight(self, taken: int = 0) -> range:
        emitted = self.recorder.batches_emitted
        return range(emitted, emitted + taken + self.in_flight)

    def close(self) -> None:
        self.closed = True
        self._finalizer()
        while not self._results.empty():
            self._results.get()
        self._results.put(ShutdownError("the loader is closed"))

    def _next(self) -> Finished | Failed:
        try:
            timeout = self._timeout and min(self._timeout, threading.TIMEOUT_MAX)
            result = self._results.get(timeout=timeout)
        except Empty:
            raise starved(self._timeout, self._engine.slots) from None
        suspect = not isinstance(result, Finished)
        if not self.closed:
            result = self._engine.fatal_error(self._batches_in_flight(), suspect) or result
        if isinstance(result, DamacyError):
            self.close()
            raise raised_again(result, "pop")
        return result
