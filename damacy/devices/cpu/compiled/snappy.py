"""Decodes a raw snappy stream. No package that damacy needs exports a C function for it."""

from cython import ccall, cfunc, declare, inline, nogil, void
from cython.cimports.damacy.agent.arrays import byte_at, bytes_at, copy_bytes, i64, little_endian
from cython.cimports.libc.string import memcpy

_LITERAL = declare(i64, 0)  # the low two bits of a tag
_NEAR_COPY = declare(i64, 1)
_LONGEST_SHORT_LITERAL = declare(i64, 60)
_LONGEST_COPY = declare(i64, 64)


@cfunc
@inline
@nogil
def _repeat(out: i64, distance: i64, length: i64, room: i64) -> void:
    """Copy `length` bytes from `distance` back, which may be less. It may write all of `room`."""
    done: i64 = 0
    if room < _LONGEST_COPY + 16:
        for done in range(length):
            bytes_at(out)[done] = bytes_at(out - distance)[done]
        return
    period: i64 = distance
    while period < 16 and done < length:  # each step doubles what there is of the pattern
        copy_bytes(out + done, out - distance, 16)
        done += period
        period *= 2
    while done < length:
        memcpy(bytes_at(out + done), bytes_at(out + done - period), 16)
        done += 16


@ccall
@nogil
def decode_snappy(at: i64, stored: i64, target: i64, room: i64) -> i64:
    """Returns the decoded size, or -1 if the stream is invalid or does not fit."""
    end: i64 = at + stored
    size: i64 = 0
    for shift in range(0, 35, 7):
        if at == end:
            return -1
        size |= (byte_at(at) & 0x7F) << shift
        at += 1
        if byte_at(at - 1) < 0x80:
            break
    if size > room or byte_at(at - 1) >= 0x80:
        return -1

    out: i64 = target
    stop: i64 = target + size
    while at < end:
        tag = byte_at(at)
        kind, length = tag & 3, (tag >> 2) + 1
        more: i64 = 4 if kind == 3 else kind  # bytes that belong to the tag
        if kind == _LITERAL:
            more = max(length - _LONGEST_SHORT_LITERAL, 0)
        if more >= end - at:
            return -1
        number = little_endian(at + 1, more)
        at += 1 + more
        if kind == _LITERAL:
            length = number + 1 if more else length
            if length > min(end - at, stop - out):
                return -1
            if length <= 16 <= min(end - at, stop - out):
                memcpy(bytes_at(out), bytes_at(at), 16)
            else:
                memcpy(bytes_at(out), bytes_at(at), length)
            at += length
        else:
            if kind == _NEAR_COPY:
                length, number = (tag >> 2 & 7) + 4, tag >> 5 << 8 | number
            if not 0 < number <= out - target or length > stop - out:
                return -1
            _repeat(out, number, length, stop - out)
        out += length
    return size if out == stop else -1
