"""Checks the header and block table of a Blosc 1 frame, and keeps them as a layout."""

import cython
from cython import bint, cast, cfunc, nogil, pointer, sizeof
from cython.cimports.damacy.agent.arrays import byte_at, i32, i64, uint32_at
from cython.cimports.damacy.plan.blosc import (
    BIT_SHUFFLE,
    BLOCK_BYTES,
    BLOSCLZ_FORMAT,
    BYTE_SHUFFLE,
    CODEC,
    COMPRESSED,
    HEADER_BYTES,
    IRREGULAR,
    KIND,
    LAYOUT_FIELDS,
    LZ4_FORMAT,
    MAX_SPLITS,
    MEMCPY,
    MIN_SPLIT_BYTES,
    N_BLOCKS,
    NO_SPLIT,
    RESERVED,
    SHUFFLE,
    SNAPPY_FORMAT,
    SPLITS,
    STORED,
    TYPESIZE,
    ZLIB_FORMAT,
    ZSTD_FORMAT,
)
from cython.cimports.damacy.plan.tables import Codec, Shuffle
from cython.cimports.libc.stdint import INT32_MAX
from cython.cimports.libc.stdlib import free, malloc

if not cython.compiled:
    from .sorting import Keyed, sort_by_key


@cfunc
@nogil
def max_streams(chunk_bytes: i64) -> i64:
    """Of a regular frame. Bounding it lets one read fetch any header, and tables be reserved."""
    return chunk_bytes // 2048 + 64


@cfunc
@nogil
def max_header_bytes(chunk_bytes: i64) -> i64:
    return HEADER_BYTES + 4 * max_streams(chunk_bytes)


@cfunc
@nogil
def layout_field(layout: i64, name: i64) -> i64:
    return cast(pointer[i32], layout)[name]


@cfunc
@nogil
def block_span(layout: i64, block: i64) -> tuple[i64, i64]:
    start: i64 = LAYOUT_FIELDS + 2 * block
    return layout_field(layout, start), layout_field(layout, start + 1)


@cfunc
@nogil
def stored_block_bytes(layout: i64, block: i64) -> i64:
    start, stop = block_span(layout, block)
    return stop - start


@cfunc
@nogil
def _find_stops(layout: i64, n_blocks: i64, frame_bytes: i64) -> bint:
    """A block ends where the next one in the frame starts; threaded writers store them unsorted.

    False if there is no memory to sort them in.
    """
    spans = cast(pointer[i32], layout) + LAYOUT_FIELDS
    ordered: bint = True
    for block in range(n_blocks):
        spans[2 * block + 1] = spans[2 * block + 2] if block + 1 < n_blocks else frame_bytes
        ordered &= spans[2 * block] < spans[2 * block + 1]
    if ordered:
        return True
    room = cast(pointer[Keyed], malloc(2 * n_blocks * sizeof(Keyed)))
    if not room:
        return False
    for block in range(n_blocks):
        room[block] = Keyed(spans[2 * block], block)
    starts = sort_by_key(room, n_blocks)
    for rank in range(n_blocks):
        last: bint = rank + 1 == n_blocks
        spans[2 * starts[rank].row + 1] = frame_bytes if last else starts[rank + 1].key
    free(room)
    return True


@cfunc
@nogil
def _codec_of(family: i64) -> i64:
    if family in (ZSTD_FORMAT, ZLIB_FORMAT):
        return Codec.ZSTD if family == ZSTD_FORMAT else Codec.ZLIB
    if family in (LZ4_FORMAT, BLOSCLZ_FORMAT):
        return Codec.LZ4 if family == LZ4_FORMAT else Codec.BLOSCLZ
    return Codec.SNAPPY if family == SNAPPY_FORMAT else -1


@cfunc
@nogil
def read_layout(header: i64, stored_bytes: i64, chunk_bytes: i64, layout: i64) -> i64:
    """Parse the first `max_header_bytes` of a chunk. Returns the words of `layout` used."""
    out = cast(pointer[i32], layout)
    out[KIND] = IRREGULAR
    if stored_bytes < HEADER_BYTES or byte_at(header) != 2:
        return 1
    flags, typesize = byte_at(header + 2), byte_at(header + 3)
    block_bytes, frame_bytes = uint32_at(header + 8), uint32_at(header + 12)
    if uint32_at(header + 4) != chunk_bytes or frame_bytes > min(stored_bytes, INT32_MAX):
        return 1
    if flags & RESERVED or typesize == 0 or not 0 < block_bytes <= chunk_bytes:
        return 1
    if flags & MEMCPY:
        if frame_bytes == HEADER_BYTES + chunk_bytes:
            out[KIND] = STORED
        return 1

    codec = _codec_of(flags >> 5)
    if byte_at(header + 1) != 1 or codec < 0:
        return 1
    splits: i64 = 1
    if not flags & NO_SPLIT and typesize <= MAX_SPLITS:
        splits = typesize if block_bytes // typesize >= MIN_SPLIT_BYTES else 1
    n_blocks = (chunk_bytes + block_bytes - 1) // block_bytes
    table_stop = HEADER_BYTES + 4 * n_blocks
    if block_bytes % splits or n_blocks * splits > max_streams(chunk_bytes):
        return 1
    if table_stop > frame_bytes:
        return 1

    for block in range(n_blocks):
        start = uint32_at(header + HEADER_BYTES + 4 * block)
        if not table_stop <= start < frame_bytes:
            return 1
        out[LAYOUT_FIELDS + 2 * block] = start
    if not _find_stops(layout, n_blocks, frame_bytes):
        return 1
    for block in range(n_blocks):
        start, stop = block_span(layout, block)
        if stop - start <= 4:
            return 1

    out[CODEC] = codec
    out[SHUFFLE] = Shuffle.BIT if flags & BIT_SHUFFLE else Shuffle.NONE
    if flags & BYTE_SHUFFLE and typesize > 1:
        out[SHUFFLE] = Shuffle.BYTE
    out[KIND], out[TYPESIZE], out[BLOCK_BYTES] = COMPRESSED, typesize, block_bytes
    out[SPLITS], out[N_BLOCKS] = splits, n_blocks
    return LAYOUT_FIELDS + 2 * n_blocks
