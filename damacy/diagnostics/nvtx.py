"""NVTX ranges on the stages, for Nsight Systems.

A profiler attaches through NVTX_INJECTION64_PATH. Without it, `traced` hands back the function
itself, and so costs nothing. The calls go through CuPy's binding, which keeps the GIL.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from damacy.diagnostics.log import log

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.cache
def _binding() -> Any:
    if not os.environ.get("NVTX_INJECTION64_PATH"):
        return None
    try:
        from cupy_backends.cuda.libs import nvtx
    except ImportError:
        log.warning("a profiler is attached, but NVTX ranges need the extra cu12 or cu13 of damacy")
        return None
    return nvtx


def traced(stage: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Puts a function within the range "damacy.<stage>", if a profiler is attached."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        nvtx = _binding()
        if nvtx is None:
            return function

        @functools.wraps(function)
        def within_range(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            nvtx.RangePush(f"damacy.{stage}")
            try:
                return function(*args, **kwargs)
            finally:
                nvtx.RangePop()

        return within_range

    return decorate
