"""Where the voxels of a source's arrays lie on one axis, by OME-Zarr metadata or by coordinates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from damacy.errors import InvalidArgument
from damacy.formats.units import conversion
from damacy.hierarchy.array import Array
from damacy.hierarchy.indexing import take_labels
from damacy.training.fields.coordinates import LabelledAxis, coordinate_of, load_coordinates
from damacy.training.fields.frame import Frame
from damacy.training.fields.positions import (
    REMEDY,
    Position,
    Positions,
    bases_of,
    has_default_scale,
)
from damacy.training.fields.sources import Source

_ROUNDING = 0.02  # of a voxel: translations are printed with few digits, or kept in float32


class AxisLine(NamedTuple):
    """Index i has its centre at `offset + step * i`."""

    offset: float = 0.0
    step: float = 1.0

    @classmethod
    def of(cls, position: Position) -> AxisLine:
        return cls(position.start + position.rounding + (position.step - 1) / 2, position.step)

    @property
    def position(self) -> Position:
        return Position(self.offset + (1 - self.step) / 2, self.step, is_stated=True)

    @property
    def is_whole_shift(self) -> bool:
        return self.step == 1 and float(self.offset).is_integer()

    def after(self, inner: AxisLine) -> AxisLine:
        """For the indices that `inner` places on those of this line."""
        return AxisLine(self.offset + self.step * inner.offset, self.step * inner.step)

    def on(self, other: AxisLine) -> AxisLine:
        """The same places, in the indices of another line."""
        return AxisLine((self.offset - other.offset) / other.step, self.step / other.step)

    def edges(self, length: int) -> tuple[float, float]:
        ends = self.offset - self.step / 2, self.offset + self.step * (length - 0.5)
        return min(ends), max(ends)

    def rounded(self, length: int) -> AxisLine:
        """A whole shift or its mirror image, if it differs from one by rounding alone."""
        shift, step = round(self.offset), math.copysign(1, self.step)
        if max(abs(self.step - step) * length, abs(self.offset - shift)) < _ROUNDING:
            return AxisLine(float(shift), step)
        return self


class Ruler(NamedTuple):
    """A line in the world."""

    line: AxisLine
    unit: str | None

    def on(self, other: Ruler) -> AxisLine:
        return (
            AxisLine(0.0, conversion(self.unit, other.unit) or 1.0).after(self.line).on(other.line)
        )


# By axis and by the name of an array.
Rulers = dict[int, dict[str, Ruler]]


def rulers_from_coordinates(
    sources: Sequence[Source],
    frame: Frame,
    followed: dict[str, set[int]],
    cropped: Collection[int],
    sized: Collection[int],
) -> list[Rulers]:
    """Read the evenly spaced coordinates of each source.

    Those of the axes in `sized` are wanted; those that are `followed` only where they may differ.
    """
    compared = {*cropped, *filter(frame.is_space, range(frame.rank))}
    wanted = {name: {*sized, *(axes & compared)} for name, axes in followed.items()}
    found: list[_Candidates] = []
    rulers: list[Rulers] = [{} for _ in sources]
    for source, its_rulers in zip(sources, rulers, strict=True):
        if len(source) < 2 and not sized:
            continue
        for axis, named in _labelled_axes(source, frame, wanted).items():
            placed = _placed(source, frame, axis, named) if axis in (*cropped, *sized) else {}
            if axis in sized or placed:
                found.append(_Candidates(its_rulers, axis, named, placed, list(named.values())))
            elif len({(each.stored, each.indices) for each in named.values()}) > 1:
                # A coordinate says nothing unless another array has one, so the last can wait.
                found.append(_Candidates(its_rulers, axis, named, {}, list(named.values())[:-1]))
    load_coordinates(axis for each in found for axis in each.telling)
    found = [each for each in found if any(map(coordinate_of, each.telling))]
    load_coordinates(axis for each in found for axis in each.named.values())
    for its_rulers, axis, named, placed, _ in found:
        on_axis = {name: _ruler(each) for name, each in named.items() if coordinate_of(each)}
        even = {name: ruler for name, ruler in on_axis.items() if ruler}
        if len(even) < len(on_axis) or not _can_place(even, named):
            continue
        if all(_is_of_space(each.unit) for each in even.values()) and _share_units(even | placed):
            its_rulers[axis] = even | placed
        elif axis in sized or frame.is_space(axis):
            its_rulers[axis] = even
    return rulers


class _Candidates(NamedTuple):
    """The arrays of a source that coordinates might place on one axis."""

    rulers: Rulers  # of the source
    axis: int
    named: dict[str, LabelledAxis]
    placed: dict[str, Ruler]  # by OME-Zarr
    telling: list[LabelledAxis]  # if none of these has a coordinate, nothing is placed


def _is_of_space(unit: str | None) -> bool:
    return bool(unit and (unit.startswith("degree") or conversion(unit, "meter")))


def _share_units(rulers: dict[str, Ruler]) -> bool:
    first = next(iter(rulers.values()))
    return all(conversion(each.unit, first.unit) for each in rulers.values())


def _can_place(rulers: dict[str, Ruler], axes: dict[str, LabelledAxis]) -> bool:
    """Where coordinates differ, an array without one could go with either."""
    first = next(iter(rulers.values()))
    return _share_units(rulers) and (
        len(rulers) == len(axes)
        or all(
            each.on(first).rounded(len(axes[name].indices)) == AxisLine()
            for name, each in rulers.items()
        )
    )


def _labelled_axes(
    source: Source, frame: Frame, wanted: dict[str, set[int]]
) -> dict[int, dict[str, LabelledAxis]]:
    found: dict[int, dict[str, LabelledAxis]] = {}
    for name, array in source.items():
        if array._axes.is_by_index or array.placement:
            continue
        for own, axis in enumerate(frame.axes_of(array)):
            if axis in wanted[name] and array.shape[own] > 1 and (at := array._stored_axis(own)):
                found.setdefault(axis, {})[name] = LabelledAxis(array, own, at)
    return found


def _placed(
    source: Source, frame: Frame, axis: int, labelled: dict[str, LabelledAxis]
) -> dict[str, Ruler]:
    """Of the OME-Zarr arrays that state a unit. Empty if a labelled array has the size of one."""
    rulers = {}
    for name, array in source.items():
        if (placement := array.placement) and axis in (axes := frame.axes_of(array)):
            own = axes.index(axis)
            if placement.units[own] and placement.scale[own] and not placement.unknown:
                line = AxisLine(placement.translation[own], placement.scale[own])
                rulers[name] = Ruler(line, placement.units[own])
    for name, other in itertools.product(rulers, labelled):
        ours, theirs = frame.lengths_of(source[name]), frame.lengths_of(source[other])
        if all(theirs.get(a, 1) in (1, length) for a, length in ours.items() if length > 1):
            return {}  # they line up by index
    return rulers


def _ruler(axis: LabelledAxis) -> Ruler | None:
    coordinate = coordinate_of(axis)
    assert coordinate
    unit = coordinate.encoding.get("units")
    if coordinate.stored.dtype.kind not in "iuf" or coordinate.encoding.keys() - {"units"}:
        return None
    labels = take_labels(coordinate.stored, axis.indices).astype(np.float64)
    step = float(labels[-1] - labels[0]) / (len(labels) - 1)
    misfit = np.abs(labels - np.linspace(labels[0], labels[-1], len(labels))).max()
    if "since" in str(unit) or not misfit < _ROUNDING * abs(step):
        return None
    return Ruler(AxisLine(float(labels[0]), step), unit if isinstance(unit, str) else None)


class SourceLines:
    """Places a source's arrays on the indices of the array that origins count on."""

    def __init__(self, source: Source, frame: Frame, positions: Positions, rulers: Rulers) -> None:
        self.source, self.positions, self._frame = source, positions, frame
        self.bases = bases_of(source, frame)
        self._rulers = {a: r for a, r in rulers.items() if self.bases.get(a, ("",))[0] in r}

    @property
    def axes_with_coordinates(self) -> set[int]:
        return set(self._rulers)

    def axes_not_spanned_by(self, name: str) -> set[int]:
        """Those on which its coordinates say that it must not be stretched over the others."""
        return {
            axis
            for axis, rulers in self._rulers.items()
            if name in rulers
            and (position := self._position(name, axis))
            and not position.covers(self._length(name, axis), self.bases[axis][1])
        }

    def misfits(self, name: str, axis: int, is_shared: bool) -> bool:
        """Whether the array needs a grid. Unless all share the axis's voxels, it may be coarser."""
        by_coordinates = name in self._rulers.get(axis, {})
        position = self._position(name, axis)
        if not position or not math.isfinite(position.start):
            return False
        length, base_length = self._length(name, axis), self.bases[axis][1]
        if position.shift is not None:
            return by_coordinates and (position.shift, length) != (0, base_length)
        return is_shared or position.step == 1 or not position.covers(length, base_length)

    def line(self, name: str, axis: int, is_mask: bool) -> AxisLine | None:
        """None if the array lacks the axis, or if one voxel stands for all of it."""
        array, frame = self.source[name], self._frame
        axes, position = frame.axes_of(array), self._position(name, axis)
        if axis not in axes or not frame.shares(array, axes.index(axis)):
            return None
        length, (base_name, base_length) = self._length(name, axis), self.bases[axis]
        if length == 1 < base_length and not position:
            return None
        if not position and length == base_length:
            return AxisLine()
        base = self.source[base_name]
        if not position and is_mask and not (array.placement or array._view or base._view):
            return AxisLine.of(Position(0.0, base_length / length))
        is_known = position and (position.is_stated or position.covers(length, base_length))
        if not (position and is_known and math.isfinite(position.start)):
            raise InvalidArgument(
                f"{array._label} has shape {array.shape} and {base._label} has {base.shape}, and"
                f" their metadata does not say how they line up on {frame.label(axis)}, so their"
                " crops would not be aligned; give both an OME-Zarr scale and translation, or"
                f" evenly spaced coordinates; {REMEDY}",
                "create",
            )
        return AxisLine.of(position)

    def voxel_size(self, axis: int) -> tuple[float, str | None] | None:
        """That of the array that origins count on, with its unit, if the metadata tells."""
        (base, length), frame = self.bases[axis], self._frame
        if rulers := self._rulers.get(axis):
            return abs(rulers[base].line.step), rulers[base].unit
        for name in dict.fromkeys([base, *self.source]):
            array, position = self.source[name], self.positions.get((name, axis))
            is_lined_up = position or frame.lengths_of(array).get(axis) == length
            if (placement := array.placement) and is_lined_up:
                _check_understood(array)
                if has_default_scale(array, axis, self.source, frame):
                    continue
                own = frame.axes_of(array).index(axis)
                if size := abs(placement.scale[own] / (position.step if position else 1)):
                    return size, placement.units[own]
        return None

    def _length(self, name: str, axis: int) -> int:
        return self._frame.lengths_of(self.source[name])[axis]

    def _position(self, name: str, axis: int) -> Position | None:
        if name not in (rulers := self._rulers.get(axis, {})):
            return self.positions.get((name, axis))
        line, length = rulers[name].on(rulers[self.bases[axis][0]]), self._length(name, axis)
        ratio = float(Fraction(line.step).limit_denominator(64))
        if abs(ratio - line.step) * length < _ROUNDING:
            line = line._replace(step=ratio)
        return line.rounded(length).position


def _check_understood(array: Array) -> None:
    if array.placement and array.placement.unknown:
        raise InvalidArgument(
            f"{array.uri} has a coordinate transformation ({array.placement.unknown[0]!r:.80}) that"
            f" is no scale or translation, so the size of its voxels is not known; {REMEDY}",
            "create",
        )
