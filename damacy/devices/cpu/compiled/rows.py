"""Loops over listed rows of voxels, which may lie at any alignment."""

from cython import address as ref
from cython import (
    bint,
    cast,
    cfunc,
    declare,
    fused_type,
    inline,
    nogil,
    pointer,
    sizeof,
    struct,
    void,
)
from cython.cimports.damacy.agent.arrays import (
    bytes_at,
    copy_bytes,
    i64,
    prefetch_to_write,
    u8,
    u16,
    u32,
    u64,
)
from cython.cimports.damacy.devices.cpu.vectors import LANES, cast_lanes, cast_one
from cython.cimports.damacy.dtype import Dtype
from cython.cimports.libc.string import memcpy

_ROWS_AHEAD = declare(i64, 8)
_LINE = declare(i64, 64)
_SHORT_ROW_BYTES = declare(i64, 1024)  # the processor sees a longer one coming by itself


# `sources` and `targets` have the address of each row. `length` counts voxels.
Rows = struct(sources=pointer[i64], targets=pointer[i64], number=i64, length=i64)
Bits = fused_type(u8, u16, u32, u64)


@cfunc
@inline
@nogil
def target_of(rows: Rows, row: i64, nbytes: i64) -> i64:
    """Also asks for a later row's memory: a batch is far larger than the caches."""
    if row + _ROWS_AHEAD < rows.number and nbytes <= _SHORT_ROW_BYTES:
        later = rows.targets[row + _ROWS_AHEAD]
        line = later & -_LINE
        while line < later + nbytes:
            prefetch_to_write(line)
            line += _LINE
    return rows.targets[row]


@cfunc
@inline
@nogil
def _cast_rows(rows: Rows, size: i64, is_signed: bint) -> void:
    i: i64
    last = rows.length - LANES
    for row in range(rows.number):
        source = rows.sources[row]
        target = target_of(rows, row, 4 * rows.length)
        if last < 0:
            for i in range(rows.length):
                cast_one(target + 4 * i, source + size * i, size, is_signed)
            continue
        i = 0
        while i < last:
            cast_lanes(target + 4 * i, source + size * i, size, is_signed)
            i += LANES
        cast_lanes(
            target + 4 * last, source + size * last, size, is_signed
        )  # may overlap the one before


@cfunc
@nogil
def casts_directly(dtype: i64, output: i64) -> bint:
    """Whether `copy_rows` or `cast_rows` does it."""
    if output == dtype:
        return dtype != Dtype.BOOL
    return output == Dtype.F32 and dtype in (Dtype.U16, Dtype.I16, Dtype.U8)


@cfunc
@nogil
def cast_rows(rows: Rows, dtype: i64) -> void:
    """To float32."""
    if dtype == Dtype.U16:
        _cast_rows(rows, 2, False)
    elif dtype == Dtype.I16:
        _cast_rows(rows, 2, True)
    else:
        _cast_rows(rows, 1, False)


@cfunc
@nogil
def copy_rows(rows: Rows, size: i64) -> void:
    nbytes = rows.length * size
    for row in range(rows.number):
        copy_bytes(target_of(rows, row, nbytes), rows.sources[row], nbytes)


@cfunc
@nogil
def pack(out: i64, rows: Rows, size: i64) -> void:
    """Put the rows side by side."""
    nbytes = rows.length * size
    for row in range(rows.number):
        copy_bytes(out + row * nbytes, rows.sources[row], nbytes)


@cfunc
@nogil
def _spread_apart(rows: Rows, stride: i64, voxels: pointer[Bits], pitch: i64) -> void:
    for row in range(rows.number):
        target = rows.targets[row]
        for i in range(rows.length):
            memcpy(bytes_at(target + i * stride), ref(voxels[i]), sizeof(voxels[i]))
        voxels += pitch // cast(i64, sizeof(voxels[0]))


@cfunc
@nogil
def spread(rows: Rows, stride: i64, voxels: i64, pitch: i64, size: i64) -> void:
    """Write rows that lie `pitch` bytes apart to their targets, each voxel `stride` further."""
    if stride == size:
        nbytes = rows.length * size
        for row in range(rows.number):
            copy_bytes(target_of(rows, row, nbytes), voxels + row * pitch, nbytes)
    elif size == 4:
        _spread_apart(rows, stride, cast(pointer[u32], voxels), pitch)
    elif size == 2:
        _spread_apart(rows, stride, cast(pointer[u16], voxels), pitch)
    elif size == 1:
        _spread_apart(rows, stride, cast(pointer[u8], voxels), pitch)
    else:
        _spread_apart(rows, stride, cast(pointer[u64], voxels), pitch)
