"""Copies a crop's part of a decoded chunk to its place, scaled and cast.

Rows are often short. So their addresses are listed first, and the choice of a loop is made once for
many of them.
"""

import cython
from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil, pointer, sizeof, void
from cython.cimports.damacy.agent.arrays import (
    bytes_at,
    copy_bytes,
    i64,
    ints_at,
    u8,
    u16,
    u32,
    u64,
)
from cython.cimports.damacy.devices.cpu.vectors import reversed_bytes
from cython.cimports.damacy.plan.tables import Adjust, Axis, Placement, Source, Space
from cython.cimports.libc.string import memcpy

if not cython.compiled:
    from .convert import convert, itemsize_of, scale
    from .decode import Work
    from .rows import Bits, Rows, cast_rows, casts_directly, copy_rows, pack, spread, target_of


_RUN = declare(i64, 1024)  # voxels cast at a time
_RUN_BYTES = declare(i64, 8 * _RUN)
_ROWS = declare(i64, 256)  # listed at a time
_LONG_ROW = declare(i64, 48)  # voxels that are worth a call of their own, to spare two copies
_LINE_BYTES = declare(i64, 64)
_TILE = declare(i64, 32)  # voxels on a side; a tile is a run
_MAX_AXES = declare(i64, 32)
PLACING_WORDS = declare(i64, 3 * _RUN + 2 * _ROWS + 4 * _MAX_AXES)  # of the `spare` of `place`


@cfunc
@nogil
def _block_at(table: pointer[i64], block_bytes: i64, offset: i64) -> tuple[i64, i64]:
    """Where the block of a chunk's byte starts, and what to add to its offsets to find them."""
    block = offset // block_bytes
    start = block * block_bytes
    return start, table[block] - start


@cfunc
@nogil
def _gather_voxels(
    out: pointer[Bits],
    rows: Rows,
    stride: i64,
    source: pointer[Source],
    table: pointer[i64],
    space: i64,
) -> void:
    block_bytes, sources, length = source.block_bytes, rows.sources, rows.length
    start: i64 = -block_bytes
    shift: i64 = 0
    if stride == source.itemsize:
        for row in range(rows.number):
            start, shift = _block_at(table, block_bytes, sources[row])
            memcpy(ref(out[row * length]), bytes_at(space + shift + sources[row]), length * stride)
    elif stride > _LINE_BYTES:  # by columns, since the rows may then lie side by side
        for i in range(length):
            for row in range(rows.number):
                offset = sources[row] + i * stride
                if not start <= offset < start + block_bytes:
                    start, shift = _block_at(table, block_bytes, offset)
                memcpy(ref(out[row * length + i]), bytes_at(space + shift + offset), sizeof(out[0]))
    else:
        for row in range(rows.number):
            for i in range(length):
                offset = sources[row] + i * stride
                if not start <= offset < start + block_bytes:
                    start, shift = _block_at(table, block_bytes, offset)
                memcpy(ref(out[row * length + i]), bytes_at(space + shift + offset), sizeof(out[0]))
    if source.big_endian:
        for i in range(rows.number * length):
            out[i] = reversed_bytes(out[i]) >> 64 - 8 * sizeof(out[i])


@cfunc
@nogil
def _gather(
    out: i64, rows: Rows, stride: i64, source: pointer[Source], table: pointer[i64], space: i64
) -> void:
    """Voxels that lie apart or in the other byte order, made contiguous and native.

    The rows' sources are offsets in the chunk.
    """
    if source.itemsize == 1:
        _gather_voxels(cast(pointer[u8], out), rows, stride, source, table, space)
    elif source.itemsize == 2:
        _gather_voxels(cast(pointer[u16], out), rows, stride, source, table, space)
    elif source.itemsize == 4:
        _gather_voxels(cast(pointer[u32], out), rows, stride, source, table, space)
    else:
        _gather_voxels(cast(pointer[u64], out), rows, stride, source, table, space)


@cfunc
@nogil
def _adjust(
    out: i64,
    part: pointer[Placement],
    axes: pointer[Axis],
    voxels: i64,
    dtype: i64,
    count: i64,
    spare: i64,
) -> void:
    if part.adjust == Adjust.CAST:
        convert(out, part.dtype, voxels, dtype, count, spare)
    else:
        scale(out, part, axes, voxels, dtype, count, spare)


@cfunc
@nogil
def _repeat_constant(
    out: i64,
    count: i64,
    part: pointer[Placement],
    axes: pointer[Axis],
    source: pointer[Source],
    spare: i64,
) -> void:
    """Padding, or the fill value of an absent chunk."""
    if part.adjust == Adjust.CONSTANT:
        ints_at(out)[0] = part.substitute
    else:
        ints_at(spare + 8)[0] = source.fill
        _adjust(out, part, axes, spare + 8, source.dtype, 1, spare)
    done = itemsize_of(part.dtype)
    nbytes = count * done
    while done < nbytes:
        copy_bytes(out + done, out, min(done, nbytes - done))
        done *= 2


@cfunc
@nogil
def _walk_in_tiles(walk: pointer[Axis], n_axes: i64) -> bint:
    """If a row runs across the chunk's order, make the axis that runs along it the second."""
    nearest: i64 = 0
    for i in range(1, n_axes):
        if 0 < walk[i].source_stride < walk[nearest].source_stride:
            nearest = i
    if not nearest or walk[0].source_stride <= _LINE_BYTES:
        return False
    second = walk[1]
    walk[1] = walk[nearest]
    walk[nearest] = second
    return True


@cfunc
@nogil
def place(
    work: pointer[Work],
    source: pointer[Source],
    part: pointer[Placement],
    space: i64,
    slot: i64,
    spare: i64,
    share: i64,
    shares: i64,
) -> void:
    """Copy one of `shares` parts, which are cut along the outermost axis."""
    packed, converted, listed = spare + _RUN_BYTES, spare + 2 * _RUN_BYTES, spare + 3 * _RUN_BYTES
    sources, targets = ints_at(listed), ints_at(listed + 8 * _ROWS)
    index = ints_at(listed + 16 * _ROWS)  # on each axis
    axes, n_axes = work.axes, part.n_axes - part.n_more_missing
    table = work.blocks + source.block_base
    block_bytes, size, out_size = source.block_bytes, source.itemsize, itemsize_of(part.dtype)
    walk = cast(pointer[Axis], index + _MAX_AXES)
    memcpy(walk, axes + part.first_axis, n_axes * sizeof(Axis))
    outer = ref(walk[n_axes - 1])
    low, high = outer.extent * share // shares, outer.extent * (share + 1) // shares
    if low == high:
        return
    n_voxels = part.size // outer.extent * (high - low)
    outer.extent = high - low
    first_source = part.source + low * outer.source_stride
    first_target = (0 if part.absolute else slot) + part.target + low * outer.target_stride
    row = walk[0]
    is_tiled = _walk_in_tiles(walk, n_axes)

    constant: bint = source.space == Space.FILL or part.adjust == Adjust.CONSTANT
    readable: bint = (row.source_stride == size or row.extent == 1) and source.big_endian == 0
    readable = readable and not constant
    direct: bint = readable and row.target_stride == out_size and part.adjust == Adjust.CAST
    direct = direct and casts_directly(source.dtype, part.dtype)
    longest: i64 = row.extent if direct else min(row.extent, _TILE if is_tiled else _RUN)
    if constant:
        _repeat_constant(converted, longest, part, axes, source, spare)

    start: i64 = -block_bytes
    shift: i64 = 0
    for run in range((row.extent + longest - 1) // longest):
        done = run * longest
        length = min(longest, row.extent - done)
        by_row: bint = readable and row.target_stride == out_size and length >= _LONG_ROW
        most: i64 = _ROWS if direct or constant or by_row else min(_ROWS, _RUN // length)
        offset: i64 = first_source + done * row.source_stride
        target: i64 = first_target + done * row.target_stride
        for i in range(n_axes):
            index[i] = 0
        left = n_voxels // row.extent
        while left:
            rows = Rows(sources, targets, min(left, most), length)
            left -= rows.number
            for n in range(rows.number):
                if readable and not start <= offset < start + block_bytes:
                    start, shift = _block_at(table, block_bytes, offset)
                sources[n], targets[n] = offset + (space + shift if readable else 0), target
                for i in range(1, n_axes):  # step to the next row, like an odometer
                    axis = ref(walk[i])
                    offset, target = offset + axis.source_stride, target + axis.target_stride
                    index[i] += 1
                    if index[i] < axis.extent:
                        break
                    index[i] = 0
                    offset -= axis.extent * axis.source_stride
                    target -= axis.extent * axis.target_stride

            if direct and source.dtype == part.dtype:
                copy_rows(rows, size)
            elif direct:
                cast_rows(rows, source.dtype)
            elif constant:
                spread(rows, row.target_stride, converted, 0, out_size)
            elif by_row:
                for n in range(rows.number):
                    voxels = sources[n]
                    if voxels % size:
                        copy_bytes(packed, voxels, length * size)
                        voxels = packed
                    out = target_of(rows, n, length * out_size)
                    _adjust(out, part, axes, voxels, source.dtype, length, spare)
            else:
                if readable:
                    pack(packed, rows, size)
                else:
                    _gather(packed, rows, row.source_stride, source, table, space)
                _adjust(converted, part, axes, packed, source.dtype, rows.number * length, spare)
                spread(rows, row.target_stride, converted, length * out_size, out_size)
