"""Checks and splits a table of ranges, without giving up the GIL."""

from __future__ import annotations

import numpy as np

from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.agent.compiled import Ints, Ints2, brief


@brief
def prepare_ranges(table: Ints2, blobs: int, room: int, longest: int) -> tuple[Ints2, Ints]:
    """Ranges of 1 to `longest` bytes, and the row that each came from."""
    count = 0
    for row in table:
        if min(row[BLOB], row[OFFSET], row[LENGTH], row[TARGET]) < 0 or row[BLOB] >= blobs:
            raise ValueError("a range has a negative number, or names no blob")
        if row[LENGTH] > room - row[TARGET]:
            raise ValueError("a range ends past the end of the region")
        count += (row[LENGTH] - 1) // longest + 1
    pieces, rows = np.empty((count, 4), np.int64), np.empty(count, np.int64)
    count = 0
    for number, row in enumerate(table):
        for skipped in range(0, row[LENGTH], longest):
            piece, rows[count] = pieces[count], number
            piece[BLOB], piece[LENGTH] = row[BLOB], min(row[LENGTH] - skipped, longest)
            piece[OFFSET], piece[TARGET] = row[OFFSET] + skipped, row[TARGET] + skipped
            count += 1
    return pieces, rows


@brief
def total_length(table: Ints2) -> int:
    total = 0
    for row in table:
        total += row[LENGTH]
    return total
