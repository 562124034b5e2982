"""The owner sums the bytes that it offers, and the reader those that it ends up with.

A read of a peer's memory is one-sided. The peer may meanwhile have reused or freed that memory, and
a read that was given up may still land. Whatever happened, such bytes do not match.
"""

from __future__ import annotations

import ctypes
import functools
import importlib

import numpy as np

from damacy.agent.backend import LENGTH, TARGET
from damacy.agent.compiled import Ints, Ints2, brief, c_function, call_c, compiled, copy_bytes
from damacy.agent.group.messages import ADDRESS, BYTES, CHECKSUM
from damacy.agent.group.terms import GroupError

_32_BITS = 0xFFFFFFFF


@functools.cache
def crc32c() -> int:
    """The address of the C function."""
    try:
        extension = importlib.import_module("google_crc32c._crc32c")
        return c_function(ctypes.CDLL(extension.__file__), "crc32c_extend")
    except (ImportError, OSError, AttributeError) as error:
        raise GroupError(
            f"a group needs the C part of google-crc32c ({error}); install it from a wheel"
        ) from None


def places_of(wanted: Ints2, addresses: Ints) -> Ints2:
    """The answer to a request."""
    return _places_of(wanted, addresses, crc32c())


def unpack(landed: int, places: Ints2, ranges: Ints2, rows: Ints, base: int) -> Ints:
    """Copy the spans, which landed end to end, to their targets. Returns the rows not filled."""
    return _unpack(landed, places, ranges, rows, base, crc32c())


@compiled
def _places_of(wanted: Ints2, addresses: Ints, crc: int) -> Ints2:
    places = np.zeros((len(wanted), 2), np.int64)
    for row, address in enumerate(addresses):
        if address:
            places[row, ADDRESS] = address
            places[row, CHECKSUM] = call_c(crc, (0, address, wanted[row, BYTES])) & _32_BITS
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
def _unpack(landed: int, places: Ints2, ranges: Ints2, rows: Ints, base: int, crc: int) -> Ints:
    missing, count = np.empty(len(rows), np.int64), 0
    for place, row in enumerate(rows):
        target, length = base + ranges[row, TARGET], ranges[row, LENGTH]
        if places[place, ADDRESS] > 0:
            copy_bytes(target, landed, length)
            landed += length
            if call_c(crc, (0, target, length)) & _32_BITS == places[place, CHECKSUM]:
                continue
        missing[count] = row
        count += 1
    return missing[:count]


@compiled
def copy_own(addresses: Ints, ranges: Ints2, rows: Ints, base: int) -> Ints:
    """As `unpack`, from this process's own memory, which needs no check."""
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
