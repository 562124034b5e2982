"""Parses the names of data types, in both versions."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from damacy.dtype import NUMPY_DTYPES, Dtype
from damacy.errors import DecodeError, DtypeMismatch
from damacy.formats.fields import parse_extension, quote

_CODES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_BY_CODE: dict[str, np.dtype[Any]] = {code: np.dtype(code) for code in _CODES}
_NAMES = {"bfloat16", *(dtype.name for dtype in _BY_CODE.values())}
_TYPESTR = re.compile(r"([<>|=]?)([a-zA-Z])(\d*)(\[\w+\])?")
_KINDS = {
    "c": "complex numbers",
    "m": "time spans",
    "M": "datetimes",
    "O": "Python objects",
    "S": "byte strings",
    "U": "strings",
    "V": "raw bytes",
}


def parse_data_type(value: object) -> np.dtype[Any]:
    """Version 3's `data_type`."""
    name = parse_extension(value, "data_type").name
    if name not in _NAMES:
        raise _unsupported(f"data_type {quote(name)}")
    return NUMPY_DTYPES[Dtype.coerce(name)]


def parse_typestr(value: object) -> tuple[np.dtype[Any], bool]:
    """Version 2's `dtype`: the type in native byte order, and whether it is stored big-endian."""
    if isinstance(value, list):
        raise _unsupported(f"dtype {quote(value)} (structs)")
    if not isinstance(value, str):
        raise DecodeError(f"dtype must be a string such as '<u2', not {quote(value)}")
    if value in _NAMES:  # TensorStore writes "bfloat16", which has no code
        return NUMPY_DTYPES[Dtype.coerce(value)], False
    if match := _TYPESTR.fullmatch(value):
        byte_order, kind, size, unit = match.groups()
        if kind + size in _BY_CODE and not unit:
            return _BY_CODE[kind + size], byte_order == ">"
        if kind in _KINDS:
            raise _unsupported(f"dtype {quote(value)} ({_KINDS[kind]})")
    raise _unsupported(f"dtype {quote(value)}")


def _unsupported(what: str) -> DtypeMismatch:
    return DtypeMismatch(
        f"{what} is not supported: only bool, integers of 8 to 64 bits, float16, float32, "
        "float64 and bfloat16 are read"
    )
