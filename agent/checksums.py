"""CRC-32C for compiled code."""

from __future__ import annotations

import ctypes
import functools
import importlib

from damacy.agent.arrays import c_function
from damacy.agent.errors import BackendUnavailable


@functools.cache
def crc32c() -> int:
    """The address of the C function."""
    try:
        extension = importlib.import_module("google_crc32c._crc32c")
        return c_function(ctypes.CDLL(extension.__file__), "crc32c_extend")
    except (ImportError, OSError, AttributeError) as error:
        raise BackendUnavailable(
            f"groups and disk caches need the C part of google-crc32c ({error}); install it from a"
            " wheel"
        ) from None
