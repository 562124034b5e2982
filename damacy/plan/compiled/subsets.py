"""Turns crops of views into crops of the stored arrays, one for each evenly spaced piece."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cfunc, double, pointer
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


@cfunc
def _stored_piece(
    crops: CropsView, crop: i64, axis: pointer[i64], runs: pointer[IndexRun], done: i64
) -> tuple[i64, i64, i64, i64]:
    """The piece after `done` voxels of an axis: its start, step and voxels, and the voxels left."""
    own, low, high = axis[VIEW_AXIS], axis[FIRST_RUN], axis[STOP_RUN]
    if own < 0:
        return runs[low].first, 0, 1, 0
    step, left = crops.step[crop, own], crops.taken[crop, own] - done
    index = crops.start[crop, own] + done * step
    while high - low > 1:
        middle = (low + high) // 2
        if runs[middle].position <= index:
            low = middle
        else:
            high = middle
    run = ref(runs[low])
    voxels = min(left, (run.position + run.voxels - 1 - index) // step + 1) if step else left
    start = run.first + (index - run.position) * run.step
    return start, step * run.step if voxels > 1 else 0, voxels, left - voxels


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
            if not 0 <= crops.start[crop, own] <= axis[VIEW_LENGTH] - crops.extent[crop, own]:
                return total, crop
            pieces: i64 = 0
            done: i64 = 0
            while done < crops.taken[crop, own]:
                done += _stored_piece(crops, crop, axis, ref(runs[0]), done)[2]
                pieces += 1
            count *= pieces
        total += count
    return total, -1


def stored_crops(table, views: Ints, tables, stored_arrays: Ints, count: i64):
    """`stored_arrays` has the new number for each of the crops' arrays."""
    crops = CropsView(table)
    axes: Ints3 = tables.axes
    runs: IndexRun[::1] = tables.runs
    rank: i64 = axes.shape[1]
    array, target, dtype = np.empty((3, count), np.int64)
    start, extent, stride, taken, step = np.empty((5, count, rank), np.int64)
    width: i64 = crops.adjustment.shape[1]
    adjustment: Ints2 = np.empty((count if width else 0, width), np.int64)
    result = Crops(array, start, extent, target, stride, dtype, taken, step, adjustment.base)
    out = CropsView(result)
    passed: Ints = new_ints(rank)
    first: i64
    by: i64
    voxels: i64
    left: i64
    row: i64 = 0
    for crop in range(len(crops.array)):
        more: bint = True
        while more:
            more = False
            out.array[row], out.dtype[row] = stored_arrays[crops.array[crop]], crops.dtype[crop]
            out.target[row] = crops.target[crop]
            for i in range(rank - 1, -1, -1):
                axis, done = ref(axes[views[crops.array[crop]], i, 0]), passed[i]
                first, by, voxels, left = _stored_piece(crops, crop, axis, ref(runs[0]), done)
                apart: i64 = crops.stride[crop, axis[VIEW_AXIS]] if axis[VIEW_AXIS] >= 0 else 0
                out.target[row] += done * apart
                if by < 0:  # arrays are read forwards
                    first += (voxels - 1) * by
                    out.target[row] += (voxels - 1) * apart
                    by, apart = -by, -apart
                out.start[row, i], out.extent[row, i] = first, (voxels - 1) * by + 1
                out.taken[row, i], out.step[row, i], out.stride[row, i] = voxels, by, apart
                if not more:  # step to the next piece, like an odometer
                    more = left > 0
                    passed[i] = done + voxels if more else 0
            for i in range(width):
                adjustment[row, i] = crops.adjustment[crop, i]
            row += 1
    return result
