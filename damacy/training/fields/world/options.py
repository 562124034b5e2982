"""Checks a sampler's `spacing`, `within`, `rotate` and `zoom`, before any source is open."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from damacy.hierarchy.indexing import Axis

Range = tuple[float, float]
Spacing = Mapping[Axis, float] | Sequence[float | None]
Rotate = Mapping[tuple[Axis, Axis], float | Range]
Zoom = float | Range | Mapping[tuple[Axis, ...], float | Range]

_MAX_PLANES = 3


def checked_world(spacing: Any, within: Any) -> dict[str, Any]:
    """The two options that all samplers have."""
    if not isinstance(within, str | None):
        raise ValueError(f"within must be the name of an array in the sources, not {within!r:.200}")
    return {"spacing": _checked_spacing(spacing), "within": within}


def checked_rotate(value: Any) -> dict[tuple[Axis, Axis], Range]:
    """Give each plane its range of degrees. One that is never rotated is left out."""
    problem = ValueError(
        f"rotate must map up to {_MAX_PLANES} planes to the largest angle in degrees or to a (low,"
        f" high), as {{('y', 'x'): 180}}; not {value!r:.200}"
    )
    if not isinstance(value, Mapping | None) or len(value or {}) > _MAX_PLANES:
        raise problem
    planes = {}
    for plane, angles in (value or {}).items():
        ends = _range((-angles, angles) if _is_number(angles) else angles)
        if not (ends and isinstance(plane, tuple) and len(plane) == 2):
            raise problem
        if ends != (0, 0):
            planes[plane] = ends
    return planes


def checked_zoom(value: Any) -> Zoom | None:
    """Give a range, or one under its axes. None if samples keep their size."""
    if value is None:
        return None
    axes, factors = None, value
    if isinstance(value, Mapping) and len(value) == 1:
        ((axes, factors),) = value.items()
    ends = _range((factors, factors) if _is_number(factors) else factors)
    if not ends or ends[0] <= 0 or axes == ():
        raise ValueError(
            "zoom must be a positive factor or a (low, high), or one of those under its axes, as"
            f" {{('y', 'x'): (0.7, 1.4)}}; not {value!r:.200}"
        )
    if ends == (1, 1):
        return None
    return ends if axes is None else {axes if isinstance(axes, tuple) else (axes,): ends}


def _checked_spacing(value: Any) -> Spacing | None:
    if value is None:
        return None
    if np.iterable(value) and not isinstance(value, str | bytes):
        given = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
        if all(size is None or (_is_number(size) and size > 0) for size in given.values()):
            sizes = {axis: size and float(size) for axis, size in given.items()}
            return sizes if isinstance(value, Mapping) else tuple(sizes.values())
    raise ValueError(
        "spacing must hold a positive voxel size for each axis, as a tuple or as a dict by axis;"
        f" not {value!r:.200}"
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _range(value: Any) -> Range | None:
    ends = list(value) if np.iterable(value) and not isinstance(value, Mapping) else []
    if len(ends) == 2 and all(map(_is_number, ends)):
        low, high = map(float, ends)
        return (low, high) if 0 <= high - low < math.inf else None
    return None
