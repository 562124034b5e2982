"""Lists a batch's chunks as pieces for the chunk store."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cast, cfunc, nogil, pointer
from cython.cimports.damacy.agent.arrays import (
    FEW_LIGHT_ROWS,
    Flags,
    Ints,
    Ints2,
    call_c,
    i64,
    leave_gil_if,
    new_ints,
    new_table,
    retake_gil,
    u32,
)
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET
from cython.cimports.damacy.agent.cache import MISS, ROOM
from cython.cimports.damacy.agent.chunks.pieces import (
    DIRECT,
    FIRST_PART,
    MAX_GAP,
    N_PARTS,
    PIECE_COLUMNS,
    PIECE_LENGTH,
    PIECE_OFFSET,
    READ_COLUMNS,
)
from cython.cimports.damacy.formats.metadata import Compression
from cython.cimports.damacy.plan.tables import Array, Chunk, Route
from cython.cimports.damacy.plan.waves import FRAMED_ADDRESS, FRAMED_BYTES, FRAMED_IS_BLOSC

if not cython.compiled:
    from .blosc import stored_block_bytes
    from .views import PlanView


@cfunc
@nogil
def _needs_only_headers_on_host(array: pointer[Array], chunk: pointer[Chunk]) -> bint:
    """Checksums of stored bytes are verified there."""
    if chunk.host_bytes:
        return False
    if chunk.route == Route.WHOLE and array.crc32c == 0:
        return array.compression != Compression.BLOSC
    return chunk.route in (Route.RAW_RUNS, Route.BLOSC_BLOCKS)


def list_pieces(tables, direct: Flags, decoded: Ints):
    """A piece for each chunk. `direct` is by array.

    `decoded` has each chunk's state in the cache of decoded chunks, if there is one. What is or
    will be held there need not be held twice.
    """
    plan = PlanView(*tables)
    pieces: Ints2 = np.empty((plan.n_chunks, PIECE_COLUMNS), np.int64)
    left = leave_gil_if(plan.n_chunks >= FEW_LIGHT_ROWS)
    for row in range(plan.n_chunks):
        chunk, piece = ref(plan.chunks[row]), ref(pieces[row, 0])
        array = ref(plan.arrays[chunk.array])
        piece[BLOB], piece[OFFSET], piece[LENGTH] = chunk.file, chunk.offset, chunk.nbytes
        is_wanted: bint = chunk.n_ranges != 0 and (len(decoded) == 0 or decoded[row] == MISS)
        piece[ROOM] = chunk.nbytes if is_wanted else 0
        piece[FIRST_PART], piece[N_PARTS] = chunk.first_range, chunk.n_ranges
        piece[DIRECT] = direct[chunk.array] and _needs_only_headers_on_host(array, chunk)
        piece[MAX_GAP] = array.request_bytes
    retake_gil(left)
    return pieces.base


def header_reads(chunks: Chunk[::1], rows: Ints, ranges: Ints2):
    """These ranges, one in each of the chunks in `rows`, as the chunk store's tiers take them."""
    reads: Ints2 = new_table(len(rows), READ_COLUMNS)
    for number in range(len(rows)):
        for column in range(ranges.shape[1]):
            reads[number, column] = ranges[number, column]
        chunk = ref(chunks[rows[number]])
        reads[number, PIECE_OFFSET], reads[number, PIECE_LENGTH] = chunk.offset, chunk.nbytes
    return reads.base


def framed_ranges(tables, first: i64, stop: i64, safe_zstd: bint):
    """The streams and blosc blocks that went straight to the GPU, but whose headers we read."""
    plan = PlanView(*tables)
    rows: i64 = 0
    for row in range(first, stop):
        rows += max(plan.chunks[row].n_blocks, plan.chunks[row].n_ranges)
    table: Ints2 = np.empty((rows, 3), np.int64)
    count: i64 = 0
    for row in range(first, stop):
        chunk = ref(plan.chunks[row])
        unread: bint = safe_zstd and plan.arrays[chunk.array].compression == Compression.ZSTD
        if chunk.route == Route.RAW_RUNS or unread:
            continue
        for i in range(chunk.n_ranges):
            span = ref(plan.ranges[chunk.first_range + i])
            is_blosc: bint = chunk.route == Route.BLOSC_BLOCKS
            block, at = span.block, span.address
            while span.gpu_address and at < span.address + span.nbytes:
                nbytes = stored_block_bytes(chunk.layout, block) if is_blosc else span.nbytes
                table[count, FRAMED_ADDRESS], table[count, FRAMED_BYTES] = at, nbytes
                table[count, FRAMED_IS_BLOSC] = is_blosc
                block, at, count = block + 1, at + nbytes, count + 1
    return table.base[:count]


def check_crc32(tables, first: i64, stop: i64, expected: Ints, extend: i64):
    """Of the chunks that were fetched whole; `expected` is by file, and -1 for none.

    Returns the files that match, and the first row that does not, or -1.
    """
    plan = PlanView(*tables)
    matching: Ints = new_ints(stop - first)
    count: i64 = 0
    bad: i64 = -1
    with nogil:
        for row in range(first, stop):
            chunk = ref(plan.chunks[row])
            is_whole: bint = chunk.n_ranges == 1 and chunk.fetched_bytes == chunk.nbytes
            if not is_whole or expected[chunk.file] < 0:
                continue
            start = plan.ranges[chunk.first_range].address
            if cast(u32, call_c(extend, 0, start, chunk.nbytes)) != expected[chunk.file]:
                bad = row
                break
            matching[count] = chunk.file
            count += 1
    return matching.base[:count], bad
