"""Where each chunk's stored bytes come from: storage, by way of the host or not, or the cache."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from damacy.agent.backend import BLOB, LENGTH, OFFSET
from damacy.agent.cache import CLAIMED, HIT, MISS, ROOM, Found
from damacy.agent.compiled import Flags, Ints, Ints2, brief, inlined
from damacy.formats.metadata import Compression
from damacy.plan import blosc
from damacy.plan.tables import Array, Chunk, Chunks, Codec, Plan, Route


class Way(IntEnum):
    STAGING = 0  # read into the wave's host buffer
    DIRECT = 1  # read into that buffer's twin on the GPU
    CACHED = 2  # it is in the host cache
    ADMITTED = 3  # all of it is read into the host cache


class Supply(NamedTuple):
    way: Ints  # of each chunk
    home: Ints  # its address in the host cache
    decoded_home: Ints  # its address in the cache of decoded chunks
    file_bytes: Ints  # of each file, if any may be read DIRECT


# Columns of a table of framed ranges, whose headers the host must see.
FRAMED_START, FRAMED_BYTES, FRAMED_IS_BLOSC = range(3)


@inlined
def pieces_of(chunks: Chunks) -> Ints2:
    """For `Cache.look_up`, with no ROOM yet."""
    pieces = np.zeros((len(chunks), 4), np.int64)
    for row, chunk in enumerate(chunks):
        piece = pieces[row]
        piece[BLOB], piece[OFFSET], piece[LENGTH] = chunk.file, chunk.offset, chunk.nbytes
    return pieces


@brief
def stored_pieces(chunks: Chunks, decoded: Found) -> Ints2:
    """What is or will be held `decoded` need not be held twice."""
    pieces = pieces_of(chunks)
    for row, chunk in enumerate(chunks):
        if chunk.n_ranges and (not len(decoded.state) or decoded.state[row] == MISS):
            pieces[row, ROOM] = chunk.nbytes
    return pieces


@inlined
def _needs_only_headers_on_host(array: Array, chunk: Chunk) -> bool:
    """Checksums of stored bytes are verified there, and deflate streams are aligned there."""
    if chunk.route == Route.BLOSC_BLOCKS:
        return blosc.field(chunk.layout, blosc.CODEC) != Codec.DEFLATE
    if chunk.route == Route.WHOLE and not array.crc32c:
        return bool(array.compression <= Compression.LZ4.value)
    return bool(chunk.route == Route.RAW_RUNS)


@brief
def choose_ways(plan: Plan, direct: Flags, cached: Found) -> Ints:
    """`direct` is by array. `cached` has no rows if there is no cache."""
    ways = np.zeros(len(plan.chunks), np.int64)
    for row, chunk in enumerate(plan.chunks):
        if len(cached.state) and cached.state[row] == HIT:
            ways[row] = Way.CACHED.value
        elif len(cached.state) and cached.state[row] == CLAIMED:
            ways[row] = Way.ADMITTED.value
        elif direct[chunk.array] and _needs_only_headers_on_host(plan.arrays[chunk.array], chunk):
            ways[row] = Way.DIRECT.value
    return ways


@brief
def cached_bytes(plan: Plan, supply: Supply, first: int, stop: int) -> int:
    total = 0
    for row in range(first, stop):
        total += plan.chunks[row].fetched_bytes if supply.way[row] == Way.CACHED else 0
    return total


@brief
def framed_ranges(plan: Plan, supply: Supply, first: int, stop: int, safe_zstd: bool) -> Ints2:
    """The ranges of these chunks that went straight to the GPU, but whose headers we read."""
    last = plan.chunks[stop - 1]
    rows = last.first_range + last.n_ranges - plan.chunks[first].first_range
    table, count = np.empty((rows, 3), np.int64), 0
    for row in range(first, stop):
        chunk = plan.chunks[row]
        unread = safe_zstd and plan.arrays[chunk.array].compression == Compression.ZSTD
        if supply.way[row] == Way.DIRECT and chunk.route != Route.RAW_RUNS and not unread:
            for span in plan.ranges[chunk.first_range : chunk.first_range + chunk.n_ranges]:
                table[count, FRAMED_START], table[count, FRAMED_BYTES] = span.staged, span.nbytes
                table[count, FRAMED_IS_BLOSC] = chunk.route == Route.BLOSC_BLOCKS
                count += 1
    return table[:count]


@inlined
def host_base(supply: Supply, row: int, chunk: Chunk, offset: int, staged: int, wave: int) -> int:
    """The address that a range's offset in the wave counts from, when the host reads it."""
    if supply.way[row] < Way.CACHED:
        return wave
    return int(supply.home[row] + offset - chunk.offset - staged)
