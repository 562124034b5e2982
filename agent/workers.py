"""A thread pool whose shutdown cannot block.

`ThreadPoolExecutor` joins its threads at interpreter exit, so one read stuck on a dead mount
would keep the process alive.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, ParamSpec, TypeVar

from damacy.agent.errors import AgentClosed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def start_thread(name: str, run: Callable[[], None], cpus: frozenset[int]) -> threading.Thread:
    """A daemon thread, kept on `cpus` unless that is empty."""

    def main() -> None:
        if cpus:
            os.sched_setaffinity(0, cpus)
        run()

    thread = threading.Thread(target=main, name=f"damacy-{name}", daemon=True)
    thread.start()
    return thread


def join_threads(threads: Iterable[threading.Thread], deadline: float) -> bool:
    """Whether all had ended by `deadline`, a `time.monotonic()` value."""
    ended = True
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
        ended &= not thread.is_alive()
    return ended


class Workers:
    """Runs jobs in order on up to `count` threads, each started when first needed."""

    def __init__(self, name: str, count: int, cpus: frozenset[int] = frozenset()) -> None:
        self.count = count
        self._name = name
        self._cpus = cpus
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._unfinished: set[Future[Any]] = set()
        self._threads: list[threading.Thread] = []
        # Entered by itself: Ctrl-C within a Condition's own `with` can leave the lock held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stopped = False

    def submit(
        self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            if self._stopped:
                raise AgentClosed(f"the {self._name} threads have stopped")
            self._unfinished.add(future)
            self._jobs.append((future, partial(job, *args, **kwargs)))
            if len(self._threads) < min(self.count, len(self._unfinished)):
                name = f"{self._name}-{len(self._threads)}"
                self._threads.append(start_thread(name, self._work, self._cpus))
            self._changed.notify()
        return future

    def stop(self) -> None:
        """Fail every unfinished job with AgentClosed. One that is running still runs to its end."""
        with self._lock:
            self._stopped = True
            self._jobs.clear()
            abandoned, self._unfinished = self._unfinished, set()
            self._changed.notify_all()
        for future in abandoned:
            future.set_exception(AgentClosed(f"the {self._name} threads have stopped"))

    def join(self, deadline: float) -> bool:
        return join_threads(self._threads, deadline)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._jobs or self._stopped)
            if self._stopped:
                return False
            future, job = self._jobs.popleft()
        try:
            finish = partial(future.set_result, job())
        except BaseException as error:
            finish = partial(future.set_exception, error)
        with self._lock:
            if self._stopped:
                return False
            self._unfinished.remove(future)
        with contextlib.suppress(InvalidStateError):  # cancelled by its owner
            finish()
        return True
