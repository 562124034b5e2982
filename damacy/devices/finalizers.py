"""Finalizers that run no Python code.

Python raises KeyboardInterrupt in whatever code the main thread runs next, and ignores what a
finalizer raises. So a Ctrl-C that meets `__del__` or `weakref.finalize` is lost, and the rest of
the finalizer with it. These are chains of C calls, which no signal handler interrupts.
"""

from __future__ import annotations

import atexit
import operator
import os
import weakref
from collections.abc import Callable
from functools import partial

_pending: dict[object, weakref.ref[object]] = {}  # a reference that is gone calls nothing

# A child has neither the threads nor the CUDA context. At exit, tensors may still be in use.
os.register_at_fork(after_in_child=_pending.clear)
atexit.register(_pending.clear)


def when_gone(owner: object, *steps: Callable[[], object]) -> Callable[[], object]:
    """Call the steps once: when `owner` goes, or earlier through the function returned.

    Each must be a C function, or a `partial` of one, that takes no lock of Python's.
    """
    key = object()
    calls = map(operator.methodcaller("__call__"), (partial(_pending.pop, key, None), *steps))
    once = map(list, [calls])
    _pending[key] = weakref.ref(owner, partial(next, once))
    return partial(next, once, None)
