"""What OME-Zarr placements say of an array on an axis that it shares with its image."""

from __future__ import annotations

import math
from enum import Enum, auto

from damacy.formats.placement import Placement
from damacy.formats.units import conversion
from damacy.hierarchy.array import Array

_ROUNDING = 0.02  # of a voxel
_SPACE = "z", "y", "x"


class SingleVoxel(Enum):
    """What an array is that is stored with one voxel on an axis."""

    SLICE = auto()
    WHOLE_AXIS = auto()  # such as a projection
    UNCLEAR = auto()


def start_and_step(
    ours: Placement | None, own: int, theirs: Placement | None, other: int
) -> tuple[float, float] | None:
    """Where our first voxel starts, and its size, in their voxels; None if that is unknown."""
    if not (ours and theirs and ours.scale[own] and theirs.scale[other]):
        return None
    if not (factor := conversion(ours.units[own], theirs.units[other])):
        return None
    step = ours.scale[own] * factor / theirs.scale[other]
    centre = (ours.translation[own] * factor - theirs.translation[other]) / theirs.scale[other]
    return (centre + (1 - step) / 2, step) if step and math.isfinite(centre + step) else None


def single_voxel(array: Array, own: int, image: Array, other: int) -> SingleVoxel:
    """By the stored arrays, so that a view changes nothing.

    A projection has a translation of 0 on its axis, or its image's. So may a slice.
    """
    ours, length = array._axes.placement, image._subset.axes[other].stored_length
    placed = start_and_step(ours, own, image._axes.placement, other)
    if not (ours and placed and ours.has_translation) or length == 1:
        return SingleVoxel.WHOLE_AXIS
    start, step = placed
    if step > length - 1 and abs(start) <= step / 2:
        return SingleVoxel.WHOLE_AXIS
    is_first = min(abs(start), abs(start + (step - 1) / 2)) < (_ROUNDING if step == 1 else 0.5)
    is_inside = _is_space(array, own) and -step < start < length
    if is_first and not _is_space(array, own):  # such as a mask for all frames
        return SingleVoxel.WHOLE_AXIS
    if abs(ours.translation[own]) > _ROUNDING * abs(ours.scale[own]):
        is_clear = not is_first or (is_inside and _is_box(array, own, image))
        return SingleVoxel.SLICE if is_clear else SingleVoxel.UNCLEAR
    if is_inside and _is_box(array, own, image):
        return SingleVoxel.SLICE
    return SingleVoxel.UNCLEAR if is_inside and not is_first else SingleVoxel.WHOLE_AXIS


def is_translated(array: Array, own: int) -> bool:
    """As it is stored. A coarse level has its first centre up to half a voxel further in."""
    stored = array._axes.placement
    return bool(stored and abs(stored.translation[own]) >= abs(stored.scale[own]) / 2)


def may_be_shifted(array: Array, own: int, image: Array) -> bool:
    """Whether an array without the image's translation could be meant to lie whole voxels apart."""
    starts = {}
    for axis, name in enumerate(array.dims or ()):
        other = image._find_axis(name)
        if other is not None and array._subset.axes[axis].stored_length > 1:
            placed = start_and_step(array._axes.placement, axis, image._axes.placement, other)
            start, step = placed or (0, 1)
            if abs(start) >= array._subset.axes[axis].stored_length * step:
                return False
            starts[axis] = start if abs(start) >= step / 2 else 0
    is_whole = all(abs(start - round(start)) < _ROUNDING for start in starts.values())
    return is_whole and bool(starts.get(own))


def _is_space(array: Array, own: int) -> bool:
    return bool(array.dims and array.dims[own].lower() in _SPACE)


def _is_box(array: Array, own: int, image: Array) -> bool:
    """If it lies apart from the image on another axis, its translation is no copy or default."""
    for axis, name in enumerate(array.dims or ()):
        other = image._find_axis(name)
        if axis != own and other is not None and _is_space(array, axis):
            placed = start_and_step(array._axes.placement, axis, image._axes.placement, other)
            if placed and is_translated(array, axis) and abs(placed[0]) >= max(placed[1], 1) / 2:
                return True
    return False
