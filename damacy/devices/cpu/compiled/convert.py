"""Casts a run of voxels. The same rules as `cuda/convert.cu`, to the bit.

A cast to a 16-bit float goes through float32. Rounding to odd on that way keeps the final
rounding to nearest even exact.
"""

from cython import bint, cast, cfunc, declare, double, fused_type, inline, nogil, pointer, void
from cython.cimports.damacy.agent.arrays import (
    byte_at,
    copy_bytes,
    double_of,
    f32,
    i8,
    i16,
    i32,
    i64,
    ints_at,
    u8,
    u16,
    u32,
    u64,
)
from cython.cimports.damacy.devices.cpu.vectors import bits_of, float_of
from cython.cimports.damacy.dtype import Dtype
from cython.cimports.damacy.plan.tables import Adjust, Axis, Placement
from cython.cimports.libc.math import NAN, fabs

Integer = fused_type(i8, i16, i32, i64, u8, u16, u32, u64)
Float = fused_type(f32, double)
Number = fused_type(i8, i16, i32, i64, f32, double)
_EXACT_IN_DOUBLE = declare(i64, 1 << 53)


@cfunc
@inline
@nogil
def _from_half(half: u32) -> f32:
    size: i32 = half & 0x7FFF
    bits: u32 = (size << 13) + (0x70000000 if size >= 0x7C00 else 0x38000000)
    if size < 0x400:
        bits = bits_of(cast(f32, size) * cast(f32, 2.0**-24))
    return float_of(bits | (half & 0x8000) << 16)


@cfunc
@inline
@nogil
def _to_half(bits: u32) -> u32:
    size: i32 = bits & 0x7FFFFFFF
    half: u32 = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13
    if size >= 0x47800000:
        half = 0x7E00 if size > 0x7F800000 else 0x7C00
    elif size < 0x38800000:  # subnormal: adding 0.5 makes the hardware round at the right bit
        half = bits_of(float_of(size) + cast(f32, 0.5)) - 0x3F000000
    return half | bits >> 16 & 0x8000


@cfunc
@inline
@nogil
def _to_bfloat(bits: u32) -> u32:
    if bits & 0x7FFFFFFF > 0x7F800000:
        return bits >> 16 | 0x40
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@cfunc
@inline
@nogil
def _odd_float_bits(value: double) -> u32:
    nearest: f32 = cast(f32, value)
    bits = bits_of(nearest)
    if fabs(nearest) > fabs(value):
        return (bits - 1) | 1
    return bits | 1 if fabs(nearest) < fabs(value) else bits


@cfunc
@nogil
def _odd_double(bits: i64, is_signed: bint) -> double:
    lowest: i64 = -_EXACT_IN_DOUBLE if is_signed else 0
    if not lowest <= bits <= _EXACT_IN_DOUBLE and bits & 0x7FF:
        bits = bits & ~0x7FF | 0x800
    return cast(double, bits) if is_signed else cast(double, cast(u64, bits))


@cfunc
@nogil
def _assign(out: pointer[Number], values: pointer[Integer], count: i64) -> void:
    for i in range(count):
        out[i] = values[i]


@cfunc
@nogil
def _from_integers(out: pointer[Number], source: i64, dtype: i64, count: i64) -> void:
    if dtype == Dtype.U16:
        _assign(out, cast(pointer[u16], source), count)
    elif dtype == Dtype.U8:
        _assign(out, cast(pointer[u8], source), count)
    elif dtype == Dtype.I16:
        _assign(out, cast(pointer[i16], source), count)
    elif dtype == Dtype.I8:
        _assign(out, cast(pointer[i8], source), count)
    elif dtype == Dtype.U32:
        _assign(out, cast(pointer[u32], source), count)
    elif dtype == Dtype.I32:
        _assign(out, cast(pointer[i32], source), count)
    elif dtype == Dtype.U64:
        _assign(out, cast(pointer[u64], source), count)
    elif dtype == Dtype.I64:
        _assign(out, cast(pointer[i64], source), count)
    else:
        for i in range(count):
            out[i] = byte_at(source + i) != 0


@cfunc
@nogil
def _to_float(out: pointer[Float], source: i64, dtype: i64, count: i64) -> void:
    if dtype == Dtype.F32:
        for i in range(count):
            out[i] = cast(pointer[f32], source)[i]
    elif dtype == Dtype.F64:
        for i in range(count):
            out[i] = cast(pointer[double], source)[i]
    elif dtype == Dtype.F16:
        for i in range(count):
            out[i] = _from_half(cast(pointer[u16], source)[i])
    elif dtype == Dtype.BF16:
        for i in range(count):
            out[i] = float_of(cast(u32, cast(pointer[u16], source)[i]) << 16)
    else:
        _from_integers(out, source, dtype, count)


@cfunc
@nogil
def _to_odd_float32(target: i64, source: i64, dtype: i64, count: i64) -> void:
    """`target` has room for float64s."""
    wide = cast(pointer[double], target)
    if dtype in (Dtype.I64, Dtype.U64):
        for i in range(count):
            wide[i] = _odd_double(ints_at(source)[i], dtype == Dtype.I64)
    elif dtype in (Dtype.F64, Dtype.I32, Dtype.U32):
        _to_float(wide, source, dtype, count)
    else:
        _to_float(cast(pointer[f32], target), source, dtype, count)  # exact
        return
    for i in range(count):
        cast(pointer[u32], target)[i] = _odd_float_bits(wide[i])


@cfunc
@nogil
def itemsize_of(dtype: i64) -> i64:
    if dtype in (Dtype.F32, Dtype.I32, Dtype.U32):
        return 4
    if dtype in (Dtype.F64, Dtype.I64, Dtype.U64):
        return 8
    return 1 if dtype in (Dtype.I8, Dtype.U8, Dtype.BOOL) else 2


@cfunc
@nogil
def convert(target: i64, output: i64, source: i64, dtype: i64, count: i64, spare: i64) -> void:
    """Cast `count` voxels of type `dtype` to `output`. `spare` has 8 bytes for each."""
    if output == dtype and dtype != Dtype.BOOL:
        copy_bytes(target, source, count * itemsize_of(dtype))
    elif output == Dtype.F32:
        _to_float(cast(pointer[f32], target), source, dtype, count)
    elif output == Dtype.F64:
        _to_float(cast(pointer[double], target), source, dtype, count)
    elif output == Dtype.BF16:
        _to_odd_float32(spare, source, dtype, count)
        for i in range(count):
            cast(pointer[u16], target)[i] = _to_bfloat(cast(pointer[u32], spare)[i])
    elif output == Dtype.F16:
        _to_odd_float32(spare, source, dtype, count)
        for i in range(count):
            cast(pointer[u16], target)[i] = _to_half(cast(pointer[u32], spare)[i])
    elif itemsize_of(output) == 1:
        _from_integers(cast(pointer[i8], target), source, dtype, count)
    elif itemsize_of(output) == 2:
        _from_integers(cast(pointer[i16], target), source, dtype, count)
    elif itemsize_of(output) == 4:
        _from_integers(cast(pointer[i32], target), source, dtype, count)
    else:
        _from_integers(ints_at(target), source, dtype, count)


@cfunc
@nogil
def _with_other_sign(dtype: i64) -> i64:
    if Dtype.I8 <= dtype <= Dtype.I64:
        return dtype + Dtype.U8 - Dtype.I8
    if Dtype.U8 <= dtype <= Dtype.U64:
        return dtype - Dtype.U8 + Dtype.I8
    return dtype


@cfunc
@inline
@nogil
def _clipped(value: double, low: double, high: double) -> double:
    """A NaN stays one."""
    value = low if value < low else value
    return high if value > high else value


@cfunc
@nogil
def scale(
    target: i64,
    part: pointer[Placement],
    axes: pointer[Axis],
    source: i64,
    dtype: i64,
    count: i64,
    spare: i64,
) -> void:
    """As `convert`, for Adjust.SCALE and SCALE_OTHER_SIGN."""
    if part.adjust == Adjust.SCALE_OTHER_SIGN:
        dtype = _with_other_sign(dtype)
    voxels = cast(pointer[double], spare)
    _to_float(voxels, source, dtype, count)
    stop = part.first_axis + part.n_axes
    for row in range(stop - part.n_more_missing, stop):
        marker = double_of(axes[row].target_stride)
        for i in range(count):
            voxels[i] = NAN if voxels[i] == marker else voxels[i]
    factor, offset, missing = double_of(part.scale), double_of(part.offset), double_of(part.missing)
    low, high = double_of(part.low), double_of(part.high)
    substitute: u32 = part.substitute
    value: double
    gone: bint
    if part.dtype == Dtype.F32:
        for i in range(count):
            value = _clipped(voxels[i] * factor + offset, low, high)
            gone = (voxels[i] == missing) | (value != value)
            cast(pointer[u32], target)[i] = substitute if gone else bits_of(cast(f32, value))
    elif part.dtype == Dtype.F64:
        wide_substitute = double_of(part.substitute)
        for i in range(count):
            value = _clipped(voxels[i] * factor + offset, low, high)
            gone = (voxels[i] == missing) | (value != value)
            cast(pointer[double], target)[i] = wide_substitute if gone else value
    else:
        is_half: bint = part.dtype == Dtype.F16
        for i in range(count):
            value = _clipped(voxels[i] * factor + offset, low, high)
            gone = (voxels[i] == missing) | (value != value)
            bits = bits_of(cast(f32, value))
            rounded = _to_half(bits) if is_half else _to_bfloat(bits)
            cast(pointer[u16], target)[i] = substitute if gone else rounded
