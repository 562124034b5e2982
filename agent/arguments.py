"""Checks the numbers and flags that users pass. A bool is no number here."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, TypeGuard

import numpy as np

UNLIMITED = 2**63 - 1


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_positive(value: Any) -> TypeGuard[float]:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(value > 0)


def checked_integer(name: str, value: Any, low: int, high: int = UNLIMITED) -> int:
    if isinstance(value, float) and value.is_integer():  # people write 4e9 for a size
        value = int(value)
    if not is_integer(value):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    if not low <= value <= high:
        allowed = f"at least {low}" if high == UNLIMITED and value < low else f"{low} to {high}"
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return int(value)


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def set_fields(frozen: object, **values: object) -> None:
    """Put the checked values in a frozen dataclass, from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
