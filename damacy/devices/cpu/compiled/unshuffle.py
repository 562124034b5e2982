"""Undoes blosc's shuffles, sixteen bytes of each row at a time."""

from cython import address as ref
from cython import cast, ccall, cfunc, declare, nogil, void
from cython.cimports.damacy.agent.arrays import byte_at, bytes_at, i64, u8
from cython.cimports.damacy.devices.cpu.vectors import unshuffle_16_bytes, unshuffle_128_bits

# For transposing 8 by 8 bits: those that change places with the ones 7, 14 and 28 further on.
_SINGLES = declare(i64, 0x00AA00AA00AA00AA)
_PAIRS = declare(i64, 0x0000CCCC0000CCCC)
_QUARTETS = declare(i64, 0x00000000F0F0F0F0)


@ccall
@nogil
def unshuffle_bytes(target: i64, planes: i64, typesize: i64, count: i64) -> void:
    """From one row for each byte of the `count` elements."""
    whole: i64 = count - count % 16 if typesize in (2, 4, 8) else 0
    if typesize == 2:
        for i in range(0, whole, 16):
            unshuffle_16_bytes(target + 2 * i, planes + i, count, 2)
    elif typesize == 4:
        for i in range(0, whole, 16):
            unshuffle_16_bytes(target + 4 * i, planes + i, count, 4)
    else:
        for i in range(0, whole, 16):
            unshuffle_16_bytes(target + 8 * i, planes + i, count, 8)
    for i in range(whole, count):
        for plane in range(typesize):
            bytes_at(target)[i * typesize + plane] = byte_at(planes + plane * count + i)


@cfunc
@nogil
def _eight_bytes(first_row: i64, row_bytes: i64) -> i64:
    """From one byte of each of eight rows: bit j of row i becomes bit i of byte j."""
    x: i64 = 0
    for bit in range(8):
        x |= byte_at(first_row + bit * row_bytes) << 8 * bit
    t: i64 = (x ^ x >> 7) & _SINGLES
    x ^= t ^ t << 7
    t = (x ^ x >> 14) & _PAIRS
    x ^= t ^ t << 14
    t = (x ^ x >> 28) & _QUARTETS
    return x ^ t ^ t << 28


@cfunc
@nogil
def _unshuffle_wide_bits(target: i64, rows: i64, typesize: i64, count: i64, whole: i64) -> void:
    """The first `whole` bytes of each row, by way of a row for each byte of some elements.

    Eight rows at a time: all of them at once would evict each other from the processor's cache.
    """
    room = declare(u8[32768])  # holds 128 of blosc's widest elements
    planes = cast(i64, ref(room[0]))
    most: i64 = 16 * max(64 // typesize, 1)
    done: i64 = 0
    while done < whole:
        step = min(most, whole - done)
        for plane in range(typesize):
            out, first = planes + 8 * step * plane, rows + plane * count + done
            for i in range(0, step, 16):
                unshuffle_128_bits(out + 8 * i, first + i, count // 8)
        unshuffle_bytes(target + 8 * typesize * done, planes, typesize, 8 * step)
        done += step


@ccall
@nogil
def unshuffle_bits(target: i64, rows: i64, typesize: i64, count: i64) -> void:
    """From one row for each bit. `count` is a multiple of 8."""
    row_bytes: i64 = count // 8
    whole: i64 = row_bytes - row_bytes % 16
    if typesize == 1:
        for i in range(0, whole, 16):
            unshuffle_128_bits(target + 8 * i, rows + i, row_bytes)
    else:
        _unshuffle_wide_bits(target, rows, typesize, count, whole)
    for i in range(whole, row_bytes):
        for plane in range(typesize):
            eight = _eight_bytes(rows + plane * count + i, row_bytes)
            for j in range(8):
                bytes_at(target)[(8 * i + j) * typesize + plane] = eight >> 8 * j & 0xFF
