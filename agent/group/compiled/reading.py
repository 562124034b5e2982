"""A reader's loops: what it asks of peers, and what it does with the bytes."""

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
from cython.cimports.damacy.agent.backend import LENGTH, OFFSET, TARGET
from cython.cimports.damacy.agent.chunks.pieces import GAP, READ_COLUMNS
from cython.cimports.damacy.agent.group.messages import ADDRESS, CHECKSUM, MAX_WANTED_BYTES


def split_reads(reads: Ints2):
    """Cut rows that are longer than a request, and drop empty ones. Also the old row of each."""
    count: i64 = 0
    for row in range(len(reads)):
        count += (reads[row, LENGTH] + MAX_WANTED_BYTES - 1) // MAX_WANTED_BYTES
    table: Ints2 = new_table(count, READ_COLUMNS)
    rows: Ints = new_ints(count)
    count = 0
    for row in range(len(reads)):
        done: i64 = 0
        while done < reads[row, LENGTH]:
            for column in range(READ_COLUMNS):
                table[count, column] = reads[row, column]
            table[count, OFFSET] += done
            table[count, TARGET] += done
            table[count, LENGTH] = min(reads[row, LENGTH] - done, MAX_WANTED_BYTES)
            table[count, GAP] = 0 if done else reads[row, GAP]
            rows[count] = row
            done += MAX_WANTED_BYTES
            count += 1
    return table.base, rows.base


def length_of(ranges: Ints2, rows: Ints):
    total: i64 = 0
    for place in range(len(rows)):
        total += ranges[rows[place], LENGTH]
    return total


def spans_of(places: Ints2, ranges: Ints2, rows: Ints, base: i64):
    """The (address, length, target) of what is to be read, and their total length.

    With a `base` of 0, the targets lie end to end from 0.
    """
    spans: Ints2 = new_table(len(rows), 3)
    count: i64 = 0
    total: i64 = 0
    for place in range(len(rows)):
        if places[place, ADDRESS] > 0:
            row = rows[place]
            spans[count, 0], spans[count, 1] = places[place, ADDRESS], ranges[row, LENGTH]
            spans[count, 2] = base + ranges[row, TARGET] if base else total
            count += 1
            total += ranges[row, LENGTH]
    return spans.base[:count], total


def copy_checked(landed: i64, places: Ints2, ranges: Ints2, rows: Ints, base: i64, crc: i64):
    """As `checksums.unpack`."""
    missing: Ints = new_ints(len(rows))
    count: i64 = 0
    with nogil:
        for place in range(len(rows)):
            row = rows[place]
            target, length = base + ranges[row, TARGET], ranges[row, LENGTH]
            if places[place, ADDRESS] > 0:
                if landed:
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
