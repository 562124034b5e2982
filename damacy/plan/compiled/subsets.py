"""Turns crops of views into crops of the stored arrays, one for each evenly spaced piece."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cfunc, double, inline, pointer, struct
from cython.cimports.damacy.agent.arrays import Ints, Ints2, Ints3, i64, new_ints
from cython.cimports.damacy.plan.subsets import (
    FIRST_RUN,
    STOP_RUN,
    VIEW_AXIS,
    VIEW_LENGTH,
    IndexRun,
)

from damacy.plan.tables import Crops

if not cython.compiled:
    from .views import CropsView

StoredPiece = struct(start=i64, step=i64, voxels=i64)


@cfunc
@inline
def _stored_piece(
    axis: pointer[i64], runs: pointer[IndexRun], index: i64, step: i64, left: i64
) -> StoredPiece:
    """The first piece of `left` voxels that lie `step` apart in a view, from `index` on."""
    low, high = axis[FIRST_RUN], axis[STOP_RUN]
    while high - low > 1:
        middle = (low + high) >> 1
        if runs[middle].position <= index:
            low = middle
        else:
            high = middle
    run = ref(runs[low])
    room: i64 = run.position + run.voxels - 1 - index
    voxels = left if (left - 1) * step <= room else room // step + 1
    start = run.first + (index - run.position) * run.step
    return StoredPiece(start, step * run.step if voxels > 1 else 0, voxels)


def count_stored_crops(table, views: Ints, tables):
    """Gives their number, as a float; and the first crop that leaves its view, or -1.

    `views` has the row of `tables.axes` for each of the crops' arrays.
    """
    crops = CropsView(table)
    axes: Ints3 = tables.axes
    runs: IndexRun[::1] = tables.runs
    total: double = 0
    for crop in range(len(crops.array)):
        count: double = 1
        for i in range(axes.shape[1]):
            axis = ref(axes[views[crops.array[crop]], i, 0])
            own = axis[VIEW_AXIS]
            if own < 0:
                continue
            start = crops.start[crop, own]
            if not 0 <= start <= axis[VIEW_LENGTH] - crops.extent[crop, own]:
                return total, crop
            if axis[STOP_RUN] - axis[FIRST_RUN] == 1:
                continue
            step, taken = crops.step[crop, own], crops.taken[crop, own]
            pieces: i64 = 0
            done: i64 = 0
            while done < taken:
                index = start + done * step
                done += _stored_piece(axis, ref(runs[0]), index, step, taken - done).voxels
                pieces += 1
            count *= pieces
        total += count
    return total, -1


def number_stored_arrays(views: Ints, array_of: Ints, local: Ints):
    """Gives the distinct arrays of these views, and each view's number among them.

    `local` holds -1 for each of all arrays, before and after.
    """
    arrays: Ints = new_ints(len(views))
    numbers: Ints = new_ints(len(views))
    count: i64 = 0
    for row in range(len(views)):
        array = array_of[views[row]]
        if local[array] < 0:
            local[array], arrays[count] = count, array
            count += 1
        numbers[row] = local[array]
    for row in range(count):
        local[arrays[row]] = -1
    return arrays.base[:count], numbers.base


def stored_crops(table, views: Ints, tables, stored_arrays: Ints, count: i64):
    """`stored_arrays` has the new number for each of the crops' arrays."""
    crops = CropsView(table)
    axes: Ints3 = tables.axes
    runs: IndexRun[::1] = tables.runs
    rank: i64 = axes.shape[1]
    array, target, dtype = np.empty((3, count), np.int64)
    start, extent, stride, taken, step = np.empty((5, count, rank), np.int64)
    is_cut: bint = count > len(crops.array)  # else each row keeps its adjustment
    width: i64 = crops.adjustment.shape[1] if is_cut else 0
    adjustment = np.empty((count, width), np.int64) if width else table.adjustment
    result = Crops(array, start, extent, target, stride, dtype, taken, step, adjustment)
    out = CropsView(result)
    adjustments: Ints2 = adjustment
    passed: Ints = new_ints(rank)
    row: i64 = 0
    for crop in range(len(crops.array)):
        view = views[crops.array[crop]]
        more: bint = True
        while more:
            more = False
            at: i64 = crops.target[crop]
            for i in range(rank - 1, -1, -1):
                axis, done = ref(axes[view, i, 0]), passed[i]
                own = axis[VIEW_AXIS]
                piece = StoredPiece(runs[axis[FIRST_RUN]].first, 0, 1)
                apart: i64 = 0
                left: i64 = 1
                if own >= 0:
                    by, left = crops.step[crop, own], crops.taken[crop, own] - done
                    index, apart = crops.start[crop, own] + done * by, crops.stride[crop, own]
                    piece = _stored_piece(axis, ref(runs[0]), index, by, left)
                at += done * apart
                if piece.step < 0:  # arrays are read forwards
                    piece.start += (piece.voxels - 1) * piece.step
                    at += (piece.voxels - 1) * apart
                    piece.step, apart = -piece.step, -apart
                out.start[row, i], out.step[row, i] = piece.start, piece.step
                out.taken[row, i], out.stride[row, i] = piece.voxels, apart
                out.extent[row, i] = (piece.voxels - 1) * piece.step + 1
                if not more:  # step to the next piece, like an odometer
                    more = piece.voxels < left
                    passed[i] = done + piece.voxels if more else 0
            out.array[row], out.dtype[row] = stored_arrays[crops.array[crop]], crops.dtype[crop]
            out.target[row] = at
            for i in range(width):
                adjustments[row, i] = crops.adjustment[crop, i]
            row += 1
    return result
