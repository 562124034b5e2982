"""The element types of batches."""

from __future__ import annotations

import functools
import operator
from enum import IntEnum
from typing import Any

import numpy as np

from damacy.agent.arguments import is_integer


class Dtype(IntEnum):
    """Names the element type of a batch.

    Any source casts to a float. An integer or bool batch takes only sources that it holds exactly.
    `Dtype.coerce` finds the member for a name, or for a NumPy or torch type.
    """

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
        """Return the member for a number, a name in any case, or a NumPy or torch type.

        Names count bits, as the members do: "u8" is uint8, not NumPy's eight-byte code.

        Raises:
            ValueError: No member fits.
        """
        if is_integer(value):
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


_NAMES = {
    Dtype.F32: "float32",
    Dtype.BF16: "bfloat16",
    Dtype.F16: "float16",
    Dtype.F64: "float64",
    Dtype.I8: "int8",
    Dtype.I16: "int16",
    Dtype.I32: "int32",
    Dtype.I64: "int64",
    Dtype.U8: "uint8",
    Dtype.U16: "uint16",
    Dtype.U32: "uint32",
    Dtype.U64: "uint64",
    Dtype.BOOL: "bool",
}


class _NumpyDtypes(dict[Dtype, np.dtype[Any]]):
    def __missing__(self, dtype: Dtype) -> np.dtype[Any]:
        if dtype == Dtype.BF16:
            import ml_dtypes  # noqa: F401  # gives NumPy the name; slow, so only when it is needed
        return self.setdefault(dtype, np.dtype(_NAMES[dtype]))


NUMPY_DTYPES = _NumpyDtypes()
ITEMSIZES = {dtype: 2 if dtype is Dtype.BF16 else NUMPY_DTYPES[dtype].itemsize for dtype in Dtype}
_BY_NAME = {name: member for member, own in _NAMES.items() for name in (member.name.lower(), own)}
FLOATS = (Dtype.F32, Dtype.BF16, Dtype.F16, Dtype.F64)


@functools.cache
def can_deliver(source: Dtype, output: Dtype) -> bool:
    """Anything becomes a float; an integer or bool output must hold every source value."""
    if output in FLOATS:
        return True
    return source not in FLOATS and np.can_cast(NUMPY_DTYPES[source], NUMPY_DTYPES[output], "safe")
