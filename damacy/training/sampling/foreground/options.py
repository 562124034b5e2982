"""`Foreground`, and the checks of its options."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from damacy.agent.arguments import is_integer, set_fields
from damacy.hierarchy.indexing import Axis
from damacy.training.fields.field import checked_indices


@dataclass(frozen=True, eq=False)
class Foreground:
    """Says which voxels of a mask the crops of `RandomCrops` cover. By default, any above 0.

    Args:
        array: The mask's name in each source. It may have any resolution.
        classes: Each crop first draws a value of the mask, and then a voxel that has it. A dict
            gives each value's share, a list equal shares, and "balanced" equal shares to all
            values above 0 that are found.
        select: `{axis: indices}`, as for `Field`. Only this part of the mask is read and counts.
        weighted: Whether a voxel is drawn in proportion to its value. Default: False.

    Raises:
        ValueError: An option is malformed. `Loader()` raises for a class that no mask has.
    """

    array: str
    _: KW_ONLY
    classes: Iterable[int] | Mapping[int, float] | Literal["balanced"] | None = None
    select: Mapping[Axis, Any] | None = None
    weighted: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.array, str):
            raise ValueError(
                f"foreground must be the name of an array in each source, not {self.array!r:.200}"
            )
        classes, select = _classes(self.classes), checked_indices("select", self.select)
        set_fields(self, classes=classes, select=select, weighted=bool(self.weighted))
        if self.weighted and self.classes is not None:
            raise ValueError("a mask's values are classes or weights; give classes or weighted")


def shares_of(foreground: Foreground) -> dict[int, float] | None:
    """By class, if the classes are given."""
    return foreground.classes if isinstance(foreground.classes, dict) else None


def _classes(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == "balanced"):
        return value
    listed = list(value) if isinstance(value, Iterable) else []
    shares = list(value.values()) if isinstance(value, Mapping) else [1] * len(listed)
    if not (all(map(_is_class, listed)) and all(map(_is_share, shares)) and any(shares)):
        raise ValueError(
            'classes must be "balanced", a list of integers, or a dict that gives integers their'
            f" shares, none negative and not all 0; not {value!r:.200}"
        )
    return dict(sorted((int(c), float(n)) for c, n in zip(listed, shares, strict=True) if n))


def _is_class(value: Any) -> bool:
    is_whole = is_integer(value) or (isinstance(value, Real | np.bool_) and value % 1 == 0)
    return is_whole and -(2**63) <= int(value) < 2**64


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf
