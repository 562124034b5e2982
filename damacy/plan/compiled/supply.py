"""Chooses the `ByteSource` of each chunk's stored bytes."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cfunc, nogil, pointer
from cython.cimports.damacy.agent.arrays import Flags, Ints, Ints2, i64, new_ints, new_table
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.agent.cache import CLAIMED, HIT, MISS, ROOM
from cython.cimports.damacy.formats.metadata import Compression
from cython.cimports.damacy.plan.supply import (
    FRAMED_BYTES,
    FRAMED_IS_BLOSC,
    FRAMED_START,
    ByteSource,
)
from cython.cimports.damacy.plan.tables import Array, Chunk, Route

if not cython.compiled:
    from .views import PlanView


@cfunc
def pieces_of(chunks: Chunk[::1]):
    """For `Cache.look_up`, with no ROOM yet."""
    pieces: Ints2 = new_table(len(chunks), 4)
    for row in range(len(chunks)):
        pieces[row, BLOB], pieces[row, OFFSET] = chunks[row].file, chunks[row].offset
        pieces[row, LENGTH] = chunks[row].nbytes
    return pieces.base


def stored_pieces(chunks: Chunk[::1], decoded):
    """What is or will be held `decoded` need not be held twice."""
    state: Ints = decoded.state
    pieces: Ints2 = pieces_of(chunks)
    for row in range(len(chunks)):
        chunk = ref(chunks[row])
        if chunk.n_ranges and (not len(state) or state[row] == MISS):
            pieces[row, ROOM] = chunk.nbytes
    return pieces.base


@cfunc
@nogil
def _needs_only_headers_on_host(array: pointer[Array], chunk: pointer[Chunk]) -> bint:
    """Checksums of stored bytes are verified there."""
    if chunk.route == Route.WHOLE and array.crc32c == 0:
        return array.compression <= Compression.ZLIB
    return chunk.route in (Route.RAW_RUNS, Route.BLOSC_BLOCKS)


def choose_ways(plan, direct: Flags, cached):
    """`direct` is by array. `cached` has no rows if there is no cache."""
    arrays: Array[::1] = plan.arrays
    chunks: Chunk[::1] = plan.chunks
    state: Ints = cached.state
    ways: Ints = new_ints(len(chunks))
    for row in range(len(chunks)):
        chunk = ref(chunks[row])
        if len(state) and state[row] == HIT:
            ways[row] = ByteSource.CACHED
        elif len(state) and state[row] == CLAIMED:
            ways[row] = ByteSource.ADMITTED
        elif direct[chunk.array] and _needs_only_headers_on_host(ref(arrays[chunk.array]), chunk):
            ways[row] = ByteSource.DIRECT
    return ways.base


def cached_bytes(plan, supply, first: i64, stop: i64):
    chunks: Chunk[::1] = plan.chunks
    way: Ints = supply.way
    total: i64 = 0
    for row in range(first, stop):
        total += chunks[row].fetched_bytes if way[row] == ByteSource.CACHED else 0
    return total


def framed_ranges(tables, supply, first: i64, stop: i64, safe_zstd: bint):
    """The ranges of these chunks that went straight to the GPU, but whose headers we read."""
    plan = PlanView(*tables)
    way: Ints = supply.way
    last = ref(plan.chunks[stop - 1])
    rows = last.first_range + last.n_ranges - plan.chunks[first].first_range
    table: Ints2 = np.empty((rows, 3), np.int64)
    count: i64 = 0
    for row in range(first, stop):
        chunk = ref(plan.chunks[row])
        unread: bint = safe_zstd and plan.arrays[chunk.array].compression == Compression.ZSTD
        if way[row] == ByteSource.DIRECT and chunk.route != Route.RAW_RUNS and not unread:
            for i in range(chunk.n_ranges):
                span = ref(plan.ranges[chunk.first_range + i])
                table[count, FRAMED_START], table[count, FRAMED_BYTES] = span.staged, span.nbytes
                table[count, FRAMED_IS_BLOSC] = chunk.route == Route.BLOSC_BLOCKS
                count += 1
    return table.base[:count]


def whole_chunks(chunks: Chunk[::1], rows: Ints):
    """The offset and length of each."""
    wholes: Ints2 = new_table(len(rows), 2)
    for number in range(len(rows)):
        chunk = ref(chunks[rows[number]])
        wholes[number, 0], wholes[number, 1] = chunk.offset, chunk.nbytes
    return wholes.base


def unmerged_reads(tables, way: Ints, first: i64, stop: i64, start: i64, files: i64):
    """A read for each staged range; the chunk that each is part of; and each file's array."""
    plan = PlanView(*tables)
    most: i64 = 0
    for row in range(first, stop):
        most += plan.chunks[row].n_ranges
    reads: Ints2 = np.empty((most, 4), np.int64)
    wholes: Ints2 = np.empty((most, 2), np.int64)
    arrays: Ints = new_ints(files)
    count: i64 = 0
    for row in range(first, stop):
        chunk = ref(plan.chunks[row])
        if way[row] != ByteSource.STAGING:
            continue
        for i in range(chunk.n_ranges):
            span = ref(plan.ranges[chunk.first_range + i])
            arrays[chunk.file] = chunk.array
            reads[count, BLOB], reads[count, OFFSET] = chunk.file, span.offset
            reads[count, LENGTH], reads[count, TARGET] = span.nbytes, start + span.staged
            wholes[count, 0], wholes[count, 1] = chunk.offset, chunk.nbytes
            count += 1
    return reads.base[:count], wholes.base[:count], arrays.base
