"""Checks and splits a table of ranges."""

from cython.cimports.damacy.agent.arrays import Ints, Ints2, i64, new_ints, new_table
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET


def prepare_ranges(table: Ints2, blobs: i64, room: i64, longest: i64):
    """Ranges of 1 to `longest` bytes, and the row that each came from."""
    count: i64 = 0
    for row in range(len(table)):
        blob, length, target = table[row, BLOB], table[row, LENGTH], table[row, TARGET]
        if min(blob, table[row, OFFSET], length, target) < 0 or blob >= blobs:
            raise ValueError("a range has a negative number, or names no blob")
        if length > room - target:
            raise ValueError("a range ends past the end of the region")
        count += (length - 1) // longest + 1
    pieces: Ints2 = new_table(count, 4)
    rows: Ints = new_ints(count)
    count = 0
    for row in range(len(table)):
        done: i64 = 0
        while done < table[row, LENGTH]:
            pieces[count, BLOB] = table[row, BLOB]
            pieces[count, OFFSET] = table[row, OFFSET] + done
            pieces[count, LENGTH] = min(table[row, LENGTH] - done, longest)
            pieces[count, TARGET] = table[row, TARGET] + done
            rows[count] = row
            done += pieces[count, LENGTH]
            count += 1
    return pieces.base, rows.base


def total_length(table: Ints2):
    total: i64 = 0
    for row in range(len(table)):
        total += table[row, LENGTH]
    return total
