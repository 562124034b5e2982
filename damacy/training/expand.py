"""Makes a batch's crops out of its samples' boxes, with padding, flips and turns resolved.

A box is a regular grid of one array's voxels, relative to a sample's origin. Where it passes the
array's edge it is cut into pieces, each of which is a crop within the array.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types

from damacy.agent.compiled import Ints, Ints2, compiled, inlined, rows_of
from damacy.plan.tables import Adjust, Crops


class Pad(IntEnum):
    NONE = 0
    CONSTANT = 1
    EDGE = 2
    REFLECT = 3
    WRAP = 4


BOX = np.dtype(
    [
        ("member", np.int64),  # which of the source's arrays
        ("field", np.int64),
        ("target", np.int64),  # within one sample of the field, before the axes' positions
        ("dtype", np.int64),
        ("adjust", np.int64),
        ("column", np.int64),  # of `mean` and `std`
        ("column_side", np.int64),  # this side's index in the array adds to `column`; or -1
        ("scale", np.float64),
        ("offset", np.float64),
        ("substitute", np.int64),  # bits of an output voxel
        ("constant", np.int64),
    ]
)
# A box has one of these for each axis of the frame, in the order of its array's axes.
_SIDE_FIELDS = (
    "axis",  # of the frame
    "follows",  # whether `first` counts from the origin
    "first",
    "step",
    "voxels",
    "length",  # of the array
    "pad",
    "position",  # of the first voxel in the output
    "extent",  # of the output
    "stride",
    "turned_stride",  # with the two axes of a quarter turn exchanged
)
SIDE = np.dtype([(name, np.int64) for name in _SIDE_FIELDS])

Boxes = Annotated[Any, rows_of(BOX)]
Sides = Annotated[Any, rows_of(SIDE)]
Side = Annotated[Any, SIDE]
Floats2 = Annotated[Any, types.float64[:, ::1]]


class Tables(NamedTuple):
    boxes: Boxes
    sides: Sides
    missing: Floats2  # the missing values of each box, filled up with NaN; one column or more
    box_range: Ints2  # of each source
    array_of: Ints2  # by source and member, as a number among all arrays
    mean: Floats2  # by source and column
    std: Floats2
    field_start: Ints  # in the batch
    sample_bytes: Ints  # of each field


@inlined
def _piece(side: Side, index: int, left: int) -> tuple[int, int, int, bool]:
    """The piece from `index` on: its start in the array, step, voxels, and if it is constant."""
    step, length = side.step, side.length
    if side.pad == Pad.NONE or step == 0:  # the planner refuses a crop outside its array
        return index, step, left, False
    if side.pad == Pad.WRAP:
        index %= length
    elif side.pad == Pad.REFLECT and length == 1:
        return 0, 0, left, False
    elif side.pad == Pad.REFLECT:
        index %= 2 * length - 2
        if index >= length:
            index, step = 2 * length - 2 - index, -step
    elif index < 0:
        voxels = (step - 1 - index) // step if step > 0 else left
        return 0, 0, min(voxels, left), side.pad == Pad.CONSTANT
    elif index >= length:
        voxels = (index - length - step) // -step if step < 0 else left
        return length - 1, 0, min(voxels, left), side.pad == Pad.CONSTANT
    voxels = (length - 1 - index) // step if step > 0 else index // -step
    return index, step, min(voxels + 1, left), False


@inlined
def _bits(value: float) -> Any:
    return np.float64(value).view(np.int64)


@compiled
def expand(
    tables: Tables,
    source: Ints,
    origin: Ints2,
    mirrored: Ints,
    exchanged: Ints,
    crops: Crops,
    local: Ints,
    arrays: Ints,
) -> tuple[int, int]:
    """Fill `crops`, and `arrays` with those that they refer to. Returns the number of each.

    `mirrored` has a bit for each axis. `local` holds -1 for each of all arrays, before and after.
    If the crops do not fit, their number is one more than there is room for.
    """
    rank, room = origin.shape[1], len(crops.array)
    passed = np.zeros(rank, np.int64)
    row = n_arrays = 0
    for sample in range(len(source)):
        which = source[sample]
        for number in range(tables.box_range[which, 0], tables.box_range[which, 1]):
            box = tables.boxes[number]
            array = tables.array_of[which, box.member]
            if local[array] < 0:
                local[array], arrays[n_arrays] = n_arrays, array
                n_arrays += 1
            base = tables.field_start[box.field] + sample * tables.sample_bytes[box.field]
            more = True
            while more and row < room:
                target, constant, more = base + box.target, False, False
                column = box.column
                for i in range(rank - 1, -1, -1):
                    side, done = tables.sides[number * rank + i], passed[i]
                    index = side.first + done * side.step + side.follows * origin[sample, side.axis]
                    start, step, voxels, outside = _piece(side, index, side.voxels - done)
                    constant = constant or outside
                    if i == box.column_side:  # a listed sample may lie outside the array
                        column += min(max(start, 0), side.length - 1)
                    stride = side.turned_stride if exchanged[sample] else side.stride
                    if mirrored[sample] >> side.axis & 1:
                        target, stride = target + (side.extent - 1) * stride, -stride
                    target += (side.position + done) * stride
                    if step < 0:  # arrays are read forwards
                        start, target = start + (voxels - 1) * step, target + (voxels - 1) * stride
                        step, stride = -step, -stride
                    crops.start[row, i], crops.stride[row, i] = start, stride
                    crops.taken[row, i], crops.step[row, i] = voxels, step if voxels > 1 else 0
                    if not more:  # step to the next piece, like an odometer
                        more = done + voxels < side.voxels
                        passed[i] = done + voxels if more else 0
                for i in range(rank):
                    if constant:  # it hangs on one voxel at the edge, whose chunk is mostly needed
                        crops.step[row, i] = 0
                    crops.extent[row, i] = (crops.taken[row, i] - 1) * crops.step[row, i] + 1
                crops.array[row], crops.dtype[row] = local[array], box.dtype
                crops.target[row] = target
                mean, std = tables.mean[which, column], tables.std[which, column]
                adjustment = crops.adjustment
                adjustment[row, 0] = Adjust.CONSTANT.value if constant else box.adjust
                adjustment[row, 1] = _bits(box.scale / std)
                adjustment[row, 2] = _bits((box.offset - mean) / std)
                adjustment[row, 3] = _bits(tables.missing[number, 0])
                adjustment[row, 4] = box.constant if constant else box.substitute
                for i in range(1, tables.missing.shape[1]):
                    adjustment[row, 4 + i] = _bits(tables.missing[number, i])
                row += 1
            if more:
                row = room + 1
    for i in range(n_arrays):
        local[arrays[i]] = -1
    return row, n_arrays
