"""The arrays that Python and compiled code share. All are contiguous and writable.

arrays.pxd gives the same names their meaning in compiled code.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Ints2 = NDArray[np.int64]
Ints3 = NDArray[np.int64]
Flags = NDArray[np.bool_]
Records = NDArray[Any]


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def record(*names: str, floats: Iterable[str] = ()) -> np.dtype[np.void]:
    """A table's row. `NAME = record(...)` is also `struct Name` to compiled code."""
    return np.dtype([(name, np.float64 if name in floats else np.int64) for name in names])


def c_function(library: ctypes.CDLL, name: str) -> int:
    """Its address, for `call_c` in compiled code."""
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
