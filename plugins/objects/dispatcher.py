"""The one thread that makes a backend's obstore requests, and tends its buckets' traffic."""

from __future__ import annotations

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from damacy.agent.workers import join_threads, start_thread
from damacy.plugins.compiled import ObstoreCall, ObstoreLoop

_TICK_S = 0.01
_MAX_EVENTS_A_TURN = 64  # so that new requests start while the rest wait
_PATIENCE_AT_STOP_S = 5.0


class Tended(Protocol):
    def start_waiting(self, most: int) -> None: ...

    def tick(self, now: float) -> bool:
        """False once there is nothing left to do."""


class Dispatcher:
    """`most_requests` are shared by all buckets. Only `post`, `stop` and `join` are for others."""

    def __init__(
        self, most_requests: int, cpus: frozenset[int], end_all_work: Callable[[], None]
    ) -> None:
        self._end_all_work = end_all_work
        self._most_requests = most_requests
        self._cpus = cpus
        self._events = queue.SimpleQueue[ObstoreCall | Callable[[], object]]()
        self.loop = ObstoreLoop(self._events.put)
        self.calls: dict[ObstoreCall, Callable[[ObstoreCall], None]] = {}  # who gets each's end
        self._busy: dict[Tended, None] = {}
        self._threads: list[threading.Thread] = []
        self._stopped = False

    def start(self) -> None:
        """Raises ThreadRefused."""
        if not self._threads:
            self._threads.append(start_thread("dispatch", self._run, self._cpus))

    def post(self, traffic: Tended, step: Callable[[], object]) -> None:
        """Have the thread take a step, and tend `traffic` until that is idle again."""
        self._events.put(partial(self._take_step, traffic, step))

    def stop(self) -> None:
        self._stopped = True
        self._events.put(tuple)

    def join(self, deadline: float) -> bool:
        return join_threads(self._threads, deadline)

    def _take_step(self, traffic: Tended, step: Callable[[], object]) -> None:
        self._busy[traffic] = None
        step()

    def _run(self) -> None:
        asyncio._set_running_loop(self.loop)  # type: ignore[arg-type]
        try:
            self._dispatch()
        finally:  # nobody may wait for ever, whatever went wrong
            self._end_all_work()
            self._end_calls()

    def _dispatch(self) -> None:
        tick_at = 0.0
        while not self._stopped:
            self._handle_events(max(tick_at - time.monotonic(), 0) if self._busy else None)
            for traffic in self._busy:
                traffic.start_waiting(max(self._most_requests // len(self._busy), 1))
            if (now := time.monotonic()) >= tick_at:
                self._busy = {traffic: None for traffic in self._busy if traffic.tick(now)}
                tick_at = now + _TICK_S

    def _handle_events(self, timeout_s: float | None) -> None:
        try:
            event = self._events.get(timeout=timeout_s)
        except queue.Empty:
            return
        more = min(self._events.qsize(), _MAX_EVENTS_A_TURN)
        for each in event, *(self._events.get() for _ in range(more)):
            if isinstance(each, ObstoreCall):
                self.calls.pop(each)(each)
            else:
                each()

    def _end_calls(self) -> None:
        """One that ended after the interpreter would call into it."""
        for call in self.calls:
            call.cancel()
        deadline = time.monotonic() + _PATIENCE_AT_STOP_S
        while self.calls and (left_s := deadline - time.monotonic()) > 0:
            try:
                if isinstance(event := self._events.get(timeout=left_s), ObstoreCall):
                    del self.calls[event]
            except queue.Empty:
                break
        self._busy = {}
        asyncio._set_running_loop(None)
