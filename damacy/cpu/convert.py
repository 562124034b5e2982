"""Casts a run of voxels. The same rules as `cuda/convert.cu`, to the bit.

A cast to a 16-bit float goes through float32. Rounding to odd on that way keeps the final
rounding to nearest even exact.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from damacy.agent.compiled import as_int, copy_bytes, helper, inlined, lean, pointer
from damacy.dtype import Dtype
from damacy.plan.tables import Adjust, Axes, Placement


@inlined
def _float_of(bits: int) -> Any:
    return np.uint32(bits).view(np.float32)


@inlined
def _bits_of(value: Any) -> int:
    return as_int(np.float32(value).view(np.uint32))


@inlined
def _from_half(half: int) -> Any:
    size = half & 0x7FFF
    bits = (size << 13) + (0x70000000 if size >= 0x7C00 else 0x38000000)
    if size < 0x400:
        bits = _bits_of(np.float32(size) * np.float32(2.0**-24))
    return _float_of(bits | (half & 0x8000) << 16)


@inlined
def _to_half(bits: int) -> int:
    size = bits & 0x7FFFFFFF
    if size >= 0x47800000:
        half = 0x7E00 if size > 0x7F800000 else 0x7C00
    elif size < 0x38800000:  # subnormal: adding 0.5 makes the hardware round at the right bit
        half = _bits_of(_float_of(size) + np.float32(0.5)) - 0x3F000000
    else:
        half = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13
    return half | bits >> 16 & 0x8000


@inlined
def _to_bfloat(bits: int) -> int:
    if bits & 0x7FFFFFFF > 0x7F800000:
        return bits >> 16 | 0x40
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@inlined
def _odd_float_bits(value: Any) -> int:
    nearest = np.float64(np.float32(value))
    bits = _bits_of(value)
    if abs(nearest) > abs(value):
        return (bits - 1) | 1
    return bits | 1 if abs(nearest) < abs(value) else bits


@inlined
def _odd_double(bits: int, signed: bool) -> Any:
    exact = -(1 << 53) <= bits <= 1 << 53 if signed else 0 <= bits <= 1 << 53
    if not exact and bits & 0x7FF:
        bits = bits & ~0x7FF | 0x800
    return np.float64(bits) if signed else np.float64(np.uint64(bits))


@inlined
def _assign(out: Any, values: Any, count: int) -> None:
    for i in range(count):
        out[i] = values[i]


@inlined
def _from_integers(out: Any, source: int, dtype: int, count: int) -> None:
    if dtype == Dtype.U16:
        _assign(out, pointer(source, np.uint16), count)
    elif dtype == Dtype.U8:
        _assign(out, pointer(source, np.uint8), count)
    elif dtype == Dtype.I16:
        _assign(out, pointer(source, np.int16), count)
    elif dtype == Dtype.I8:
        _assign(out, pointer(source, np.int8), count)
    elif dtype == Dtype.U32:
        _assign(out, pointer(source, np.uint32), count)
    elif dtype == Dtype.I32:
        _assign(out, pointer(source, np.int32), count)
    elif dtype == Dtype.U64:
        _assign(out, pointer(source, np.uint64), count)
    elif dtype == Dtype.I64:
        _assign(out, pointer(source, np.int64), count)
    else:
        for i in range(count):
            out[i] = pointer(source, np.uint8)[i] != 0


@inlined
def _to_float(out: Any, source: int, dtype: int, count: int) -> None:
    if dtype == Dtype.F32:
        _assign(out, pointer(source, np.float32), count)
    elif dtype == Dtype.F64:
        _assign(out, pointer(source, np.float64), count)
    elif dtype == Dtype.F16:
        for i in range(count):
            out[i] = _from_half(as_int(pointer(source, np.uint16)[i]))
    elif dtype == Dtype.BF16:
        for i in range(count):
            out[i] = _float_of(as_int(pointer(source, np.uint16)[i]) << 16)
    else:
        _from_integers(out, source, dtype, count)


@helper
def _to_float32(target: int, source: int, dtype: int, count: int) -> None:
    _to_float(pointer(target, np.float32), source, dtype, count)


@helper
def _to_float64(target: int, source: int, dtype: int, count: int) -> None:
    _to_float(pointer(target, np.float64), source, dtype, count)


@helper
def _to_odd_float32(target: int, source: int, dtype: int, count: int) -> None:
    """`target` has room for float64s."""
    wide = pointer(target, np.float64)
    if dtype == Dtype.I64 or dtype == Dtype.U64:
        for i in range(count):
            wide[i] = _odd_double(pointer(source, np.int64)[i], dtype == Dtype.I64)
    elif dtype == Dtype.F64 or dtype == Dtype.I32 or dtype == Dtype.U32:
        _to_float64(target, source, dtype, count)
    else:
        _to_float32(target, source, dtype, count)  # exact
        return
    for i in range(count):
        pointer(target, np.uint32)[i] = _odd_float_bits(wide[i])


@helper
def itemsize_of(dtype: int) -> int:
    if dtype == Dtype.F32 or dtype == Dtype.I32 or dtype == Dtype.U32:
        return 4
    if dtype == Dtype.F64 or dtype == Dtype.I64 or dtype == Dtype.U64:
        return 8
    return 1 if dtype == Dtype.I8 or dtype == Dtype.U8 or dtype == Dtype.BOOL else 2


@helper
def convert(target: int, output: int, source: int, dtype: int, count: int, spare: int) -> None:
    """Cast `count` voxels of type `dtype` to `output`. `spare` has 8 bytes for each."""
    if output == dtype and dtype != Dtype.BOOL:
        copy_bytes(target, source, count * itemsize_of(dtype))
    elif output == Dtype.F32:
        _to_float32(target, source, dtype, count)
    elif output == Dtype.F64:
        _to_float64(target, source, dtype, count)
    elif output == Dtype.BF16:
        _to_odd_float32(spare, source, dtype, count)
        for i in range(count):
            pointer(target, np.uint16)[i] = _to_bfloat(as_int(pointer(spare, np.uint32)[i]))
    elif output == Dtype.F16:
        _to_odd_float32(spare, source, dtype, count)
        for i in range(count):
            pointer(target, np.uint16)[i] = _to_half(as_int(pointer(spare, np.uint32)[i]))
    else:
        wide, itemsize = pointer(spare, np.int64), itemsize_of(output)
        _from_integers(wide, source, dtype, count)
        if itemsize == 1:
            _assign(pointer(target, np.int8), wide, count)
        elif itemsize == 2:
            _assign(pointer(target, np.int16), wide, count)
        elif itemsize == 4:
            _assign(pointer(target, np.int32), wide, count)
        else:
            copy_bytes(target, spare, 8 * count)


@inlined
def _double_of(bits: int) -> Any:
    return np.int64(bits).view(np.float64)


@inlined
def _with_other_sign(dtype: int) -> int:
    if Dtype.I8.value <= dtype <= Dtype.I64.value:
        return dtype + Dtype.U8.value - Dtype.I8.value
    if Dtype.U8.value <= dtype <= Dtype.U64.value:
        return dtype - Dtype.U8.value + Dtype.I8.value
    return dtype


@lean
def scale(
    target: int, part: Placement, axes: Axes, source: int, dtype: int, count: int, spare: int
) -> None:
    """As `convert`, for Adjust.SCALE and SCALE_OTHER_SIGN."""
    if part.adjust == Adjust.SCALE_OTHER_SIGN:
        dtype = _with_other_sign(dtype)
    _to_float64(spare, source, dtype, count)
    voxels = pointer(spare, np.float64)
    stop = part.first_axis + part.n_axes
    for row in range(stop - part.n_more_missing, stop):
        marker = _double_of(axes[row].target_stride)
        for i in range(count):
            voxels[i] = np.nan if voxels[i] == marker else voxels[i]
    factor, offset = _double_of(part.scale), _double_of(part.offset)
    missing, substitute, output = _double_of(part.missing), part.substitute, part.dtype
    if output == Dtype.F32:
        for i in range(count):
            value = voxels[i] * factor + offset
            gone = (voxels[i] == missing) | (value != value)
            pointer(target, np.uint32)[i] = substitute if gone else _bits_of(value)
    elif output == Dtype.F64:
        for i in range(count):
            value = voxels[i] * factor + offset
            gone = (voxels[i] == missing) | (value != value)
            pointer(target, np.float64)[i] = _double_of(substitute) if gone else value
    else:
        is_half = output == Dtype.F16
        for i in range(count):
            value = voxels[i] * factor + offset
            gone = (voxels[i] == missing) | (value != value)
            rounded = _to_half(_bits_of(value)) if is_half else _to_bfloat(_bits_of(value))
            pointer(target, np.uint16)[i] = substitute if gone else rounded
