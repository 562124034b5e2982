"""Finds the axes that are resampled, and refuses fields that one transform cannot serve."""

from __future__ import annotations

from damacy.errors import InvalidArgument
from damacy.hierarchy.array import Array, is_packed, packing_of
from damacy.training.fields.field import statistic_tables
from damacy.training.fields.layout import BatchLayout
from damacy.training.fields.selection import Picker, Use
from damacy.training.fields.world.warps import Warps
from damacy.training.resampling.parts import PART_AXES

_MARKERS = {"_FillValue", "missing_value"}


def resampled_axes(layout: BatchLayout, warps: Warps) -> list[int]:
    """Empty if each field is a whole-voxel shift of its arrays."""
    frame, axes = layout.frame, set(warps.axes)
    for grid in layout.grids:
        lines = grid.lines.items()
        axes |= {a for (n, a), line in lines if n in frame.members and not line.is_whole_shift}
    if not axes:
        return []
    axes |= set(layout.moves.turn)
    if len(axes) > PART_AXES:
        raise InvalidArgument(
            f"samples would be resampled on {', '.join(map(frame.label, sorted(axes)))}, and the"
            f" limit is {PART_AXES} axes; leave one out of spacing, rotate, zoom or turn",
            "create",
        )
    for source in {layout.kind_of(n): n for n in range(len(layout.grids))}.values():
        for use in layout.kind_of(source).uses:
            _check_use(layout, source, use, axes, warps)
    return sorted(axes)


def window_indices(layout: BatchLayout, source: int, use: Use, axis: int) -> list[int]:
    """Those that a field takes on an axis that it follows."""
    position = layout.positions[source].get((use.name, axis))
    return [index + int(position.start if position else 0) for index in use.picks[axis].indices]


def check_markers_are_decoded(picker: Picker, array: Array) -> None:
    """For a linear field: a stored value that stands for a missing one would be mixed in unseen."""
    # In Zarr 2, xarray keeps _FillValue as the array's fill value. In an image that is background.
    is_xarrays = "_ARRAY_DIMENSIONS" in array.attrs and not array.placement
    is_marked = is_packed(array) or is_xarrays or array.attrs.keys() & _MARKERS
    if picker.field.decode_cf is None and is_marked and (markers := packing_of(array).missing):
        raise picker.refusal(
            f"is interpolated, and {array.uri} has {markers[0]:g} for a missing value; pass"
            ' decode_cf=True to keep that out of its neighbours, or interpolate="nearest"'
        )


def _check_use(layout: BatchLayout, source: int, use: Use, axes: set[int], warps: Warps) -> None:
    label, refusal, turn = layout.frame.label, use.picker.refusal, layout.moves.turn
    if clash := axes & {*use.picker.select, use.channel_axis}:
        raise refusal(
            f"has channels or a select on {label(min(clash))}, which is resampled; leave that axis"
            " out of spacing, rotate and zoom, or give the source an isel()"
        )
    field, frame = use.picker.field, layout.frame
    stack = None if field.channel_axis is None else frame.axis(field.channel_axis, "channel_axis")
    if stack in axes and any(table.shape[1] > 1 for table in statistic_tables(field).values()):
        raise refusal(
            f"has a mean, std or clip for each place on {label(stack)}, which is resampled; give"
            " one value for all, or leave that axis out of spacing, rotate and zoom"
        )
    for a, b in [*warps.planes, *([turn] if turn else [])]:
        if use.follows(a) != use.follows(b):
            raise refusal(
                f"has only one of {label(a)} and {label(b)}, so it cannot be rotated in their"
                " plane; give it a Loader of its own"
            )
    taken = {a: window_indices(layout, source, use, a) for a in axes if use.follows(a)}
    for axis in taken.keys() & {*layout.moves.flip, *turn}:
        last = 2 * layout.transforms.centres[source, axis]
        is_centred = taken[axis] == [last - index for index in reversed(taken[axis])]
        if not is_centred or (axis in turn and taken[turn[0]] != taken[turn[1]]):
            raise refusal(
                f"is not centred on the window on {label(axis)}, so it cannot be flipped or turned"
                " with the other fields while it is resampled; centre its offsets"
            )
