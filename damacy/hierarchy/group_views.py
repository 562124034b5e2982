"""What a view of a group takes of each array in it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from damacy.errors import InvalidArgument
from damacy.hierarchy.array import Array
from damacy.hierarchy.indexing import Axis, LabelSearch
from damacy.hierarchy.places import (
    SingleVoxel,
    is_translated,
    is_whole,
    may_be_shifted,
    single_voxel,
    start_and_step,
)
from damacy.plan.subsets import Indices

_REMEDY = "take it from the whole group, and select on it alone"


class AxisChoice(NamedTuple):
    """What `sel` or `isel` was given for one axis."""

    axis: Axis
    given: Any
    search: LabelSearch | None  # None for positions
    # Once a group is met that has arrays with this axis: one of them, and what is taken of it.
    reference: Array | None = None
    indices: Indices | None = None

    def resolved_in(self, array: Array) -> AxisChoice:
        own = array._axis(self.axis)
        indices = array._indices(own, self.given, self.search)
        return self._replace(reference=array, indices=indices)

    @property
    def length(self) -> int:
        return self.reference.shape[self.reference._axis(self.axis)] if self.reference else 0


def reference_for(axis: Axis, arrays: Iterable[Array]) -> Array | None:
    """The array that says how long a group's axis is: of those with the most axes, the longest."""

    def weight(array: Array) -> tuple[bool, int, int]:
        length = array.shape[array._axis(axis)]
        return length > 1, len(array.shape), length

    return max((a for a in arrays if a._find_axis(axis) is not None), key=weight, default=None)


def member_view(array: Array, choices: Sequence[AxisChoice], finest: Array | None = None) -> Array:
    """Raises for an array of which the same indices would be another part.

    `finest` is the whole first level of the pyramid, if the array is a coarser one.
    """
    chosen: dict[int, Indices] = {}
    for choice in choices:
        own = array._find_axis(choice.axis)
        if own is None:
            if isinstance(choice.axis, str) and not array.dims and choice.length in array.shape:
                raise InvalidArgument(
                    f"{array.uri} has no axis names, so it is not known whether it has"
                    f" {choice.axis!r}; {_REMEDY}",
                    "select",
                )
            continue
        if choice.indices is None:
            choice = choice.resolved_in(array)
        assert choice.indices is not None
        indices: Indices | None
        if finest and array.shape[own] != finest.shape[finest._axis(choice.axis)]:
            indices = _part_of_level(array, own, finest, choice)
        else:
            indices = _same_indices(array, own, choice)
        if indices is None:
            for_level = "slice at the edges of its voxels, or " * bool(finest)
            raise InvalidArgument(
                f"{array._describe(own)} has the length {array.shape[own]}, but the view of its"
                f" group counts on one of {choice.length}; {for_level}{_REMEDY}",
                "select",
            )
        chosen[own] = indices
    return array._narrowed(chosen)


def _same_indices(array: Array, own: int, choice: AxisChoice) -> Indices | None:
    """None if it has none. A length of 1 stands for the whole axis, unless it is a slice."""
    taken, length, image = choice.indices, array.shape[own], choice.reference
    assert image
    placed = _placed(array, own, choice)
    # One index drops the axis, and with it the translation that a loader would go by.
    if placed and isinstance(taken, int):
        index = math.floor((taken + 0.5 - placed[0]) / placed[1])
        found: Indices | None = index if 0 <= index < length else None
    elif placed and isinstance(taken, range) and placed[1] == 1 and is_whole(placed[0]):
        found = _inside(taken, round(placed[0]), length) or None
    elif length == choice.length:
        return taken
    elif length == 1:
        return 0 if isinstance(taken, int) else range(1)
    else:
        return None
    if found is None:
        raise InvalidArgument(
            f"by its translation, {array._describe(own)} has no voxel at {choice.given!r:.80} of"
            f" {image._label}; {_REMEDY}",
            "select",
        )
    return found


def _placed(array: Array, own: int, choice: AxisChoice) -> tuple[float, float] | None:
    """Its start and step on the reference, if its translation says where it lies."""
    image, length = choice.reference, array.shape[own]
    assert image
    other = image._axis(choice.axis)
    if array._subset.axes[own].stored_length == 1:
        has_place = single_voxel(array, own, image, other) is not SingleVoxel.WHOLE_AXIS
    else:  # a label often leaves out the translation of its image
        has_place = is_translated(array, own)
        if not has_place and isinstance(choice.indices, int) and may_be_shifted(array, own, image):
            raise InvalidArgument(
                f"{image.uri} has a translation on axis {choice.axis!r} and {array.uri} has none,"
                f" so it is unclear whether the second is shifted; {_REMEDY}",
                "select",
            )
    if not (has_place and (placed := start_and_step(array.placement, own, image.placement, other))):
        return None
    start, step = placed
    is_rounded = length == choice.length > 1 and abs(step - 1) * length < 1
    return start, 1 if is_rounded else step


def _inside(taken: range, start: int, length: int) -> range:
    """Those of the indices that an array which begins at `start` has, as its own."""
    rising = taken[:: 1 if taken.step > 0 else -1]
    kept = rising[bisect_left(rising, start) : bisect_left(rising, start + length)]
    return range(kept.start - start, kept.stop - start, kept.step)[:: 1 if taken.step > 0 else -1]


def _part_of_level(level: Array, own: int, finest: Array, choice: AxisChoice) -> range | None:
    """The voxels of a coarser level that are just a slice of the finest; None if it cuts one."""
    other = finest._axis(choice.axis)
    taken = _same_indices(finest, other, choice)
    placed = start_and_step(level.placement, own, finest.placement, other)
    if not (isinstance(taken, range) and taken.step == 1 and placed):
        return None
    start, step = placed
    # Writers disagree on whether a coarse level's first voxel has its centre moved.
    if abs(start) >= step / 2:
        return None
    first = taken.start / step
    stop = level.shape[own] if taken.stop == finest.shape[other] else taken.stop / step
    if not (is_whole(first) and is_whole(stop)):
        return None
    return range(level.shape[own])[round(first) : round(stop)] or None
