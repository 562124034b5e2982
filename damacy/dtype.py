"""The element types of batches."""

from __future__ import annotations

import functools
import operator
from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np


class Dtype(IntEnum):
    F32 = 0
    BF16 = 1
    F16 = 2
    F64 = 3
    I8 = 4
    I16 = 5
    I32 = 6
    I64 = 7
    U8 = 8
    U16 = 9
    U32 = 10
    U64 = 11
    BOOL = 12

    @classmethod
    def coerce(cls, value: object) -> Dtype:
        """From a member's number or name (in any case), or a NumPy or torch name or dtype.

        Names count bits, as the members do: "u8" is uint8, not NumPy's eight-byte code.
        """
        if isinstance(value, int | np.integer) and not isinstance(value, bool):
            found = {member.value: member for member in cls}.get(operator.index(value))
        elif isinstance(value, str) or type(value).__module__ == "torch":
            found = _BY_NAME.get(str(value).strip().lower().removeprefix("torch."))
        elif isinstance(value, np.dtype | type):
            found = _BY_NAME.get(np.dtype(value).name)
        else:
            found = None
        if found is None:
            names = ", ".join(member.name.lower() for member in cls)
            raise ValueError(f"unknown dtype {value!r}; use one of {names}")
        return found


NUMPY_DTYPES: dict[Dtype, np.dtype[Any]] = {
    Dtype.F32: np.dtype("float32"),
    Dtype.BF16: np.dtype(ml_dtypes.bfloat16),
    Dtype.F16: np.dtype("float16"),
    Dtype.F64: np.dtype("float64"),
    Dtype.I8: np.dtype("int8"),
    Dtype.I16: np.dtype("int16"),
    Dtype.I32: np.dtype("int32"),
    Dtype.I64: np.dtype("int64"),
    Dtype.U8: np.dtype("uint8"),
    Dtype.U16: np.dtype("uint16"),
    Dtype.U32: np.dtype("uint32"),
    Dtype.U64: np.dtype("uint64"),
    Dtype.BOOL: np.dtype("bool"),
}
_BY_NAME = {
    name: member
    for member, dtype in NUMPY_DTYPES.items()
    for name in (member.name.lower(), dtype.name)
}
FLOATS = (Dtype.F32, Dtype.BF16, Dtype.F16, Dtype.F64)


@functools.cache
def can_deliver(source: Dtype, output: Dtype) -> bool:
    """Anything becomes a float; an integer or bool output must hold every source value."""
    if output in FLOATS:
        return True
    return source not in FLOATS and np.can_cast(NUMPY_DTYPES[source], NUMPY_DTYPES[output], "safe")
