"""Resamples boxes, as plan/resampling.py says. The same places and weights as cuda/resample.cu."""

import cython
from cython import address as ref
from cython import (
    bint,
    cast,
    cfunc,
    declare,
    double,
    fused_type,
    inline,
    nogil,
    pointer,
    sizeof,
    void,
)
from cython.cimports.damacy.agent.arrays import bits_of_double, f32, i8, i16, i64, u8, u16, u32, u64
from cython.cimports.damacy.devices.cpu.vectors import bits_of
from cython.cimports.damacy.dtype import Dtype
from cython.cimports.damacy.plan.resampling import PLACE_BITS, WEIGHT_BITS, Resampling
from cython.cimports.libc.string import memcpy

if not cython.compiled:
    from .convert import _to_bfloat, _to_half, itemsize_of

Mixable = fused_type(i8, i16, u8, u16, f32, double)
Copied = fused_type(u8, u16, u32, u64)
_LINES_IN_A_TURN = declare(i64, 16)  # neighbours share cache lines, so a thread takes several


@cfunc
@inline
@nogil
def _within(place: i64, size: i64) -> i64:
    """A place, with WEIGHT_BITS after the point."""
    dropped: i64 = PLACE_BITS - WEIGHT_BITS
    return min(max((place + (1 << dropped - 1)) >> dropped, 0), (size - 1) << WEIGHT_BITS)


@cfunc
@inline
@nogil
def _weighed(a: double, b: double, fraction: i64) -> double:
    weight: double = fraction * (1.0 / (1 << WEIGHT_BITS))
    return a * (1 - weight) + b * weight


@cfunc
@inline
@nogil
def _along_line(at: pointer[Mixable], x: i64) -> double:
    return _weighed(at[0], at[1], x) if x else at[0]


@cfunc
@inline
@nogil
def _in_plane(at: pointer[Mixable], width: i64, y: i64, x: i64) -> double:
    upper: double = _along_line(at, x)
    return _weighed(upper, _along_line(at + width, x), y) if y else upper


@cfunc
@inline
@nogil
def _takes_nan_pad(at: pointer[Mixable], z: i64, y: i64, x: i64) -> bint:
    """The steps lead to the second voxel on each axis, and are 0 where that has no weight."""
    for corner in range(8):
        voxel: double = at[(corner >> 2) * z + (corner >> 1 & 1) * y + (corner & 1) * x]
        if voxel != voxel and bits_of_double(voxel) < 0:
            return True
    return False


@cfunc
@inline
@nogil
def _store_mixed(target: i64, output: i64, value: double) -> void:
    if output == Dtype.F32:
        cast(pointer[f32], target)[0] = value
    elif output == Dtype.F64:
        cast(pointer[double], target)[0] = value
    elif output in (Dtype.F16, Dtype.BF16):
        bits = bits_of(cast(f32, value))
        cast(pointer[u16], target)[0] = _to_half(bits) if output == Dtype.F16 else _to_bfloat(bits)
    else:  # halves go away from 0
        whole: i64 = cast(i64, value + (-0.5 if value < 0 else 0.5))
        if itemsize_of(output) == 1:
            cast(pointer[u8], target)[0] = whole
        elif itemsize_of(output) == 2:
            cast(pointer[u16], target)[0] = whole
        else:
            cast(pointer[u32], target)[0] = whole


@cfunc
@nogil
def _mix_line(box: pointer[Mixable], line: Resampling) -> void:
    area, mask = line.size1 * line.size2, (1 << WEIGHT_BITS) - 1
    for k in range(line.extent2):
        z = _within(line.start0 + k * line.m02, line.size0)
        y = _within(line.start1 + k * line.m12, line.size1)
        x = _within(line.start2 + k * line.m22, line.size2)
        first: i64 = (z >> WEIGHT_BITS) * area + (y >> WEIGHT_BITS) * line.size2
        first += x >> WEIGHT_BITS
        value: double = _in_plane(box + first, line.size2, y & mask, x & mask)
        if z & mask:
            behind: double = _in_plane(box + first + area, line.size2, y & mask, x & mask)
            value = _weighed(value, behind, z & mask)
        target: i64 = line.target + k * line.stride2
        if value != value and not _takes_nan_pad(
            box + first, area if z & mask else 0, line.size2 if y & mask else 0, min(x & mask, 1)
        ):
            memcpy(cast(pointer[void], target), ref(line.substitute), itemsize_of(line.dtype))
        else:
            _store_mixed(target, line.dtype, value)


@cfunc
@nogil
def _copy_line(box: pointer[Copied], line: Resampling) -> void:
    for k in range(line.extent2):
        z = _within(line.start0 + k * line.m02, line.size0) >> WEIGHT_BITS
        y = _within(line.start1 + k * line.m12, line.size1) >> WEIGHT_BITS
        x = _within(line.start2 + k * line.m22, line.size2) >> WEIGHT_BITS
        voxel = box + (z * line.size1 + y) * line.size2 + x
        memcpy(cast(pointer[void], line.target + k * line.stride2), voxel, sizeof(voxel[0]))


@cfunc
@nogil
def _resample_line(row: pointer[Resampling], i: i64, j: i64, box: i64, slot: i64) -> void:
    line: Resampling = row[0]
    line.start0 += i * row.m00 + j * row.m01
    line.start1 += i * row.m10 + j * row.m11
    line.start2 += i * row.m20 + j * row.m21
    line.target += slot + i * row.stride0 + j * row.stride1
    dtype, itemsize = row.source_dtype, itemsize_of(row.source_dtype)
    if not row.linear:
        if itemsize == 1:
            _copy_line(cast(pointer[u8], box), line)
        elif itemsize == 2:
            _copy_line(cast(pointer[u16], box), line)
        elif itemsize == 4:
            _copy_line(cast(pointer[u32], box), line)
        else:
            _copy_line(cast(pointer[u64], box), line)
    elif dtype == Dtype.U8:
        _mix_line(cast(pointer[u8], box), line)
    elif dtype == Dtype.I8:
        _mix_line(cast(pointer[i8], box), line)
    elif dtype == Dtype.U16:
        _mix_line(cast(pointer[u16], box), line)
    elif dtype == Dtype.I16:
        _mix_line(cast(pointer[i16], box), line)
    elif dtype == Dtype.F32:
        _mix_line(cast(pointer[f32], box), line)
    else:
        _mix_line(cast(pointer[double], box), line)


def resample_share(table: Resampling[::1], scratch: i64, slot: i64, share: i64, shares: i64):
    """Do one of so many shares of the output's lines."""
    turn: i64 = 0
    first: i64
    with nogil:
        for number in range(len(table)):
            row = ref(table[number])
            lines = row.extent0 * row.extent1
            first = 0
            while first < lines:
                if turn % shares == share:
                    for line in range(first, min(first + _LINES_IN_A_TURN, lines)):
                        i, j = line // row.extent1, line % row.extent1
                        _resample_line(row, i, j, scratch + row.source, slot)
                first += _LINES_IN_A_TURN
                turn += 1
