"""Closes an engine safely: from any thread, a finalizer or a signal's handler."""

from __future__ import annotations

import _thread
import errno
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.workers import join_threads
from damacy.devices.interface import Device
from damacy.engine.engine import Engine
from damacy.errors import OutOfMemory

# A signal's handler that closes may have interrupted the holder of a lock that closing needs.
_LONGEST_CLOSE_S = 4 * CLOSE_TIMEOUT_S


@contextmanager
def stopped_on_failure(device: Device) -> Iterator[None]:
    """Stop the device if making its engine fails: until there is a `closer`, nothing else does."""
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
    """Return a function that closes the engine. It also runs when `owner` dies."""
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
    """Close on a thread of its own, where Ctrl-C cannot leave it half done."""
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
