"""Cuts the boxes of resampled fields into parts of three axes, which is what a device resamples.

The three are the box's resampled axes, and as many of its others as there is room for.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from damacy.dtype import FLOATS, ITEMSIZES, NUMPY_DTYPES, Dtype
from damacy.plan.tables import Adjust
from damacy.training.fields.expand import BOX, SIDE, Pad
from damacy.training.fields.layout import BatchLayout
from damacy.training.fields.world.lines import AxisLine
from damacy.training.fields.world.warps import Warps

PART_AXES = 3
BOX_ALIGNMENT = 64
UNCUT = 1 << 60  # longer than any axis

_MIXABLE = Dtype.U8, Dtype.I8, Dtype.U16, Dtype.I16  # linear boxes may hold these as stored
_MAX_VOXELS = 2**31 - 1  # of a box: the kernel counts them in 32 bits


class PartAxis(NamedTuple):
    """Output voxel j has the index `first + step * j` in the window."""

    side: int  # which of the box's; one past the last if the part has fewer axes
    axis: int = 0  # of the frame
    is_resampled: bool = False  # else the box has the output's voxels, in their order
    voxels: int = 1
    first: int = 0
    step: int = 1
    offset: float = 0.0  # grid index g is `offset + scale * g` in the array
    scale: float = 1.0
    length: int = UNCUT  # of the array
    is_padded: bool = True
    cell: int = UNCUT  # chunks start where `index + phase` is a multiple of this
    phase: int = 0


class Part(NamedTuple):
    """In a table of parts, each of these is an array with a row for each."""

    box: Any  # of BOX, as it is assembled in the scratch
    sides: Any  # the columns of SIDE, with a spare row
    missing: Any
    axes: Any  # the columns of PartAxis, with a row for each of the three
    dtype: Any  # of the output
    is_linear: Any
    substitute: Any
    most_bytes: Any  # of its box


def parts_of(
    layout: BatchLayout, source: int, resampled: Sequence[int], warps: Warps
) -> Iterator[Part]:
    tables, rank = layout.tables, layout.frame.rank
    for number in range(*tables.box_range[source]):
        box = tables.boxes[number : number + 1].copy()
        sides = np.concatenate([tables.sides[number * rank :][:rank], np.zeros(1, SIDE)])
        name, output = layout.frame.members[box["member"][0]], layout.outputs[box["field"][0]]
        picker = layout.pickers[output.name]
        default = "linear" if output.dtype in FLOATS else "nearest"
        moved = [i for i in range(rank) if sides[i]["follows"] and sides[i]["axis"] in resampled]
        is_between = any(_falls_between(layout, source, name, sides[i], warps) for i in moved)
        is_linear = is_between and (picker.field.interpolate or default) == "linear"
        if is_linear and output.dtype in (Dtype.I64, Dtype.U64, Dtype.BOOL):
            raise picker.refusal(
                f"is {NUMPY_DTYPES[output.dtype].name}, which cannot be interpolated; give it a"
                ' float dtype, or interpolate="nearest"'
            )
        substitute = int(box["substitute"][0])
        if is_linear:
            if box["adjust"][0] == Adjust.CAST and output.dtype in FLOATS:
                substitute = _bits(math.nan, output.dtype)
            _hold_for_mixing(box, Dtype.coerce(layout.grids[source].stored[name].dtype))

        others = [i for i in reversed(range(rank)) if i not in moved and sides[i]["voxels"] > 1]
        room = PART_AXES - len(moved)
        axes = [PartAxis(rank)] * (room - len(others)) + [
            _resampled_axis(layout, source, name, i, sides[i], warps)
            if i in moved
            else PartAxis(i, voxels=int(sides[i]["voxels"]))
            for i in sorted(moved + others[:room])
        ]
        sizes = _largest_box(layout, source, axes, warps)
        if math.prod(sizes) > _MAX_VOXELS:
            raise picker.refusal(
                f"is resampled from boxes of up to {tuple(sizes)} voxels, and the limit is 2**31;"
                " use a smaller shape, a larger least zoom, a finer spacing, or a pyramid"
            )
        nbytes = math.prod(sizes) * ITEMSIZES[Dtype(box["dtype"][0])] + BOX_ALIGNMENT
        for cut in _cut_along(sides, others[room:]):
            columns = cut.view(np.int64).reshape(rank + 1, -1)
            rest = output.dtype, is_linear, substitute, nbytes
            yield Part(box[0], columns, tables.missing[number], np.array(axes, float), *rest)


def table_of(parts: Sequence[Part]) -> Part:
    boxes, *columns = zip(*parts, strict=True)
    return Part(np.array(list(boxes), BOX), *map(np.array, columns))


def _falls_between(layout: BatchLayout, source: int, name: str, side: Any, warps: Warps) -> bool:
    """Whether the output's voxels may lie between those of the array."""
    axis = int(side["axis"])
    offset, step = layout.grids[source].lines.get((name, axis), AxisLine())
    return axis in warps.axes or not AxisLine(offset, abs(step)).is_whole_shift


def _resampled_axis(
    layout: BatchLayout, source: int, name: str, number: int, side: Any, warps: Warps
) -> PartAxis:
    grid, axis = layout.grids[source], int(side["axis"])
    array, line = grid.stored[name], grid.lines.get((name, axis))
    own = layout.frame.axes_of(array).index(axis)
    start = int(grid.positions[name, axis].start) if line else 0
    side["length"] = array.shape[own]
    found = PartAxis(
        *(number, axis, True, int(side["voxels"]), int(side["first"]) + start, int(side["step"])),
        *AxisLine().on(line or AxisLine()),
        length=array.shape[own],
        is_padded=side["pad"] != Pad.NONE,
    )
    if any(axis in plane for plane in warps.planes):
        cell, phase = array._subset.axes[own].cells()
        return found._replace(cell=cell, phase=phase)
    return found


def _largest_box(
    layout: BatchLayout, source: int, axes: Sequence[PartAxis], warps: Warps
) -> list[int]:
    half, turn = np.zeros(layout.frame.rank), list(layout.moves.turn)
    for each in axes:
        if each.is_resampled:
            half[each.axis] = abs(each.step) * (each.voxels - 1) / 2
    half[turn] = half[turn].max(initial=0)
    reach = warps.farthest(half, layout.transforms.sizes[source])
    return [
        min(
            int(2 * reach[each.axis] * abs(each.scale)) + 3,
            UNCUT if each.is_padded else each.length,
        )
        if each.is_resampled
        else each.voxels
        for each in axes
    ]


def _cut_along(sides: Any, numbers: Sequence[int]) -> Iterator[Any]:
    """Give copies that are one voxel long on these sides."""
    for places in itertools.product(*(range(sides[i]["voxels"]) for i in numbers)):
        cut = sides.copy()
        for i, place in zip(numbers, places, strict=True):
            cut[i]["first"] += place * cut[i]["step"]
            cut[i]["position"] += place
            cut[i]["voxels"] = 1
        yield cut


def _hold_for_mixing(box: Any, stored: Dtype) -> None:
    """Give the box the smallest type that holds its values.

    Missing ones are NaN in it, and a pad of NaN differs from them by its sign.
    """
    output = Dtype(box["dtype"][0])
    constant = float(box["constant"].view(NUMPY_DTYPES[output])[0])
    dtype = Dtype.F64 if output in (Dtype.F64, Dtype.I32, Dtype.U32) else Dtype.F32
    if box["adjust"][0] == Adjust.CAST and stored in _MIXABLE and constant.is_integer():
        limits = np.iinfo(NUMPY_DTYPES[stored])
        dtype = stored if limits.min <= constant <= limits.max else dtype
    box["dtype"] = dtype
    box["constant"] = _bits(-math.nan if math.isnan(constant) else constant, dtype)
    box["substitute"] = _bits(math.nan, dtype) if dtype in FLOATS else 0


def _bits(value: float, dtype: Dtype) -> int:
    voxel = np.array(value).astype(NUMPY_DTYPES[dtype])
    return int.from_bytes(voxel.tobytes().ljust(8, b"\0"), "little", signed=True)
