"""Lays one grid of output voxels over each source.

Origins count on the grid. Fields see each array as if it were stored on it, by a stand-in of that
shape, so windows, offsets, bounds and draws need not know of voxel sizes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from damacy.diagnostics.log import log
from damacy.errors import DamacyError, InvalidArgument
from damacy.formats.units import conversion
from damacy.hierarchy.array import Array
from damacy.training.fields.field import Field, arrays_of
from damacy.training.fields.frame import Frame
from damacy.training.fields.positions import (
    Position,
    Positions,
    positions_in,
    warn_of_lone_translation,
)
from damacy.training.fields.slices import slices_in
from damacy.training.fields.sources import Levels, Source
from damacy.training.fields.world.levels import coarsest_level
from damacy.training.fields.world.lines import AxisLine, SourceLines, rulers_from_coordinates

_ROUNDING = 1e-6  # of a voxel
_MOST_VOXELS = 2**53  # that a float counts exactly


@dataclass
class SourceGrid:
    """One source on its grid. The dicts lack the axes on which origins count stored voxels."""

    stored: Source  # the levels that are read
    stand_ins: Source
    positions: Positions  # of the stand-ins
    axes: dict[int, AxisLine] = field(
        default_factory=dict
    )  # on the finest array that origins count on
    lines: dict[tuple[str, int], AxisLine] = field(default_factory=dict)  # of `stored`, on the grid
    mask_positions: Positions = field(default_factory=dict)  # of its finest level
    sizes: dict[int, float] = field(default_factory=dict)  # of a voxel, in the rotated planes
    within: dict[int, range] = field(default_factory=dict)  # where windows may lie
    by_coordinates: set[int] = field(default_factory=set)  # axes on which labels may differ

    def is_resampled(self, axis: int) -> bool:
        return any(a == axis and not line.is_whole_shift for (_, a), line in self.lines.items())

    @property
    def settings(self) -> tuple[Any, ...]:
        """What samples depend on, for a state's digest. Empty if origins count stored voxels."""
        rows = [(axis, *line) for axis, line in self.axes.items() if line != AxisLine()]
        return tuple(f"{number:.9g}" for row in [*rows, *self.sizes.items()] for number in row)


@dataclass(frozen=True)
class GridOptions:
    """What the sampler asks for, by the frame's axes."""

    spacing: Mapping[int, float]
    within: str | None
    mask: str | None
    planes: Sequence[tuple[int, int]]  # that are rotated
    warped: Collection[int]  # axes that are rotated or zoomed
    turned: Collection[int]


def stored_grids(
    sources: Sequence[Source],
    fields: Mapping[str, Field],
    frame: Frame,
    window: Sequence[int | None],
) -> list[SourceGrid]:
    """The arrays as they are."""
    followed, with_offsets = _followed_axes(fields, frame), _axes_with_offsets(fields, frame)

    def moves(name: str, axis: int) -> bool:
        return bool(window[axis] or axis in with_offsets) and axis in followed.get(name, [axis])

    slices = zip(sources, slices_in(sources, frame, moves), strict=True)
    found = [positions_in(source, frame, its_slices) for source, its_slices in slices]
    warn_of_lone_translation(sources, found, frame)
    pairs = zip(sources, found, strict=True)
    return [SourceGrid(source, source, positions) for source, positions in pairs]


def lay_grids(
    sources: Sequence[Source],
    levels: Sequence[Levels],
    fields: Mapping[str, Field],
    frame: Frame,
    window: Sequence[int | None],
    options: GridOptions,
) -> list[SourceGrid]:
    plain = stored_grids(sources, fields, frame, window)
    sized = {*options.spacing, *(axis for plane in options.planes for axis in plane)}
    _check_selections(fields, frame, {*options.spacing, *options.warped})
    followed = _followed_axes(fields, frame)
    followed |= {name: set(range(frame.rank)) for name in (options.within, options.mask) if name}
    cropped = {axis for axis, extent in enumerate(window) if extent}
    rulers = rulers_from_coordinates(sources, frame, followed, cropped, sized)
    axes = {*sized, *options.warped}
    if not (axes or options.within or any(rulers) or any(each.positions for each in plain)):
        return plain
    placed = [
        SourceLines(each.stored, frame, each.positions, its_rulers)
        for each, its_rulers in zip(plain, rulers, strict=True)
    ]

    def misfitting(lines: SourceLines, shared: Collection[int]) -> set[int]:
        return {
            axis
            for name in {*frame.members, *filter(None, [options.within])}
            for axis in followed[name] & lines.bases.keys()
            if lines.misfits(name, axis, axis in shared)
        }

    for lines in placed:
        axes |= misfitting(lines, cropped | _stacked_unequally(lines.source, fields, frame))
        if options.mask and options.mask not in frame.members:
            axes |= lines.axes_not_spanned_by(options.mask)
        if options.within:
            array = lines.source[options.within]
            own = [a for i, a in enumerate(frame.axes_of(array)) if i != array._channel_axis]
            axes |= set(own) & (cropped | _axes_with_offsets(fields, frame))
    if not axes:
        return plain
    # With a grid, an axis of space that is taken whole has the same voxels in all fields too.
    space = set(filter(frame.is_space, range(frame.rank)))
    for lines in placed if space - cropped else ():
        axes |= misfitting(lines, space)
    in_order = sorted({*axes, *options.turned})
    units = {axis: _voxel_size(placed[0], frame, axis)[1] for axis in options.spacing}
    lacking: list[DamacyError] = []
    grids = [
        _grid_of(lines, its_levels, frame, in_order, options, units, lacking)
        for lines, its_levels in zip(placed, levels, strict=True)
    ]
    if lacking:
        log.warning("%d coarser levels are missing, and so not read: %s", len(lacking), lacking[0])
    if options.within and options.within not in frame.members:
        for grid in grids:
            _check_holds_window(grid, options.within, frame, window)
    return grids


def _axes_with_offsets(fields: Mapping[str, Field], frame: Frame) -> set[int]:
    """Those of time and space, along which samples may move even if `shape` leaves them out."""
    found = (frame.by_axis(f.offsets, f"offsets of the field {n!r}") for n, f in fields.items())
    return {axis for axes in found for axis in axes if frame.is_time_or_space(axis)}


def _stacked_unequally(source: Source, fields: Mapping[str, Field], frame: Frame) -> set[int]:
    """The axes of space on which the arrays of one field differ in length."""
    found = set()
    for name, each in fields.items():
        lengths = [frame.lengths_of(source[array]) for array in arrays_of(name, each)]
        axes = set(filter(frame.is_space, range(frame.rank))) if len(lengths) > 1 else set()
        if each.channel_axis is not None:
            axes.discard(frame.axis(each.channel_axis, "channel_axis"))
        found |= {axis for axis in axes if len({n.get(axis, 1) for n in lengths} - {1}) > 1}
    return found


def _check_holds_window(
    grid: SourceGrid, within: str, frame: Frame, window: Sequence[int | None]
) -> None:
    for axis, voxels in grid.within.items():
        if len(voxels) < (window[axis] or 0):
            raise InvalidArgument(
                f"no sample fits within {grid.stored[within]._label}, which is {len(voxels)} output"
                f" voxels long on {frame.label(axis)}; use a smaller shape, or give that array a"
                " field with a pad",
                "create",
            )


def _selected_axes(name: str, field: Field, frame: Frame) -> set[int]:
    return set(frame.by_axis(field.select, f"select of the field {name!r}"))


def _followed_axes(fields: Mapping[str, Field], frame: Frame) -> dict[str, set[int]]:
    """By the name of a field's array, the axes on which it moves with the origin."""
    followed: dict[str, set[int]] = {}
    for name, each in fields.items():
        axes = set(range(frame.rank)) - _selected_axes(name, each, frame)
        for array in arrays_of(name, each):
            followed.setdefault(array, set()).update(axes)
    return followed


def _check_selections(fields: Mapping[str, Field], frame: Frame, resampled: set[int]) -> None:
    for name, each in fields.items():
        if clash := _selected_axes(name, each, frame) & resampled:
            raise InvalidArgument(
                f"the field {name!r} selects stored indices on {frame.label(min(clash))}, which"
                " spacing, rotate or zoom resamples; give the source an isel(), or use offsets",
                "create",
            )


def _grid_of(
    placed: SourceLines,
    levels: Levels,
    frame: Frame,
    axes: Sequence[int],
    options: GridOptions,
    units: Mapping[int, str | None],
    lacking: list[DamacyError],
) -> SourceGrid:
    source = placed.source
    steps = dict.fromkeys(axes, 1.0)
    for axis, spacing in options.spacing.items():
        size, unit = _voxel_size(placed, frame, axis)
        steps[axis] = spacing * _factor(units[axis], unit, placed, axis) / size
        if not 1 / _MOST_VOXELS < steps[axis] < _MOST_VOXELS:
            raise InvalidArgument(
                f"a spacing of {spacing:g} on {frame.label(axis)} is {steps[axis]:.3g} voxels of"
                f" {_base(placed, axis)._label}; check the spacing, and its units",
                "create",
            )
    finest: dict[str, dict[int, AxisLine]] = {}
    for name in source:
        is_mask = name not in (*frame.members, options.within)
        found = {axis: placed.line(name, axis, is_mask) for axis in axes}
        finest[name] = {axis: line for axis, line in found.items() if line}
    stored, lines = dict(source), dict(finest)
    for name in (name for name in frame.members if name in levels):
        own = frame.axes_of(source[name])
        stored[name], chosen = coarsest_level(
            source[name],
            levels[name],
            {own.index(axis): line for axis, line in finest[name].items()},
            {own.index(axis): steps[axis] for axis in finest[name]},
            lacking,
        )
        lines[name] = {own[i]: line for i, line in chosen.items()}
        frame.treat_like(stored[name], source[name])

    grid = SourceGrid(stored, {}, {k: v for k, v in placed.positions.items() if k[1] not in axes})
    grid.by_coordinates = placed.axes_with_coordinates & set(axes)
    for axis in axes:
        edges = {
            name: on[axis].edges(frame.lengths_of(stored[name])[axis])
            for name, on in lines.items()
            if axis in on
        }
        grid.axes[axis] = AxisLine()
        if axis in options.spacing:
            start = edges[placed.bases[axis][0]][0]
            corner = edges[options.within][0] if options.within in edges else start
            grid.axes[axis] = _through(corner, start, steps[axis])
    for name, on in lines.items():
        _add_stand_in(grid, name, on, frame)
    for axis, line in finest.get(options.mask or "", {}).items():
        grid.mask_positions[options.mask or "", axis] = line.on(grid.axes[axis]).position
    for axis in lines.get(options.within or "", ()):
        first = int(grid.positions[options.within or "", axis].start)
        length = frame.lengths_of(grid.stand_ins[options.within or ""])[axis]
        grid.within[axis] = range(first, first + length)
    grid.sizes = _sizes_in_planes(placed, frame, options.planes, steps)
    return grid


def _through(corner: float, start: float, step: float) -> AxisLine:
    """The grid that has a voxel's edge at `corner`, from its first centre after `start` on."""
    centre = corner + step / 2
    return AxisLine(centre + step * math.ceil((start - centre) / step - _ROUNDING), step)


def _add_stand_in(grid: SourceGrid, name: str, lines: Mapping[int, AxisLine], frame: Frame) -> None:
    """A stand-in has the voxels of the grid whose centres lie in the array."""
    array = grid.stored[name]
    shape, chunks = list(array.shape), list(array.chunks)
    for axis, on_base in lines.items():
        own = frame.axes_of(array).index(axis)
        line = grid.lines[name, axis] = on_base.on(grid.axes[axis]).rounded(shape[own])
        first, stop = (math.ceil(edge - _ROUNDING) for edge in line.edges(shape[own]))
        if name in frame.members and not 0 < stop - first < _MOST_VOXELS:
            raise InvalidArgument(
                f"{array._describe(own)} is {abs(line.step) * shape[own]:.3g} output voxels long;"
                " check the spacing, and its units",
                "create",
            )
        shape[own], chunks[own] = stop - first, max(1, round(chunks[own] * abs(line.step)))
        grid.positions[name, axis] = Position(float(first), is_stated=True)
    grid.stand_ins[name] = array
    if tuple(shape) != array.shape:
        grid.stand_ins[name] = replace(array, shape=tuple(shape), chunks=tuple(chunks), _view=None)
        frame.treat_like(grid.stand_ins[name], array)


def _sizes_in_planes(
    placed: SourceLines, frame: Frame, planes: Sequence[tuple[int, int]], steps: Mapping[int, float]
) -> dict[int, float]:
    """In one unit. Voxels of which the metadata says nothing are cubes."""
    axes = sorted({axis for plane in planes for axis in plane})
    if not any(placed.voxel_size(axis) for axis in axes):
        return dict.fromkeys(axes, 1.0)
    stated = {axis: _voxel_size(placed, frame, axis) for axis in axes}
    common = stated[axes[0]][1]
    return {
        axis: size * steps[axis] * _factor(unit, common, placed, axis)
        for axis, (size, unit) in stated.items()
    }


def _voxel_size(placed: SourceLines, frame: Frame, axis: int) -> tuple[float, str | None]:
    if not (size := placed.voxel_size(axis)):
        raise InvalidArgument(
            f"{_base(placed, axis)._label} does not say how large its voxels are on"
            f" {frame.label(axis)}, which spacing or rotate needs; give it an OME-Zarr scale, or"
            " an evenly spaced coordinate",
            "create",
        )
    return size


def _factor(unit: str | None, to: str | None, placed: SourceLines, axis: int) -> float:
    if all(each and each.startswith("degree") for each in (unit, to)):
        return 1.0
    if (factor := conversion(unit, to)) is None:
        raise InvalidArgument(
            f"spacing or rotate would have to convert {unit!r:.40} to {to!r:.40} for"
            f" {_base(placed, axis)._label}; use axes and sources whose units can be compared",
            "create",
        )
    return factor


def _base(placed: SourceLines, axis: int) -> Array:
    return placed.source[placed.bases[axis][0]]
