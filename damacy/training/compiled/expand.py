"""Makes a batch's crops out of its samples' boxes, with padding, flips and turns resolved."""

from cython import address as ref
from cython import bint, cfunc, double, nogil, pointer
from cython.cimports.damacy.agent.arrays import Ints, Ints2, bits_of_double, i64, new_ints
from cython.cimports.damacy.plan.tables import MORE_MISSING, Adjust
from cython.cimports.damacy.training.fields.expand import Box, Pad, Side


@cfunc
@nogil
def _piece(side: pointer[Side], index: i64, left: i64) -> tuple[i64, i64, i64, bint]:
    """The piece from `index` on: its start in the array, step, voxels, and if it is constant."""
    step, length = side.step, side.length
    voxels: i64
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


def expand(
    tables,
    source: Ints,
    origin: Ints2,
    mirrored: Ints,
    exchanged: Ints,
    crops,
    local: Ints,
    arrays: Ints,
):
    """Fill `crops`, and `arrays` with those that they refer to. Returns the number of each.

    `mirrored` has a bit for each axis. `local` holds -1 for each of all arrays, before and after.
    If the crops do not fit, their number is one more than there is room for.
    """
    boxes: Box[::1] = tables.boxes
    sides: Side[::1] = tables.sides
    missing: double[:, ::1] = tables.missing
    box_range: Ints2 = tables.box_range
    array_of: Ints2 = tables.array_of
    field_start: Ints = tables.field_start
    sample_bytes: Ints = tables.sample_bytes
    means: double[:, ::1] = tables.mean
    stds: double[:, ::1] = tables.std
    lows: double[:, ::1] = tables.low
    highs: double[:, ::1] = tables.high
    out_array: Ints = crops.array
    out_start: Ints2 = crops.start
    out_extent: Ints2 = crops.extent
    out_target: Ints = crops.target
    out_stride: Ints2 = crops.stride
    out_dtype: Ints = crops.dtype
    out_taken: Ints2 = crops.taken
    out_step: Ints2 = crops.step
    out_adjustment: Ints2 = crops.adjustment
    rank: i64 = origin.shape[1]
    room: i64 = len(out_array)
    passed: Ints = new_ints(rank)
    start: i64
    step: i64
    voxels: i64
    outside: bint
    row: i64 = 0
    n_arrays: i64 = 0
    with nogil:
        for sample in range(len(source)):
            which = source[sample]
            for number in range(box_range[which, 0], box_range[which, 1]):
                box = ref(boxes[number])
                array = array_of[which, box.member]
                if local[array] < 0:
                    local[array], arrays[n_arrays] = n_arrays, array
                    n_arrays += 1
                base = field_start[box.field] + sample * sample_bytes[box.field]
                more: bint = True
                while more and row < room:
                    target: i64 = base + box.target
                    constant: bint = False
                    more = False
                    column: i64 = box.column
                    for i in range(rank - 1, -1, -1):
                        side, done = ref(sides[number * rank + i]), passed[i]
                        index: i64 = side.first + done * side.step
                        index += side.follows * origin[sample, side.axis]
                        start, step, voxels, outside = _piece(side, index, side.voxels - done)
                        constant = constant or outside
                        if i == box.column_side:  # a listed sample may lie outside the array
                            column += min(max(start, 0), side.length - 1)
                        stride: i64 = side.turned_stride if exchanged[sample] else side.stride
                        if mirrored[sample] >> side.axis & 1:
                            target, stride = target + (side.extent - 1) * stride, -stride
                        target += (side.position + done) * stride
                        if step < 0:  # arrays are read forwards
                            start += (voxels - 1) * step
                            target += (voxels - 1) * stride
                            step, stride = -step, -stride
                        out_start[row, i], out_stride[row, i] = start, stride
                        out_taken[row, i], out_step[row, i] = voxels, step if voxels > 1 else 0
                        if not more:  # step to the next piece, like an odometer
                            more = done + voxels < side.voxels
                            passed[i] = done + voxels if more else 0
                    for i in range(rank):
                        # A constant hangs on one voxel at the edge, whose chunk is mostly needed.
                        if constant:
                            out_step[row, i] = 0
                        out_extent[row, i] = (out_taken[row, i] - 1) * out_step[row, i] + 1
                    out_array[row], out_dtype[row] = local[array], box.dtype
                    out_target[row] = target
                    mean, std = means[which, column], stds[which, column]
                    adjustment = ref(out_adjustment[row, 0])
                    adjustment[0] = Adjust.CONSTANT if constant else box.adjust
                    adjustment[1] = bits_of_double(box.scale / std)
                    adjustment[2] = bits_of_double((box.offset - mean) / std)
                    adjustment[3] = bits_of_double(missing[number, 0])
                    adjustment[4] = box.constant if constant else box.substitute
                    adjustment[5] = bits_of_double((lows[which, column] - mean) / std)
                    adjustment[6] = bits_of_double((highs[which, column] - mean) / std)
                    for i in range(1, missing.shape[1]):
                        adjustment[MORE_MISSING - 1 + i] = bits_of_double(missing[number, i])
                    row += 1
                if more:
                    row = room + 1
        for i in range(n_arrays):
            local[arrays[i]] = -1
    return row, n_arrays
