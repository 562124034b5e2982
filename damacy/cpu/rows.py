"""Loops over listed rows of voxels, which may lie at any alignment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from damacy.agent.compiled import copy_bytes, helper, inlined, intrinsic, pointer
from damacy.dtype import Dtype

_LANES = 8
_ROWS_AHEAD = 8
_LINE = 64
_SHORT_ROW_BYTES = 1024  # the processor sees a longer one coming by itself


class Rows(NamedTuple):
    sources: int  # address of an int64 for each row: where it is read
    targets: int  # the same, for where it is written
    number: int
    length: int  # in voxels


def _float32_caster(lanes: int) -> Callable[..., Any]:
    """The compiler's own vector loops leave up to 31 voxels of each row to scalar code."""

    def definition(_: Any, target: Any, source: Any, element: Any) -> Any:
        kind = element.instance_type

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            integers = ir.VectorType(context.get_value_type(kind), lanes)
            floats = ir.VectorType(ir.FloatType(), lanes)
            voxels = builder.load(builder.inttoptr(arguments[1], integers.as_pointer()), align=1)
            cast = (builder.sitofp if kind.signed else builder.uitofp)(voxels, floats)
            builder.store(cast, builder.inttoptr(arguments[0], floats.as_pointer()), align=1)
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, element), emit

    return intrinsic(definition)


_cast_one, _cast_lanes = _float32_caster(1), _float32_caster(_LANES)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """For writing."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, place = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [place, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [place], kind)
        builder.call(function, [builder.inttoptr(arguments[0], place), word(1), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), emit


@inlined
def _target_of(rows: Rows, row: int, nbytes: int) -> Any:
    """Also asks for a later row's memory: a batch is far larger than the caches."""
    targets = pointer(rows.targets, np.int64)
    if row + _ROWS_AHEAD < rows.number and nbytes <= _SHORT_ROW_BYTES:
        later = targets[row + _ROWS_AHEAD]
        line = later & -_LINE
        while line < later + nbytes:
            _prefetch(line)
            line += _LINE
    return targets[row]


@inlined
def _cast_rows(rows: Rows, element: Any, size: int) -> None:
    last = rows.length - _LANES
    for row in range(rows.number):
        source = pointer(rows.sources, np.int64)[row]
        target = _target_of(rows, row, 4 * rows.length)
        if last < 0:
            for i in range(rows.length):
                _cast_one(target + 4 * i, source + size * i, element)
            continue
        i = 0
        while i < last:
            _cast_lanes(target + 4 * i, source + size * i, element)
            i += _LANES
        _cast_lanes(target + 4 * last, source + size * last, element)  # may overlap the one before


@inlined
def casts_directly(dtype: int, output: int) -> bool:
    """Whether `copy_rows` or `cast_rows` does it."""
    if output == dtype:
        return dtype != Dtype.BOOL
    return output == Dtype.F32 and (dtype == Dtype.U16 or dtype == Dtype.I16 or dtype == Dtype.U8)


@helper
def cast_rows(rows: Rows, dtype: int) -> None:
    """To float32."""
    if dtype == Dtype.U16:
        _cast_rows(rows, np.uint16, 2)
    elif dtype == Dtype.I16:
        _cast_rows(rows, np.int16, 2)
    else:
        _cast_rows(rows, np.uint8, 1)


@helper
def copy_rows(rows: Rows, size: int) -> None:
    nbytes = rows.length * size
    for row in range(rows.number):
        copy_bytes(_target_of(rows, row, nbytes), pointer(rows.sources, np.int64)[row], nbytes)


@helper
def pack(out: int, rows: Rows, size: int) -> None:
    """Put the rows side by side."""
    nbytes = rows.length * size
    for row in range(rows.number):
        copy_bytes(out + row * nbytes, pointer(rows.sources, np.int64)[row], nbytes)


@inlined
def _spread_apart(rows: Rows, stride: int, voxels: int, pitch: int, element: Any) -> None:
    for row in range(rows.number):
        target, values = (
            pointer(rows.targets, np.int64)[row],
            pointer(voxels + row * pitch, element),
        )
        for i in range(rows.length):
            pointer(target + i * stride, element)[0] = values[i]


@helper
def spread(rows: Rows, stride: int, voxels: int, pitch: int, size: int) -> None:
    """Write rows that lie `pitch` bytes apart to their targets, each voxel `stride` further."""
    if stride == size:
        nbytes = rows.length * size
        for row in range(rows.number):
            copy_bytes(_target_of(rows, row, nbytes), voxels + row * pitch, nbytes)
    elif size == 4:
        _spread_apart(rows, stride, voxels, pitch, np.uint32)
    elif size == 2:
        _spread_apart(rows, stride, voxels, pitch, np.uint16)
    elif size == 1:
        _spread_apart(rows, stride, voxels, pitch, np.uint8)
    else:
        _spread_apart(rows, stride, voxels, pitch, np.uint64)
