"""One crop of one array."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any, SupportsIndex

from damacy.plan.compiled import SampleBase

Box = tuple[tuple[int, int], ...]
Interval = Sequence[SupportsIndex] | slice


@dataclass(frozen=True, init=False, slots=True)
class Sample(SampleBase):
    """Names one crop of one array.

    Args:
        uri: The path or URL of a Zarr array.
        aabb: The box: a half-open `(start, stop)` or a slice for each axis. It is kept as pairs.

    Raises:
        TypeError: `uri` is no text or path, or an axis is no pair of integers or slice.
        ValueError: A slice has no stop, or a step other than 1.
    """

    uri: str
    aabb: Box

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return object.__reduce_ex__(self, 2)  # the older way does not know compiled bases

    @staticmethod
    def _normalized(uri: Any, aabb: Any) -> tuple[str, Box]:
        text, axes = _as_text(uri), enumerate(_as_axes(aabb))
        return text, tuple(_as_pair(interval, axis) for axis, interval in axes)


def _as_text(uri: Any) -> str:
    if not isinstance(uri, str | bytes | os.PathLike):
        raise TypeError(f"uri must be a str or a path, not {type(uri).__name__}")
    return str(os.fsdecode(uri))


def _as_axes(aabb: Any) -> Iterable[Any]:
    if isinstance(aabb, slice):  # np.s_[a:b]
        return [aabb]
    if not isinstance(aabb, Iterable):
        raise TypeError(f"aabb must hold a (start, stop) pair or a slice per axis, not {aabb!r}")
    return aabb


def _as_pair(interval: Any, axis: int) -> tuple[int, int]:
    if isinstance(interval, slice | range):
        if interval.step not in (None, 1):
            raise ValueError(f"aabb axis {axis}: a slice's step must be 1, not {interval.step!r}")
        if interval.stop is None:
            raise ValueError(f"aabb axis {axis}: a slice needs an explicit stop")
        interval = (0 if interval.start is None else interval.start, interval.stop)
    try:
        start, stop = interval
        return index(start), index(stop)
    except (TypeError, ValueError):
        raise TypeError(
            f"aabb axis {axis}: expected a slice or a (start, stop) pair of integers,"
            f" not {interval!r}; one plane is (i, i + 1)"
        ) from None
