"""What a Pipeline and a Loader's reader share, in front of their engine. It compiles nothing."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from damacy.errors import PoolStarved

if TYPE_CHECKING:
    from damacy.engine.engine import Engine
    from damacy.engine.slots import Slots


def closer(owner: object, engine: Engine) -> Callable[[], object]:
    """It closes the engine once: when it is called, or when `owner` dies."""
    return weakref.finalize(owner, _close, engine, os.getpid())


def _close(engine: Engine, pid: int) -> None:
    if os.getpid() != pid:
        return
    if threading.current_thread().name.startswith("damacy-"):
        # The garbage collector runs on any thread, and close() waits for these.
        threading.Thread(target=engine.close, name="closing-damacy").start()
    else:
        engine.close()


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
