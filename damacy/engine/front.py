"""What a Pipeline and a Loader's reader share, in front of their engine."""

from __future__ import annotations

import _thread
import errno
import inspect
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.workers import join_threads
from damacy.errors import OutOfMemory, PoolStarved

if TYPE_CHECKING:
    from damacy.devices.interface import Device
    from damacy.engine.engine import Engine
    from damacy.engine.slots import Slots

# A signal's handler that closes may have interrupted the holder of a lock that closing needs.
_LONGEST_CLOSE_S = 4 * CLOSE_TIMEOUT_S
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@contextmanager
def stopped_on_failure(device: Device) -> Iterator[None]:
    """Around the making of an engine: until it has a `closer`, nothing else ends the device."""
    try:
        yield
    except BaseException as error:
        device.stop()
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise OutOfMemory(
                f"cannot allocate host memory ({error}); raise `ulimit -v`", "create"
            ) from error
        raise


def closer(owner: object, engine: Engine) -> Callable[[], None]:
    """It closes the engine: when it is called, or when `owner` dies."""
    finalizer = weakref.finalize(owner, _close_dropped, engine, os.getpid())

    def close() -> None:
        if pending := finalizer.peek():
            _, _, arguments, _ = pending
            _close(*arguments)
            finalizer.detach()

    return close


def _close_dropped(engine: Engine, pid: int) -> None:
    try:
        _close(engine, pid)
    except KeyboardInterrupt:
        # Python ignores what a finalizer raises. Another thread sends it again, after this.
        _thread.start_new_thread(os.kill, (pid, signal.SIGINT))


def _close(engine: Engine, pid: int) -> None:
    """On a thread of its own, where Ctrl-C cannot leave it half done."""
    if os.getpid() != pid:
        return
    closing = threading.Thread(target=engine.close, name="closing-damacy", daemon=False)
    try:
        closing.start()
    except RuntimeError:  # the interpreter is ending, or the process may have no more threads
        engine.close()
        return
    # The garbage collector runs on any thread, and close() waits for these.
    if not threading.current_thread().name.startswith("damacy-"):
        join_threads([closing], time.monotonic() + _LONGEST_CLOSE_S)


def clear_callers(error: Exception) -> None:
    """For an error that waits its turn: it keeps the calls that led to it, and so their batches."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    with suppress(RuntimeError):  # the rest are still running
        while frame and not frame.f_code.co_flags & _RESUMABLE:
            returned, frame = frame, frame.f_back
            returned.clear()


def holdup(slots: Slots, in_flight: int, ready: bool) -> str:
    """The table's row that keeps a waiting loop from its batch, or "" for one of the engine's."""
    if ready or not in_flight:
        return "samples"
    return "slots" if slots.are_all_out else ""


def starved(timeout: float | None, slots: Slots, why: str = "") -> PoolStarved:
    if not why and slots.are_all_out:
        why = (
            f"all {slots.count} output slots are held; release batches and drop the"
            " tensors made from them (clone those to keep), or raise max_gpu_memory_bytes"
        )
    why = why or "storage is slow or stalled; check it, or raise pop_timeout_s"
    return PoolStarved(f"no batch after {timeout:g} s: {why}")
