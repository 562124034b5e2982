"""Checksums the bytes that an owner offers, and those that a reader ends up with.

A read of a peer's memory is one-sided. The peer may meanwhile have reused or freed that memory, and
a read that was given up may still land. Whatever happened, such bytes do not match.
"""

from __future__ import annotations

from damacy.agent.arrays import Ints, Ints2
from damacy.agent.checksums import crc32
from damacy.agent.group.compiled import copy_checked, summed_places


def places_of(wanted: Ints2, addresses: Ints) -> Ints2:
    """The answer to a request."""
    return summed_places(wanted, addresses, crc32())


def unpack(landed: int, places: Ints2, ranges: Ints2, rows: Ints, base: int) -> Ints:
    """Check the spans at their targets, and return the rows that are not filled.

    They are copied there first, unless `landed`, where they lie end to end, is 0.
    """
    return copy_checked(landed, places, ranges, rows, base, crc32())
