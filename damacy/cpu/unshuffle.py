"""Undoes blosc's shuffles, sixteen bytes of each row at a time.

The vector code is spelled out, because the compiler's own is several times slower than zstd.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from damacy.agent.compiled import byte_at, inlined, intrinsic, lean, pointer

_LANES = 16
_BYTES, _WORDS = ir.VectorType(ir.IntType(8), _LANES), ir.VectorType(ir.IntType(64), _LANES // 8)
_BIT_SWAPS = (1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)


def _transpose_bits(builder: Any, rows: list[Any]) -> list[Any]:
    """Of eight rows: bit j of a byte in row i becomes bit i of that byte in row j."""
    rows = [builder.bitcast(row, _WORDS) for row in rows]
    for distance, bits in _BIT_SWAPS:
        shift, mask = _WORDS(distance), _WORDS(bits)
        for low in (row for row in range(8) if not row & distance):
            high = low + distance
            swapped = builder.and_(builder.xor(builder.lshr(rows[low], shift), rows[high]), mask)
            rows[low] = builder.xor(rows[low], builder.shl(swapped, shift))
            rows[high] = builder.xor(rows[high], swapped)
    return [builder.bitcast(row, _BYTES) for row in rows]


def _interleave(builder: Any, rows: list[Any]) -> list[Any]:
    """The first byte of each row, then the second of each. Their number is a power of two."""
    zipped = [lane // 2 + lane % 2 * _LANES for lane in range(2 * _LANES)]
    indices = ir.VectorType(ir.IntType(32), _LANES)
    halves, middle = (indices(zipped[:_LANES]), indices(zipped[_LANES:])), len(rows) // 2
    for _ in range(len(rows).bit_length() - 1):
        pairs = zip(rows[:middle], rows[middle:], strict=True)
        rows = [builder.shuffle_vector(a, b, half) for a, b in pairs for half in halves]
    return rows


def _vector_step(typesize: int, rows_per_plane: int) -> Callable[..., Any]:
    def definition(_: Any, target: Any, first_row: Any, row_bytes: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def at(start: Any, step: Any, number: int) -> Any:
                address = builder.add(start, builder.mul(step, start.type(number)))
                return builder.inttoptr(address, _BYTES.as_pointer())

            out, start, pitch = arguments
            planes = []
            for plane in range(typesize):
                numbers = range(plane * rows_per_plane, (plane + 1) * rows_per_plane)
                rows = [builder.load(at(start, pitch, number), align=1) for number in numbers]
                planes.append(_transpose_bits(builder, rows) if rows_per_plane > 1 else rows)
            by_element = [row for element in zip(*planes, strict=True) for row in element]
            for number, vector in enumerate(_interleave(builder, by_element)):
                builder.store(vector, at(out, out.type(_LANES), number), align=1)
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, types.int64), emit

    return intrinsic(definition)


_bytes_of_2, _bytes_of_4, _bytes_of_8 = (_vector_step(size, 1) for size in (2, 4, 8))
_bits_of_1, _bits_of_2, _bits_of_4 = (_vector_step(size, 8) for size in (1, 2, 4))


@lean
def unshuffle_bytes(target: int, planes: int, typesize: int, count: int) -> None:
    """From one row for each byte of the `count` elements."""
    whole = count - count % _LANES if typesize in (2, 4, 8) else 0
    for i in range(0, whole, _LANES):
        if typesize == 2:
            _bytes_of_2(target + 2 * i, planes + i, count)
        elif typesize == 4:
            _bytes_of_4(target + 4 * i, planes + i, count)
        else:
            _bytes_of_8(target + 8 * i, planes + i, count)
    for i in range(whole, count):
        for plane in range(typesize):
            pointer(target, np.uint8)[i * typesize + plane] = byte_at(planes + plane * count + i)


@inlined
def _eight_bytes(first_row: int, row_bytes: int) -> int:
    """As `_transpose_bits`, for one byte of each row."""
    x = 0
    for bit in range(8):
        x |= byte_at(first_row + bit * row_bytes) << 8 * bit
    t = (x ^ x >> 7) & 0x00AA00AA00AA00AA
    x ^= t ^ t << 7
    t = (x ^ x >> 14) & 0x0000CCCC0000CCCC
    x ^= t ^ t << 14
    t = (x ^ x >> 28) & 0x00000000F0F0F0F0
    return x ^ t ^ t << 28


@lean
def unshuffle_bits(target: int, rows: int, typesize: int, count: int) -> None:
    """From one row for each bit. `count` is a multiple of 8."""
    row_bytes = count // 8
    whole = row_bytes - row_bytes % _LANES if typesize in (1, 2, 4) else 0
    for i in range(0, whole, _LANES):
        if typesize == 1:
            _bits_of_1(target + 8 * i, rows + i, row_bytes)
        elif typesize == 2:
            _bits_of_2(target + 16 * i, rows + i, row_bytes)
        else:
            _bits_of_4(target + 32 * i, rows + i, row_bytes)
    for i in range(whole, row_bytes):
        for plane in range(typesize):
            eight = _eight_bytes(rows + plane * count + i, row_bytes)
            for j in range(8):
                pointer(target, np.uint8)[(8 * i + j) * typesize + plane] = eight >> 8 * j & 0xFF
