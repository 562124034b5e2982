"""What a Pipeline and a Loader's reader share, in front of their engine. It compiles nothing."""

from __future__ import annotations

import _thread
import os
import signal
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from damacy.errors import PoolStarved

if TYPE_CHECKING:
    from damacy.engine.engine import Engine
    from damacy.engine.slots import Slots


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
    closing = threading.Thread(target=engine.close, name="closing-damacy")
    try:
        closing.start()
    except RuntimeError:  # the interpreter is ending, or the process may have no more threads
        engine.close()
        return
    # The garbage collector runs on any thread, and close() waits for these.
    if not threading.current_thread().name.startswith("damacy-"):
        closing.join()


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
