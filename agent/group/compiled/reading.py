"""A reader's loops: what it asks of peers and of storage, and what it does with the bytes."""

from cython import cast, nogil
from cython.cimports.damacy.agent.arrays import (
    Ints,
    Ints2,
    call_c,
    copy_bytes,
    i64,
    new_ints,
    new_table,
    u32,
)
from cython.cimports.damacy.agent.backend import LENGTH, TARGET
from cython.cimports.damacy.agent.chunks.pieces import PIECE_LENGTH, PIECE_OFFSET, READ_COLUMNS
from cython.cimports.damacy.agent.group.messages import ADDRESS, BYTES, CHECKSUM


def split_reads(reads: Ints2, ranges: Ints2, rows: Ints):
    """For ranges that were cut out of these rows: a read for each, and its piece's extent."""
    split: Ints2 = new_table(len(rows), READ_COLUMNS)
    pieces: Ints2 = new_table(len(rows), 2)
    for place in range(len(rows)):
        for column in range(READ_COLUMNS):
            is_cut = column < ranges.shape[1]
            split[place, column] = ranges[place, column] if is_cut else reads[rows[place], column]
        pieces[place, 0], pieces[place, 1] = split[place, PIECE_OFFSET], split[place, PIECE_LENGTH]
    return split.base, pieces.base


def length_of(ranges: Ints2, rows: Ints):
    total: i64 = 0
    for place in range(len(rows)):
        total += ranges[rows[place], LENGTH]
    return total


def spans_of(wanted: Ints2, places: Ints2):
    """The (address, length) of what is to be read, and their total length."""
    spans: Ints2 = new_table(len(wanted), 2)
    count: i64 = 0
    total: i64 = 0
    for row in range(len(wanted)):
        if places[row, ADDRESS] > 0:
            spans[count, 0], spans[count, 1] = places[row, ADDRESS], wanted[row, BYTES]
            count += 1
            total += wanted[row, BYTES]
    return spans.base[:count], total


def copy_checked(landed: i64, places: Ints2, ranges: Ints2, rows: Ints, base: i64, crc: i64):
    """Copy the spans, which landed end to end, to their targets. Returns the rows not filled."""
    missing: Ints = new_ints(len(rows))
    count: i64 = 0
    with nogil:
        for place in range(len(rows)):
            row = rows[place]
            target, length = base + ranges[row, TARGET], ranges[row, LENGTH]
            if places[place, ADDRESS] > 0:
                copy_bytes(target, landed, length)
                landed += length
                if cast(u32, call_c(crc, 0, target, length)) == places[place, CHECKSUM]:
                    continue
            missing[count] = row
            count += 1
    return missing.base[:count]


def copy_own(addresses: Ints, ranges: Ints2, rows: Ints, base: i64):
    """As `copy_checked`, from this process's own memory, which needs no check."""
    missing: Ints = new_ints(len(rows))
    count: i64 = 0
    with nogil:
        for place in range(len(rows)):
            row = rows[place]
            if addresses[place]:
                copy_bytes(base + ranges[row, TARGET], addresses[place], ranges[row, LENGTH])
            else:
                missing[count] = row
                count += 1
    return missing.base[:count]
