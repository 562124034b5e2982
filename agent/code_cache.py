"""Loads cached machine code without the compiler.

Before its first load, Numba imports all that it could ever compile, SciPy included. That is a third
of the time to a first batch, and our code needs only its runtime. The short way uses Numba's
internals, so releases newer than those that we know take the usual one.
"""

from __future__ import annotations

from typing import Any

import numba

_NEWEST_KNOWN = (0, 68)


def load_quickly(dispatcher: Any) -> None:
    """For a dispatcher with a cache. After a miss, the compiler imports what it needs."""
    if numba.version_info.short > _NEWEST_KNOWN:
        return
    from numba.core.runtime import rtsys

    cache = dispatcher._cache

    def load_overload(signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        return cache._load_overload(signature, context)

    cache.load_overload = load_overload
