"""CRC-32 for compiled code."""

from __future__ import annotations

import ctypes
import functools
import importlib

from damacy.agent.arrays import c_function
from damacy.agent.errors import BackendUnavailable


@functools.cache
def crc32() -> int:
    """The address of libdeflate's function, which is up to twice as fast as SSE's CRC-32C."""
    try:
        extension = importlib.import_module("deflate._deflate")
        return c_function(ctypes.CDLL(extension.__file__), "libdeflate_crc32")
    except (ImportError, OSError, AttributeError) as error:
        raise BackendUnavailable(
            f"groups and disk caches need the C part of deflate ({error}); install it from a wheel"
        ) from None
