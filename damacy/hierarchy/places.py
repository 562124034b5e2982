"""What OME-Zarr placements say of an array on an axis that it shares with its image."""

from __future__ import annotations

import math
from collections.abc import Iterator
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
    if is_first and not _is_space(array, own):  # such as a mask for all frames
        return SingleVoxel.WHOLE_AXIS
    is_inside = _is_space(array, own) and -step < start < length
    is_at_zero = abs(ours.translation[own]) <= _ROUNDING * abs(ours.scale[own])
    if not (is_at_zero or is_first) or (is_inside and _is_box(array, own, image)):
        return SingleVoxel.SLICE
    if is_at_zero and (is_first or not is_inside):
        return SingleVoxel.WHOLE_AXIS
    return SingleVoxel.UNCLEAR


def is_whole(voxels: float) -> bool:
    return abs(voxels - round(voxels)) < _ROUNDING


def is_translated(array: Array, own: int) -> bool:
    """As it is stored. A coarse level has its first centre up to half a voxel further in."""
    stored = array._axes.placement
    return bool(stored and abs(stored.translation[own]) >= abs(stored.scale[own]) / 2)


def may_be_shifted(array: Array, own: int, image: Array) -> bool:
    """Whether an array without the image's translation could be meant to lie whole voxels apart."""
    starts = {}
    for axis, start, step in _shared_axes(array, image):
        if (length := array._subset.axes[axis].stored_length) > 1:
            if abs(start) >= length * step:
                return False
            starts[axis] = start if abs(start) >= step / 2 else 0
    return all(map(is_whole, starts.values())) and bool(starts.get(own))


def _is_space(array: Array, own: int) -> bool:
    return bool(array.dims and array.dims[own].lower() in _SPACE)


def _is_box(array: Array, own: int, image: Array) -> bool:
    """If it lies apart from the image on another axis, its translation is no copy or default."""
    return any(
        is_translated(array, axis) and abs(start) >= max(step, 1) / 2
        for axis, start, step in _shared_axes(array, image)
        if axis != own and _is_space(array, axis)
    )


def _shared_axes(array: Array, image: Array) -> Iterator[tuple[int, float, float]]:
    """Each axis on which both are placed, with its `start_and_step` as they are stored."""
    ours, theirs = array._axes.placement, image._axes.placement
    for axis, name in enumerate(array.dims or ()):
        other = image._find_axis(name)
        if other is not None and (placed := start_and_step(ours, axis, theirs, other)):
            yield axis, *placed
