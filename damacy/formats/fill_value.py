"""Parses fill values, in the spellings of both specifications and those that writers add."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from damacy.errors import DecodeError
from damacy.formats.fields import quote

_BIT_PATTERN = re.compile(r"0[xX]([0-9a-fA-F]+)")
_INTEGER = re.compile(r"[+-]?[0-9]{1,40}")
_BOOLEANS = {"true": True, "false": False}


def parse_fill_value(value: object, dtype: np.dtype[Any]) -> np.generic:
    """`value` as a scalar of `dtype`. Floats are rounded; all else must be exact."""
    try:
        fill_value: np.generic = _parse(value, dtype)[0]
    except (ValueError, OverflowError):
        raise DecodeError(
            f"fill_value {quote(value)} is not a value of type {dtype.name}"
        ) from None
    return fill_value


def _parse(value: object, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    if isinstance(value, list) and len(value) == 1:  # R's JSON writer boxes scalars
        value = value[0]
    if value is None:
        return np.zeros(1, dtype)
    is_float = dtype.kind not in "biu"
    if isinstance(value, str):
        if is_float and (match := _BIT_PATTERN.fullmatch(value)):
            return _from_bits(match[1], dtype)
        value = _from_text(value)
    if not isinstance(value, int | float):
        raise ValueError
    if is_float:
        with np.errstate(all="ignore"):  # too large a number rounds to infinity
            return np.array([float(value)]).astype(dtype)
    if int(value) != value or (dtype.kind == "b" and value not in (0, 1)):
        raise ValueError
    return np.array([int(value)], dtype)


def _from_bits(digits: str, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    bits = int(digits, 16)
    # Readers disagree on what a pattern of another width means.
    if bits and len(digits) != 2 * dtype.itemsize:
        raise ValueError
    return np.array([bits], f"u{dtype.itemsize}").view(dtype)


def _from_text(text: str) -> int | float:
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    # Through a float, a 64-bit integer would lose its low bits.
    return int(text) if _INTEGER.fullmatch(text) else float(text)
