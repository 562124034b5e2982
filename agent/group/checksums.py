"""The owner sums the bytes that it offers, and the reader those that it ends up with.

A read of a peer's memory is one-sided. The peer may meanwhile have reused or freed that memory, and
a read that was given up may still land. Whatever happened, such bytes do not match.
"""

from __future__ import annotations

import numpy as np

from damacy.agent.backend import LENGTH, TARGET
from damacy.agent.compiled import (
    Ints,
    Ints2,
    as_int,
    brief,
    byte_at,
    compiled,
    copy_bytes,
    inlined,
    pointer,
)
from damacy.agent.group.messages import ADDRESS, BYTES, CHECKSUM

_STEP = 0x9E3779B97F4A7C15


@inlined
def _checksum(address: int, nbytes: int) -> int:
    """The inner loop of XXH3, with a key for each position. It runs at the speed of memory."""
    words, half, low = pointer(address, np.uint64), np.uint64(32), np.uint64(0xFFFFFFFF)
    total = key = np.uint64(nbytes)
    for number in range(nbytes // 8):
        key += np.uint64(_STEP)
        keyed = words[number] ^ key
        total += (keyed & low) * (keyed >> half) + words[number]
    for position in range(nbytes // 8 * 8, nbytes):
        total = (total + np.uint64(byte_at(address + position))) * np.uint64(_STEP)
    return as_int(total)


@compiled
def places_of(wanted: Ints2, addresses: Ints) -> Ints2:
    """The answer to a request."""
    places = np.zeros((len(wanted), 2), np.int64)
    for row, address in enumerate(addresses):
        if address:
            places[row, ADDRESS] = address
            places[row, CHECKSUM] = _checksum(address, wanted[row, BYTES])
    return places


@brief
def spans_of(wanted: Ints2, places: Ints2) -> tuple[Ints2, int]:
    """The (address, length) of what is to be read, and their total length."""
    spans, count, total = np.empty((len(wanted), 2), np.int64), 0, 0
    for row in range(len(wanted)):
        if places[row, ADDRESS] > 0:
            spans[count, 0], spans[count, 1] = places[row, ADDRESS], wanted[row, BYTES]
            count, total = count + 1, total + wanted[row, BYTES]
    return spans[:count], total


@compiled
def unpack(landed: int, places: Ints2, ranges: Ints2, rows: Ints, base: int) -> Ints:
    """Copy the spans, which landed end to end, to their targets. Returns the rows not filled."""
    missing, count = np.empty(len(rows), np.int64), 0
    for place, row in enumerate(rows):
        target, length = base + ranges[row, TARGET], ranges[row, LENGTH]
        if places[place, ADDRESS] > 0:
            copy_bytes(target, landed, length)
            landed += length
            if _checksum(target, length) == places[place, CHECKSUM]:
                continue
        missing[count] = row
        count += 1
    return missing[:count]


@compiled
def copy_own(addresses: Ints, ranges: Ints2, rows: Ints, base: int) -> Ints:
    """The same from this process's own memory, which needs no check."""
    missing, count = np.empty(len(rows), np.int64), 0
    for place, row in enumerate(rows):
        if addresses[place]:
            copy_bytes(base + ranges[row, TARGET], addresses[place], ranges[row, LENGTH])
        else:
            missing[count] = row
            count += 1
    return missing[:count]


@brief
def length_of(ranges: Ints2, rows: Ints) -> int:
    total = 0
    for row in rows:
        total += ranges[row, LENGTH]
    return total
