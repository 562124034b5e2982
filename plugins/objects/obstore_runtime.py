"""Whether obstore can make requests in this process, and a wait for one that may never end.

It starts its threads once, and a forked child inherits their state without them. A request there
would wait for ever, and would share the parent's event queue.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from obstore.store import MemoryStore

from damacy.agent.errors import AgentClosed, AgentForked
from damacy.agent.fair_share import core_share
from damacy.agent.nixl.library import environment
from damacy.agent.workers import ThreadRefused, library_threads, start_thread
from damacy.plugins.compiled import ObstoreCall, ObstoreLoop

_PATIENCE_S = 5.0
_STOP_CHECK_S = 0.05
_THREADS_VARIABLE = "TOKIO_WORKER_THREADS"


class _RuntimeProbe:
    """Gives obstore's threads a task that needs no network. The program may have started them."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.is_answered = False
        self.has_failed = False
        self._ended = threading.Event()
        self._deadline = time.monotonic() + _PATIENCE_S
        start_thread("obstore-probe", lambda: asyncio.run(self._ask()), frozenset())

    def wait(self) -> None:
        self._ended.wait(self._deadline - time.monotonic())

    async def _ask(self) -> None:
        try:
            _start_threads()
            await MemoryStore().list_with_delimiter_async()
            self.is_answered = True
        except BaseException:  # a panic in Rust is no Exception
            self.has_failed = True
        finally:
            self._ended.set()


def _start_threads() -> None:
    """obstore would take one for each core in each rank, which may leave no room for ours."""
    wanted = os.environ.get(_THREADS_VARIABLE, "")
    count = int(wanted) if wanted.isdecimal() else core_share()
    store = MemoryStore()  # its first request starts them
    try:
        with library_threads(count), environment({_THREADS_VARIABLE: str(count)}):
            store.list_with_delimiter()
    except ThreadRefused:
        with environment({_THREADS_VARIABLE: "1"}):
            store.list_with_delimiter()


_probes: list[_RuntimeProbe] = []  # the first counts; no lock, which a fork could inherit held


def obstore_runs() -> bool:
    if not _probes:
        _probes.append(_RuntimeProbe())
    probe = _probes[0]
    if probe.pid != os.getpid():
        return False
    if not probe.is_answered:
        probe.wait()
    return probe.is_answered


def wait_for_call(
    start: Callable[[], ObstoreCall], timeout_s: float, stopped: threading.Event
) -> Any:
    """Gives its value. Unlike a call that blocks, it is cancelled in time: TimeoutError."""
    ended = queue.SimpleQueue[ObstoreCall]()
    loop, deadline = ObstoreLoop(ended.put), time.monotonic() + timeout_s
    loop.expect(None)
    asyncio._set_running_loop(loop)  # type: ignore[arg-type]
    try:
        call = start()
    finally:
        asyncio._set_running_loop(None)
    while not stopped.is_set() and time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            ended.get(timeout=_STOP_CHECK_S)
            if call.error:
                raise call.error
            return call.value
    call.cancel()
    ended.get()
    raise AgentClosed("the agent is closed") if stopped.is_set() else TimeoutError


def check_obstore_runs() -> None:
    if obstore_runs():
        return
    if _probes[0].has_failed:
        raise ThreadRefused("obstore's threads")
    raise AgentForked(
        "this process is a fork of one that had used obstore, which does not survive that; start"
        ' processes with multiprocessing\'s "spawn" or "forkserver" method, or fork before reading'
    )
