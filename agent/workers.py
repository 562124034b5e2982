"""A thread pool whose shutdown cannot block.

`ThreadPoolExecutor` joins its threads at interpreter exit, so one read stuck on a dead mount
would keep the process alive.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from damacy.agent.errors import AgentClosed, AgentError, AgentForked
from damacy.agent.fair_share import core_quota
from damacy.agent.thread_limits import (
    RESERVED_BYTES,
    STACK_BYTES,
    can_start_threads,
    has_room_for_threads,
    spare_bytes,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Under a limit on memory, a pool needs this much more to spare for each thread that it has. So the
# first to grow leaves some room for the others.
_SHARE_BYTES = 32 << 20
_SPARE_THREADS = 16  # that a pool or a library leaves to the other pools
_UNCHECKED_THREADS = 4  # of a pool; after those, it checks for room once in `_SPARE_THREADS`
_IDLE_S = 10.0  # after which a pool's thread ends, unless it is the last

_Job = tuple[Future[Any], Callable[[], Any]]


class ThreadRefused(AgentError):
    """The process is at a limit on threads or on address space."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"cannot start {what}: the process is at its limit on threads or address space;"
            " raise `ulimit -u`, `ulimit -v` or the container's limit on processes"
        )


class _Process:
    def __init__(self) -> None:
        self.starting_threads = threading.RLock()


def _note_fork() -> None:
    global _process
    _process = _Process()


_process = _Process()
os.register_at_fork(after_in_child=_note_fork)
# Freeing a Thread runs a callback that would swallow a Ctrl-C. So the next of ours frees these.
_ended: list[threading.Thread] = []


def usable_cores() -> int:
    """Return the number of cores that this process may run on, and has the time of."""
    return math.ceil(min(len(os.sched_getaffinity(0)), core_quota()))


def start_thread(name: str, run: Callable[[], None], cpus: frozenset[int]) -> threading.Thread:
    """A daemon thread, kept on `cpus` unless that is empty."""

    def main() -> None:
        _ended.clear()
        if cpus:
            os.sched_setaffinity(0, cpus)
        run()

    thread = threading.Thread(target=main, name=f"damacy-{name}", daemon=True)
    # `start` would wait for ever for a thread that gets its stack, and then no memory.
    if spare_bytes() >= 2 * STACK_BYTES:
        with _process.starting_threads, contextlib.suppress(RuntimeError):
            thread.start()
            return thread
    raise ThreadRefused(f"the thread {thread.name}")


def give_way(niceness: int) -> None:
    """For a thread that computes for long. It becomes so much nicer than the main thread.

    Nor does it take the core of its waker, who has the GIL.
    """
    with contextlib.suppress(OSError):  # sandboxes refuse it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if niceness:  # on Linux, each thread has its own
            of_main = os.getpriority(os.PRIO_PROCESS, os.getpid())
            os.setpriority(os.PRIO_PROCESS, 0, of_main + niceness)


@contextlib.contextmanager
def library_threads(count: int) -> Iterator[None]:
    """Keeps room for the threads of a library that hangs when it cannot start them all."""
    with _process.starting_threads:
        if not has_room_for_threads(count + _SPARE_THREADS):
            raise ThreadRefused(f"{count} more threads")
        yield


def _pool_may_grow(count: int) -> bool:
    if spare_bytes() < RESERVED_BYTES + count * _SHARE_BYTES:
        return False
    if count % _SPARE_THREADS != _UNCHECKED_THREADS:
        return True
    with _process.starting_threads:
        return can_start_threads(2 * _SPARE_THREADS)


def join_threads(threads: Iterable[threading.Thread], deadline: float) -> bool:
    """Whether all had ended by `deadline`, in `time.monotonic()`. A list loses those that have."""
    waited_for = threads if isinstance(threads, list) else list(threads)
    for thread in waited_for[:]:
        thread.join(max(0.0, deadline - time.monotonic()))
    _ended.extend(waited_for)
    waited_for[:] = [thread for thread in waited_for if thread.is_alive()]
    return not waited_for


class Workers:
    """Runs jobs in order on up to `count` threads, each started when first needed.

    Those that a burst of jobs has left idle end again. It makes do with fewer where the limits of
    the process allow no more.
    """

    def __init__(self, name: str, count: int, cpus: frozenset[int] = frozenset()) -> None:
        self.count = count
        self._name = name
        self._cpus = cpus
        self._jobs: deque[_Job] = deque()
        self._unfinished: set[Future[Any]] = set()
        self._threads: list[threading.Thread] = []
        # The idle threads' bells. The latest is rung first, so that a surplus stays idle.
        self._bells: dict[SimpleQueue[None], None] = {}
        self._lock = threading.RLock()
        self._stopped = False
        self._process = _process
        self._most_threads = count

    def submit(
        self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
        self.check_process()
        with self._lock:
            if self._stopped:
                raise AgentClosed(f"the {self._name} threads have stopped")
            if len(self._threads) < min(self._most_threads, len(self._unfinished) + 1):
                self._grow()
            self._unfinished.add(future)
            self._jobs.append((future, partial(job, *args, **kwargs)))
            if self._bells:
                next(reversed(self._bells)).put(None)  # first, in case Ctrl-C comes between these
                self._bells.popitem()
        return future

    def check_process(self) -> None:
        if self._process is not _process:
            raise AgentForked(
                "this reader belongs to the process that forked this one, and its threads did not"
                " come along; open a new one here"
            )

    def stop(self) -> None:
        """Fail every unfinished job with AgentClosed. One that is running still runs to its end."""
        if self._process is not _process:  # a fork has no threads to stop, and the lock may be held
            return
        with self._lock:
            self._stopped = True
            self._jobs.clear()
            abandoned, self._unfinished = self._unfinished, set()
            for bell in self._bells:
                bell.put(None)
        for future in abandoned:
            future.set_exception(AgentClosed(f"the {self._name} threads have stopped"))

    def join(self, deadline: float) -> bool:
        return join_threads(self._threads, deadline)

    def _grow(self) -> None:
        count = len(self._threads)
        start = partial(start_thread, f"{self._name}-{count}", self._work, self._cpus)
        if not count:
            self._threads.append(start())
            return
        with contextlib.suppress(ThreadRefused):
            if _pool_may_grow(count):
                self._threads.append(start())
                return
        self._most_threads = count

    def _work(self) -> None:
        bell = SimpleQueue[None]()
        while self._run_next(bell):
            pass

    def _take_job(self, bell: SimpleQueue[None]) -> _Job | None:
        """Wait for a job. None says that this thread is to end."""
        has_idled = False
        while True:
            with self._lock:
                self._bells.pop(bell, None)
                if self._stopped:
                    return None
                if self._jobs:
                    return self._jobs.popleft()
                if has_idled and self._retire():
                    return None
                self._bells[bell] = None
            try:
                bell.get(timeout=_IDLE_S)
                has_idled = False
            except Empty:
                has_idled = True

    def _retire(self) -> bool:
        """The last thread stays, since a limit on threads might refuse another."""
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        if others:
            self._threads = others
        return bool(others)

    def _run_next(self, bell: SimpleQueue[None]) -> bool:
        if not (taken := self._take_job(bell)):
            return False
        future, job = taken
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
