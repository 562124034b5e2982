"""Shifts the picks of arrays that lie apart by whole voxels, and refuses other misfits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from damacy.errors import InvalidArgument
from damacy.hierarchy.array import Array
from damacy.training.fields.expand import Pad
from damacy.training.fields.frame import Frame
from damacy.training.fields.positions import REMEDY, Position, Positions
from damacy.training.fields.selection import Use

_RESAMPLE = "use levels of one resolution, or RandomCrops, Tiles or Windows, which resample"


def align_axis(
    uses: Sequence[Use],
    frame: Frame,
    axis: int,
    extent: int | None,
    base: tuple[Array, int],
    positions: Positions,
) -> int | None:
    """Change the picks on one axis, so that origins count on `base`, an array and its length.

    Gives the window's extent: an axis that is taken whole shrinks to what the arrays share.
    """
    placed = [(use, positions[use.name, axis]) for use in uses if (use.name, axis) in positions]
    _check_selections(placed, frame, axis)
    placed = [(use, position) for use, position in placed if use.picks[axis].follows]
    start, stop = 0, base[1]
    for use, position in placed:
        pick, shift = use.picks[axis], position.shift
        if shift is None:
            if extent or position.step == 1 or not position.covers(pick.length, base[1]):
                problem = _describe(position)
                raise _misfit(use.array, base[0], frame, axis, problem, _RESAMPLE)
        elif not -pick.length < shift < base[1]:
            problem = f"starts at its voxel {shift}, outside"
            raise _misfit(use.array, base[0], frame, axis, problem, "use arrays that overlap")
        elif pick.pad is Pad.NONE:
            start, stop = max(start, shift), min(stop, shift + pick.length)

    is_any_a_part = any(
        at.shift or (at.shift == 0 and at.is_stated and use.picks[axis].length != base[1])
        for use, at in placed
    )
    if not extent and is_any_a_part:
        if start >= stop or any(position.shift is None for _, position in placed):
            raise InvalidArgument(
                f"the arrays that go with {base[0].uri} share no voxels on {frame.label(axis)}, by"
                f" their OME-Zarr metadata; give them sources of their own; {REMEDY}",
                "create",
            )
        extent = stop - start
        for use, _ in placed:
            if axis not in use.picker.offsets:
                use.picks[axis] = use.picks[axis]._replace(indices=range(extent))
    for use, position in placed:
        if position.is_stated and position.shift is not None:
            use.picks[axis] = use.picks[axis].shifted(position.shift)
    return extent


def _check_selections(placed: Sequence[tuple[Use, Position]], frame: Frame, axis: int) -> None:
    """Refuse a `select` of equal indices in two arrays, where those are not the same place."""
    selected = [(use, at) for use, at in placed if axis in use.picker.select]
    for (use, at), (other, other_at) in itertools.combinations(selected, 2):
        pick, other_pick = use.picks[axis], other.picks[axis]
        if use.picker.select[axis] != other.picker.select[axis]:
            continue
        for index, other_index in zip(pick.reach, other_pick.reach, strict=True):
            start = at.start + at.step * index
            other_start = other_at.start + other_at.step * other_index
            if start + at.step <= other_start or other_start + other_at.step <= start:
                raise InvalidArgument(
                    f"the same indices are selected on {frame.label(axis)} of {use.array.uri} and"
                    f" {other.array.uri}, but by their OME-Zarr metadata index {index} of the first"
                    f" is index {(start - other_at.start) / other_at.step:g} of the second; select"
                    f" each by its own indices; {REMEDY}",
                    "create",
                )


def _describe(position: Position) -> str:
    if position.step == 1:
        return f"starts {position.start:g} voxels further in"
    return f"has voxels {position.step:g} times as large"


def _misfit(
    array: Array, base: Array, frame: Frame, axis: int, problem: str, remedy: str
) -> InvalidArgument:
    return InvalidArgument(
        f"by its metadata, compared with {base.uri} on {frame.label(axis)}, {array.uri}"
        f" {problem}, so their crops would not be aligned; {remedy}; {REMEDY}",
        "create",
    )
