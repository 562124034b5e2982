"""Lays the parts of pieces out in the ring, and merges their reads. See chunks/pieces.py."""

import numpy as np
from cython import address as ref
from cython import bint, cfunc, declare, nogil, pointer, struct
from cython.cimports.damacy.agent.arrays import (
    FEW_LIGHT_ROWS,
    Ints,
    Ints2,
    i64,
    leave_gil_if,
    new_ints,
    new_table,
    retake_gil,
    round_up,
)
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.agent.cache import CLAIMED, HIT
from cython.cimports.damacy.agent.chunks.pieces import (
    DIRECT,
    DIRECT_ALIGNMENT,
    FIRST_PART,
    GAP,
    MAX_GAP,
    N_PARTS,
    PART_ADDRESS,
    PART_GPU_ADDRESS,
    PART_LENGTH,
    PART_OFFSET,
    PART_RUN,
    PIECE_LENGTH,
    PIECE_OFFSET,
    READ_ALIGNMENT,
    READ_COLUMNS,
)

_RUN_OF_MEMORY_TIER = declare(i64, 1)  # that of a lease is its address

# The end of what is laid out: in the lease, and of the last part in its blob. `gap` is that part's.
Cursor = struct(used=i64, blob=i64, stop=i64, is_direct=bint, gap=i64)


@cfunc
@nogil
def _place(at: pointer[Cursor], piece: pointer[i64], part: pointer[i64], is_direct: bint) -> i64:
    """A part lies as far behind the last as it does in their blob, if one request may read both."""
    gap: i64 = part[PART_OFFSET] - at.stop
    target: i64 = at.used + gap
    if at.blob != piece[BLOB] or at.is_direct != is_direct or not 0 <= gap <= piece[MAX_GAP]:
        gap, target = 0, round_up(at.used, READ_ALIGNMENT)
        if is_direct:
            target = round_up(target, DIRECT_ALIGNMENT) + part[PART_OFFSET] % DIRECT_ALIGNMENT
    at.used, at.stop = target + part[PART_LENGTH], part[PART_OFFSET] + part[PART_LENGTH]
    at.blob, at.is_direct, at.gap = piece[BLOB], is_direct, gap
    return target


def count_pieces(table: Ints2, parts: Ints2, first: i64, usual: i64, most: i64, direct: bint):
    """The end of all from `first` on, if they fit `most` bytes; else of those that fit `usual`.

    It is never less than one piece.
    """
    left = leave_gil_if(len(parts) - table[first, FIRST_PART] >= FEW_LIGHT_ROWS)
    stop: i64 = _count_pieces(table, parts, first, usual, most, direct)
    retake_gil(left)
    return stop


@cfunc
@nogil
def _count_pieces(
    table: Ints2, parts: Ints2, first: i64, usual: i64, most: i64, direct: bint
) -> i64:
    at = Cursor(0, -1, 0, False, 0)
    stop: i64 = first + 1
    for row in range(first, len(table)):
        piece = ref(table[row, 0])
        for number in range(piece[FIRST_PART], piece[FIRST_PART] + piece[N_PARTS]):
            _place(ref(at), piece, ref(parts[number, 0]), direct and piece[DIRECT] != 0)
        if at.used > most:
            return stop
        if at.used <= usual:
            stop = row + 1
    return len(table)


def lay_out(table: Ints2, parts: Ints2, first: i64, stop: i64, homes: Ints, direct: bint):
    """Place the parts of the pieces that have no home in a lease, as if it began at 0.

    Returns its size, and the reads into host memory and into GPU memory. `homes` may be empty.
    """
    most: i64 = table[stop - 1, FIRST_PART] + table[stop - 1, N_PARTS] - table[first, FIRST_PART]
    to_host: Ints2 = np.empty((most, READ_COLUMNS), np.int64)
    to_gpu: Ints2 = np.empty((most if direct else 0, READ_COLUMNS), np.int64)
    at = Cursor(0, -1, 0, False, 0)
    n_host: i64 = 0
    n_gpu: i64 = 0
    left = leave_gil_if(most >= FEW_LIGHT_ROWS)
    for row in range(first, stop):
        if len(homes) and homes[row - first]:
            continue
        piece = ref(table[row, 0])
        is_direct: bint = direct and piece[DIRECT] != 0
        for number in range(piece[FIRST_PART], piece[FIRST_PART] + piece[N_PARTS]):
            part = ref(parts[number, 0])
            part[PART_ADDRESS] = _place(ref(at), piece, part, is_direct)
            part[PART_GPU_ADDRESS] = is_direct
            if not part[PART_LENGTH]:
                continue
            read = ref(to_gpu[n_gpu, 0]) if is_direct else ref(to_host[n_host, 0])
            n_gpu, n_host = n_gpu + is_direct, n_host + (not is_direct)
            read[BLOB], read[OFFSET] = piece[BLOB], part[PART_OFFSET]
            read[LENGTH], read[TARGET], read[GAP] = part[PART_LENGTH], part[PART_ADDRESS], at.gap
            read[PIECE_OFFSET], read[PIECE_LENGTH] = piece[OFFSET], piece[LENGTH]
    retake_gil(left)
    nbytes: i64 = max(at.used, 1 if at.blob >= 0 else 0)  # an empty part has an address too
    return nbytes, to_host.base[:n_host], to_gpu.base[:n_gpu]


def give_addresses(
    table: Ints2,
    parts: Ints2,
    first: i64,
    stop: i64,
    homes: Ints,
    is_hit: Ints,
    address: i64,
    gpu_address: i64,
    start: i64,
    to_host: Ints2,
    to_gpu: Ints2,
):
    """After `lay_out`, once the lease is known: its two addresses, and its `start` in its region.

    Returns the bytes of the parts that are hits.
    """
    hit_bytes: i64 = 0
    left = leave_gil_if(len(to_host) >= FEW_LIGHT_ROWS)
    for row in range(first, stop):
        piece = ref(table[row, 0])
        home: i64 = homes[row - first] if len(homes) else 0
        for number in range(piece[FIRST_PART], piece[FIRST_PART] + piece[N_PARTS]):
            part = ref(parts[number, 0])
            if home:
                part[PART_ADDRESS] = home + part[PART_OFFSET] - piece[OFFSET]
                part[PART_GPU_ADDRESS], part[PART_RUN] = 0, _RUN_OF_MEMORY_TIER
                hit_bytes += part[PART_LENGTH] if is_hit[row - first] else 0
                continue
            part[PART_RUN] = gpu_address if part[PART_GPU_ADDRESS] else address
            if part[PART_GPU_ADDRESS]:
                part[PART_GPU_ADDRESS] = gpu_address + part[PART_ADDRESS]
            part[PART_ADDRESS] += address
    for row in range(len(to_host)):
        to_host[row, TARGET] += start
    for row in range(len(to_gpu)):
        to_gpu[row, TARGET] += start
    retake_gil(left)
    return hit_bytes


def whole_reads(table: Ints2, rows: Ints, addresses: Ints, base: i64):
    """A read for each of these pieces, to `addresses[row]` in the region that starts at `base`."""
    reads: Ints2 = new_table(len(rows), READ_COLUMNS)
    for number in range(len(rows)):
        piece, read = ref(table[rows[number], 0]), ref(reads[number, 0])
        read[BLOB], read[TARGET] = piece[BLOB], addresses[rows[number]] - base
        read[OFFSET] = read[PIECE_OFFSET] = piece[OFFSET]
        read[LENGTH] = read[PIECE_LENGTH] = piece[LENGTH]
    return reads.base


def sort_found(state: Ints, address: Ints):
    """Of a cache's lookup: the addresses that may be used, which are hits, and the rows claimed."""
    homes: Ints = new_ints(len(state))
    is_hit: Ints = new_ints(len(state))
    claimed: Ints = new_ints(len(state))
    count: i64 = 0
    for row in range(len(state)):
        is_hit[row] = state[row] == HIT
        homes[row] = address[row] if state[row] in (HIT, CLAIMED) else 0
        if state[row] == CLAIMED:
            claimed[count] = row
            count += 1
    return homes.base, is_hit.base, claimed.base[:count]


def merge_reads(reads: Ints2, longest: i64):
    """Join rows that are only their gap apart, in the blob and in the region.

    Returns the ranges, and the first row of each, followed by the number of rows.
    """
    ranges: Ints2 = np.empty((len(reads), 4), np.int64)
    firsts: Ints = np.empty(len(reads) + 1, np.int64)
    count: i64 = 0
    left = leave_gil_if(len(reads) >= FEW_LIGHT_ROWS)
    for row in range(len(reads)):
        read, last = ref(reads[row, 0]), ref(ranges[max(count - 1, 0), 0])
        if count and last[BLOB] == read[BLOB]:
            ahead: i64 = last[LENGTH] + read[GAP]
            if (
                read[OFFSET] - last[OFFSET] == ahead
                and read[TARGET] - last[TARGET] == ahead
                and ahead + read[LENGTH] <= longest
            ):
                last[LENGTH] = ahead + read[LENGTH]
                continue
        for column in range(4):
            ranges[count, column] = read[column]
        firsts[count] = row
        count += 1
    retake_gil(left)
    firsts[count] = len(reads)
    return ranges.base[:count], firsts.base[: count + 1]


def align_direct_reads(ranges: Ints2, sizes: Ints):
    """Round each out to whole pages, within its blob. `lay_out` has left the room."""
    for row in range(len(ranges)):
        read = ref(ranges[row, 0])
        head = read[OFFSET] % DIRECT_ALIGNMENT
        stop = read[OFFSET] + read[LENGTH]
        stop = max(stop, min(round_up(stop, DIRECT_ALIGNMENT), sizes[read[BLOB]]))
        read[OFFSET], read[TARGET] = read[OFFSET] - head, read[TARGET] - head
        read[LENGTH] = stop - read[OFFSET]
