"""Turns fetched chunks into a device's work: streams to decode, and where each block ends up."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from damacy.agent.compiled import (
    Flags,
    Ints,
    Sized,
    as_int,
    call_c,
    compiled,
    helper,
    inlined,
    lean,
    prefetch,
    round_up,
    uint32_at,
)
from damacy.formats.metadata import Compression
from damacy.plan import blosc, frames
from damacy.plan.ranges import mark_blosc_blocks, new_marks
from damacy.plan.supply import Supply, host_base
from damacy.plan.tables import (
    ALIGN,
    Checksum,
    Chunk,
    Codec,
    Limits,
    Plan,
    Route,
    Shuffle,
    Source,
    Space,
    Stream,
    Usage,
    Work,
)

_CRC32C_BYTES = 4
_AHEAD = 2  # chunks


class Filling(NamedTuple):
    """A wave's tables while they are written."""

    work: Work
    usage: Usage  # the rows and bytes filled so far
    staged: int  # address of the wave's buffer
    supply: Supply


@inlined
def _base(out: Filling, plan: Plan, row: int, span: Any) -> int:
    return host_base(out.supply, row, plan.chunks[row], span.offset, span.staged, out.staged)


@compiled
def first_bad_crc32c(
    out: Filling, plan: Plan, first: int, stop: int, step: int, extend: int
) -> int:
    """Among every `step`-th chunk; -1 if all are sound. The host's codecs check their own."""
    for row in range(first, stop, step):
        chunk = plan.chunks[row]
        if chunk.route == Route.WHOLE and plan.arrays[chunk.array].crc32c:
            span = plan.ranges[chunk.first_range]
            start, nbytes = _base(out, plan, row, span) + span.staged, chunk.nbytes - _CRC32C_BYTES
            if nbytes < 0:
                return row
            if call_c(extend, (0, start, nbytes)) & 0xFFFFFFFF != uint32_at(start + nbytes):
                return row
    return -1


@inlined
def _new_stream(
    out: Filling, source: Source, codec: int, start: int, stored: int, nbytes: int
) -> Stream:
    """The chunk's next stream. Its output follows that of the one before."""
    stream = out.work.streams[source.first_stream + source.n_streams]
    stream.chunk, stream.codec = out.usage[0].chunks, codec
    stream.source, stream.source_bytes = start, stored
    stream.target, stream.target_bytes = source.decoded_start + source.decoded_bytes, nbytes
    stream.checksum, stream.checksum_value = Checksum.NONE.value, 0
    stream.size_unread = 0
    source.n_streams += 1
    source.decoded_bytes += nbytes
    return stream


@lean
def _set_blocks(
    out: Filling, source: Source, space: int, block_bytes: int, first: int, stop: int
) -> None:
    source.space, source.block_bytes = space, block_bytes
    source.first_block, source.stop_block = first, stop
    source.block_base = out.usage[0].blocks - first
    for block in range(first, stop):
        out.work.blocks[source.block_base + block] = -1


@lean
def _set_one_block(out: Filling, source: Source, space: int, offset: int) -> None:
    _set_blocks(out, source, space, source.nbytes, 0, 1)
    out.work.blocks[source.block_base] = offset


@lean
def _add_raw_runs(out: Filling, source: Source, plan: Plan, chunk: Chunk) -> None:
    first, size = plan.ranges[chunk.first_range].block, chunk.block_bytes
    _set_blocks(out, source, Space.STAGED.value, size, first, first + chunk.n_blocks)
    for row in range(chunk.first_range, chunk.first_range + chunk.n_ranges):
        run = plan.ranges[row]
        for i in range((run.nbytes + size - 1) // size):
            out.work.blocks[source.block_base + run.block + i] = run.staged + i * size


@lean
def _start_blosc(out: Filling, source: Source, layout: int, first: int, stop: int) -> None:
    block_bytes = blosc.field(layout, blosc.BLOCK_BYTES)
    _set_blocks(out, source, Space.DECODED.value, block_bytes, first, stop)
    source.shuffle = blosc.field(layout, blosc.SHUFFLE)
    source.typesize = blosc.field(layout, blosc.TYPESIZE)


@lean
def _add_blosc_block(
    out: Filling, source: Source, layout: int, block: int, base: int, at: int
) -> bool:
    """A block is one stream or several, each after its stored size. False if it is damaged."""
    start, stop = blosc.block_span(layout, block)
    end = at + stop - start
    nbytes = min(source.block_bytes, source.nbytes - block * source.block_bytes)
    splits = blosc.field(layout, blosc.SPLITS) if nbytes == source.block_bytes else 1
    out.work.blocks[source.block_base + block] = source.decoded_start + source.decoded_bytes
    for _ in range(splits):
        if at + 4 > end:
            return False
        stored = uint32_at(base + at)
        at += 4
        if not 0 < stored <= end - at:
            return False
        codec = Codec.COPY.value if stored == nbytes // splits else blosc.field(layout, blosc.CODEC)
        stream = _new_stream(out, source, codec, at, stored, nbytes // splits)
        if codec == Codec.ZSTD and not frames.check_zstd(stream, base):
            return False
        if codec == Codec.DEFLATE and not frames.check_zlib(stream, base):
            return False
        at += stored
    return True


@inlined
def _leaves_headers_to_device(plan: Plan, chunk: Chunk, limits: Limits) -> bool:
    """Reading one on the host is a wait for memory, and a batch has tens of thousands."""
    if not limits.safe_zstd:
        return False
    if chunk.route == Route.BLOSC_BLOCKS:
        is_zstd = blosc.field(chunk.layout, blosc.CODEC) == Codec.ZSTD
        return is_zstd and blosc.field(chunk.layout, blosc.SPLITS) == 1
    return bool(plan.arrays[chunk.array].compression == Compression.ZSTD)


@lean
def _add_blosc_blocks(out: Filling, source: Source, plan: Plan, row: int, unread: bool) -> bool:
    chunk = plan.chunks[row]
    first = plan.ranges[chunk.first_range].block
    _start_blosc(out, source, chunk.layout, first, first + chunk.n_blocks)
    for span in plan.ranges[chunk.first_range : chunk.first_range + chunk.n_ranges]:
        nbytes = min(source.block_bytes, source.nbytes - span.block * source.block_bytes)
        if unread and span.nbytes - 4 < nbytes:  # too short to be stored raw
            start = source.decoded_start + source.decoded_bytes
            out.work.blocks[source.block_base + span.block] = start
            room = span.staged + 4, span.nbytes - 4
            _new_stream(out, source, Codec.ZSTD.value, room[0], room[1], nbytes).size_unread = 1
            continue
        base = _base(out, plan, row, span)
        if not _add_blosc_block(out, source, chunk.layout, span.block, base, span.staged):
            return False
    return True


@lean
def _add_whole_blosc(
    out: Filling, source: Source, plan: Plan, chunk: Chunk, layout: int, marks: Flags, base: int
) -> bool:
    start = plan.ranges[chunk.first_range].staged
    if blosc.field(layout, blosc.KIND) == blosc.STORED:
        _set_one_block(out, source, Space.STAGED.value, start + blosc.HEADER_BYTES)
        return True
    block_bytes = blosc.field(layout, blosc.BLOCK_BYTES)
    first, stop = mark_blosc_blocks(plan, chunk, block_bytes, marks)
    _start_blosc(out, source, layout, first, stop)
    sound = True
    for block in range(first, stop):
        if marks[block] and sound:
            at = start + blosc.block_span(layout, block)[0]
            sound = _add_blosc_block(out, source, layout, block, base, at)
        marks[block] = False
    return sound


@lean
def _add_single_stream(
    out: Filling,
    source: Source,
    compression: int,
    base: int,
    start: int,
    stored: int,
    limits: Limits,
) -> bool:
    if compression == Compression.NONE and source.shuffle == Shuffle.NONE:
        _set_one_block(out, source, Space.STAGED.value, start)
        return bool(stored == source.nbytes)
    _set_one_block(out, source, Space.DECODED.value, source.decoded_start)
    stream = _new_stream(out, source, Codec.COPY.value, start, stored, source.nbytes)
    if compression == Compression.NONE:
        return bool(stored == source.nbytes)
    if compression == Compression.ZSTD:
        stream.codec = Codec.ZSTD.value
        return stored > 0 and (limits.safe_zstd or frames.check_zstd(stream, base))
    if compression == Compression.LZ4:
        stream.codec = Codec.LZ4.value
        return frames.check_sized_lz4(stream, base)
    stream.codec = Codec.DEFLATE.value
    if compression == Compression.GZIP:
        return frames.check_gzip(stream, base)
    return frames.check_zlib(stream, base)


@helper
def _add_whole(
    out: Filling,
    source: Source,
    plan: Plan,
    row: int,
    limits: Limits,
    marks: Flags,
    layout: int,
) -> bool:
    """False if the chunk is irregular in any way. `layout` is room for one."""
    chunk = plan.chunks[row]
    array, span = plan.arrays[chunk.array], plan.ranges[chunk.first_range]
    base, start = _base(out, plan, row, span), span.staged
    stored = chunk.nbytes - (_CRC32C_BYTES if array.crc32c else 0)
    if array.compression == Compression.BLOSC:
        blosc.read_layout(base + start, stored, source.nbytes, layout)
        if not blosc.is_decodable(layout, limits.codecs, limits.stream_bytes):
            return False
        return _add_whole_blosc(out, source, plan, chunk, layout, marks, base)
    if array.shuffle_bytes > 1:
        source.shuffle, source.typesize = Shuffle.BYTE.value, array.shuffle_bytes
    return _add_single_stream(out, source, array.compression, base, start, stored, limits)


@lean
def _start_source(out: Filling, plan: Plan, chunk: Chunk) -> None:
    """Describe the chunk as absent, and copy its placements."""
    work, used, array = out.work, out.usage[0], plan.arrays[chunk.array]
    source = work.sources[used.chunks]
    source.dtype, source.itemsize, source.fill = array.dtype, array.itemsize, array.fill
    source.big_endian, source.nbytes = array.big_endian, array.chunk_bytes
    source.shuffle, source.typesize = Shuffle.NONE.value, 1
    source.decoded_start, source.decoded_bytes = used.decoded_bytes, 0
    source.first_stream, source.n_streams = used.streams, 0
    source.first_placement, source.n_placements = used.placements, chunk.n_placements
    _set_blocks(out, source, Space.FILL.value, source.nbytes, 0, 0)
    for row in range(chunk.first_placement, chunk.first_placement + chunk.n_placements):
        work.placements[used.placements] = plan.placements[row]
        part = work.placements[used.placements]
        for axis in range(part.n_axes):
            work.axes[used.axes + axis] = plan.axes[part.first_axis + axis]
        part.chunk, part.first_axis = used.chunks, used.axes
        used.axes += part.n_axes
        used.placements += 1


@lean
def _prefetch_headers(out: Filling, plan: Plan, row: int) -> None:
    """Other cores wrote them, so each is a wait for memory."""
    chunk = plan.chunks[row]
    if chunk.n_streams:
        for span in plan.ranges[chunk.first_range : chunk.first_range + chunk.n_ranges]:
            prefetch(_base(out, plan, row, span) + span.staged)
        prefetch(chunk.layout)


@helper
def _add_chunks(out: Filling, plan: Plan, first: int, stop: int, limits: Limits) -> int:
    """Returns the first that is damaged, or -1.

    A whole chunk that is irregular is left to the host's codecs, which decode it or name its fault.
    """
    used = out.usage[0]
    marks = new_marks(plan.arrays)
    layout = np.empty(blosc.LAYOUT_FIELDS + 2 * len(marks), np.int32)
    for row in range(first, stop):
        chunk = plan.chunks[row]
        if row + _AHEAD < stop and not _leaves_headers_to_device(plan, chunk, limits):
            _prefetch_headers(out, plan, row + _AHEAD)
        _start_source(out, plan, chunk)
        source = out.work.sources[used.chunks]
        on_host = chunk.route == Route.HOST
        if chunk.route == Route.CACHED:
            source.big_endian = 0
            _set_one_block(out, source, Space.CACHED.value, out.supply.decoded_home[row])
        elif chunk.route == Route.RAW_RUNS:
            _add_raw_runs(out, source, plan, chunk)
        elif chunk.route == Route.BLOSC_BLOCKS:
            if not _add_blosc_blocks(
                out, source, plan, row, _leaves_headers_to_device(plan, chunk, limits)
            ):
                return row
        elif chunk.route == Route.WHOLE:
            room = as_int(layout.ctypes.data)
            on_host = not _add_whole(out, source, plan, row, limits, marks, room)
        if on_host:
            source.shuffle, source.n_streams, source.decoded_bytes = Shuffle.NONE.value, 0, 0
            _set_one_block(out, source, Space.HOST_DECODED.value, used.host_bytes)
            used.host_bytes += round_up(source.nbytes, ALIGN)
        used.chunks += 1
        used.blocks += source.stop_block - source.first_block
        used.streams += source.n_streams
        used.decoded_bytes += round_up(source.decoded_bytes, ALIGN)
    return -1


@Sized
def add_chunks(
    out: Filling, plan: Plan, first: int, stop: int, limits: Limits, itemsizes: Ints
) -> tuple[int, int, int]:
    """Append chunks to the wave's tables.

    Returns the first that is damaged or -1, the voxels of their largest placement, and the bytes
    that all write.
    """
    before = out.usage[0].placements
    damaged = _add_chunks(out, plan, first, stop, limits)
    largest = nbytes = 0
    for part in out.work.placements[before : out.usage[0].placements]:
        largest = max(largest, part.size)
        nbytes += part.size * itemsizes[part.dtype]
    return damaged, largest, nbytes
