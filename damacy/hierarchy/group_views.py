"""What a view of a group takes of each array in it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from damacy.errors import InvalidArgument
from damacy.formats.units import conversion
from damacy.hierarchy.array import Array
from damacy.hierarchy.indexing import Axis, LabelSearch
from damacy.plan.subsets import Indices

_ROUNDING = 0.02  # of a voxel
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
        indices: Indices | None = None
        if finest and array.shape[own] != finest.shape[finest._axis(choice.axis)]:
            indices = _part_of_level(array, own, finest, choice)
        elif array.shape[own] in (1, choice.length):
            indices = _same_indices(array, own, choice)
        if indices is None:
            raise InvalidArgument(
                f"{array._describe(own)} has the length {array.shape[own]}, but the view of its"
                f" group counts on one of {choice.length}; {_REMEDY}",
                "select",
            )
        chosen[own] = indices
    return array._narrowed(chosen)


def _same_indices(array: Array, own: int, choice: AxisChoice) -> Indices | None:
    """A length of 1 stands for the whole axis."""
    taken, length = choice.indices, array.shape[own]
    if not isinstance(taken, int):
        return taken if length == choice.length else range(1)
    # One index drops the axis, and with it the translation that a loader would go by.
    assert choice.reference
    on_reference = _placed_on(choice.reference, array, choice.axis)
    if not (on_reference and _is_translation_meant(array, own, choice.reference)):
        return taken if length == choice.length else 0
    start, step = on_reference
    is_rounded = abs(step - 1) * length < 1 < length
    index = math.floor((taken + 0.5 - start) / (1 if is_rounded else step))
    if not 0 <= index < length:
        raise InvalidArgument(
            f"by its translation, {array._describe(own)} has no voxel at index {taken} of"
            f" {choice.reference._label}; {_REMEDY}",
            "select",
        )
    return index


def _is_translation_meant(array: Array, own: int, reference: Array) -> bool:
    """A label often leaves out that of its image, and a projection has 0 on its axis."""
    stored, dims = array._axes.placement, array.dims or ()
    assert stored
    pairs = zip(stored.translation, stored.scale, strict=True)
    moved = [axis for axis, (at, size) in enumerate(pairs) if abs(at) >= abs(size) / 2]
    if own in moved or not (dims and dims[own].lower() in ("z", "y", "x")):
        return own in moved
    shared = [dims[axis] for axis in moved if reference._find_axis(dims[axis]) is not None]
    return any((at := _placed_on(reference, array, name)) and abs(at[0]) > 0.5 for name in shared)


def _part_of_level(level: Array, own: int, finest: Array, choice: AxisChoice) -> range | None:
    """The voxels of a coarser level that lie wholly within a slice of the finest."""
    taken, on_finest = choice.indices, _placed_on(finest, level, choice.axis)
    if not (isinstance(taken, range) and taken.step == 1 and on_finest and on_finest[1] > 1):
        return None
    if finest.shape[finest._axis(choice.axis)] != choice.length:
        return None
    start, step = on_finest
    if abs(start) < step / 2:  # writers disagree on whether its first centre is moved
        start = 0
    first = max(math.ceil((taken.start - start) / step - _ROUNDING), 0)
    stop = max(math.floor((taken.stop - start) / step + _ROUNDING), 0)
    return range(level.shape[own])[first : None if taken.stop == choice.length else stop] or None


def _placed_on(base: Array, array: Array, axis: Axis) -> tuple[float, float] | None:
    """Where an array's first voxel starts, and its size, in voxels of `base`; None if unknown."""
    ours, theirs = array.placement, base.placement
    own, other = array._axis(axis), base._axis(axis)
    if not (ours and theirs and ours.scale[own] and theirs.scale[other]):
        return None
    if not (factor := conversion(ours.units[own], theirs.units[other])):
        return None
    step = ours.scale[own] * factor / theirs.scale[other]
    centre = (ours.translation[own] * factor - theirs.translation[other]) / theirs.scale[other]
    return (centre + (1 - step) / 2, step) if step and math.isfinite(centre + step) else None
