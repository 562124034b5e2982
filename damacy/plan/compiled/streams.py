"""Turns fetched chunks into a device's work: streams to decode, and where each block ends up."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cast, cclass, cfunc, declare, final, nogil, pointer, sizeof, void
from cython.cimports.damacy.agent.arrays import (
    FEW_ROWS,
    Flags,
    Ints,
    first_row,
    i32,
    i64,
    leave_gil_if,
    prefetch,
    retake_gil,
    round_up,
    u8,
    uint32_at,
)
from cython.cimports.damacy.formats.metadata import Compression
from cython.cimports.damacy.plan.blosc import (
    BLOCK_BYTES,
    CODEC,
    HEADER_BYTES,
    IRREGULAR,
    KIND,
    LAYOUT_FIELDS,
    SHUFFLE,
    SPLITS,
    STORED,
    TYPESIZE,
)
from cython.cimports.damacy.plan.tables import (
    ALIGN,
    Axis,
    Checksum,
    Chunk,
    Codec,
    CodecLimits,
    Placement,
    Range,
    Route,
    Shuffle,
    Source,
    Space,
    Stream,
    Usage,
)

if not cython.compiled:
    from .blosc import block_span, layout_field, read_layout, stored_block_bytes
    from .crc32c import CRC32C_BYTES
    from .frames import check_sized_lz4, check_zstd
    from .host_share import send_to_host
    from .packing import packed_bytes, read_packed
    from .ranges import mark_blosc_blocks, new_marks
    from .views import PlanView


_BLOCKS_PER_ROW = declare(i64, 4)  # that take about as long as a chunk
_AHEAD = declare(i64, 2)  # chunks


@final
@cclass
class FillingView:
    """See views.py."""

    sources: pointer[Source]
    blocks: pointer[i64]
    placements: pointer[Placement]
    axes: pointer[Axis]
    streams: pointer[Stream]
    used: pointer[Usage]
    decoded_addresses: pointer[i64]
    codecs: pointer[CodecLimits]
    safe_zstd: bint

    def __init__(self, filling):
        sources, blocks, placements, axes, streams = filling.work
        self.sources = cast(pointer[Source], first_row(sources, sizeof(Source)))
        self.blocks = cast(pointer[i64], first_row(blocks, 8))
        self.placements = cast(pointer[Placement], first_row(placements, sizeof(Placement)))
        self.axes = cast(pointer[Axis], first_row(axes, sizeof(Axis)))
        self.streams = cast(pointer[Stream], first_row(streams, sizeof(Stream)))
        self.used = cast(pointer[Usage], first_row(filling.usage, sizeof(Usage)))
        self.decoded_addresses = cast(pointer[i64], first_row(filling.decoded_addresses, 8))
        self.codecs = cast(pointer[CodecLimits], first_row(filling.codecs, sizeof(CodecLimits)))
        self.safe_zstd = filling.safe_zstd


@cfunc
@nogil
def _base(span: pointer[Range]) -> i64:
    """What turns a range's place in the wave into the address at which the host reads it."""
    return span.address - span.staged


@cfunc
@nogil
def _new_stream(
    out: FillingView, source: pointer[Source], codec: i64, start: i64, stored: i64, nbytes: i64
) -> pointer[Stream]:
    """The chunk's next stream. Its output follows that of the one before."""
    stream = ref(out.streams[source.first_stream + source.n_streams])
    stream.chunk, stream.codec = out.used.chunks, codec
    stream.source, stream.source_bytes = start, stored
    stream.target, stream.target_bytes = source.decoded_start + source.decoded_bytes, nbytes
    stream.checksum, stream.checksum_value = Checksum.NONE, 0
    stream.size_unread = 0
    if codec != Codec.COPY:
        out.used.longest_stream = max(out.used.longest_stream, nbytes)
    source.n_streams += 1
    source.decoded_bytes += nbytes
    return stream


@cfunc
@nogil
def _set_blocks(
    out: FillingView, source: pointer[Source], space: i64, block_bytes: i64, first: i64, stop: i64
) -> void:
    source.space, source.block_bytes = space, block_bytes
    source.first_block, source.stop_block = first, stop
    source.block_base = out.used.blocks - first
    for block in range(first, stop):
        out.blocks[source.block_base + block] = -1


@cfunc
@nogil
def set_one_block(out: FillingView, source: pointer[Source], space: i64, offset: i64) -> void:
    _set_blocks(out, source, space, source.nbytes, 0, 1)
    out.blocks[source.block_base] = offset


@cfunc
@nogil
def _add_raw_runs(
    out: FillingView, source: pointer[Source], plan: PlanView, chunk: pointer[Chunk]
) -> void:
    first, size = plan.ranges[chunk.first_range].block, chunk.block_bytes
    _set_blocks(out, source, Space.STAGED, size, first, first + chunk.n_blocks)
    for row in range(chunk.first_range, chunk.first_range + chunk.n_ranges):
        run = ref(plan.ranges[row])
        for i in range((run.nbytes + size - 1) // size):
            out.blocks[source.block_base + run.block + i] = run.staged + i * size


@cfunc
@nogil
def _start_blosc(
    out: FillingView, source: pointer[Source], layout: i64, first: i64, stop: i64
) -> void:
    block_bytes = layout_field(layout, BLOCK_BYTES)
    _set_blocks(out, source, Space.DECODED, block_bytes, first, stop)
    source.shuffle = layout_field(layout, SHUFFLE)
    source.typesize = layout_field(layout, TYPESIZE)


@cfunc
@nogil
def _add_blosc_block(
    out: FillingView, source: pointer[Source], layout: i64, block: i64, base: i64, at: i64
) -> bint:
    """A block is one stream or several, each after its stored size. False if it is damaged."""
    start, stop = block_span(layout, block)
    end = at + stop - start
    nbytes = min(source.block_bytes, source.nbytes - block * source.block_bytes)
    splits = layout_field(layout, SPLITS) if nbytes == source.block_bytes else 1
    out.blocks[source.block_base + block] = source.decoded_start + source.decoded_bytes
    for _ in range(splits):
        if at + 4 > end:
            return False
        stored = uint32_at(base + at)
        at += 4
        if not 0 < stored <= end - at:
            return False
        codec = Codec.COPY if stored == nbytes // splits else layout_field(layout, CODEC)
        stream = _new_stream(out, source, codec, at, stored, nbytes // splits)
        if codec == Codec.ZSTD and not check_zstd(stream, base):
            return False
        at += stored
    return True


@cfunc
@nogil
def _leaves_headers_to_device(out: FillingView, plan: PlanView, chunk: pointer[Chunk]) -> bint:
    """Reading one on the host is a wait for memory, and a batch has tens of thousands."""
    if not out.safe_zstd:
        return False
    if chunk.route == Route.BLOSC_BLOCKS:
        is_zstd: bint = layout_field(chunk.layout, CODEC) == Codec.ZSTD
        return is_zstd and layout_field(chunk.layout, SPLITS) == 1
    return plan.arrays[chunk.array].compression == Compression.ZSTD


@cfunc
@nogil
def _add_blosc_blocks(
    out: FillingView, source: pointer[Source], plan: PlanView, chunk: pointer[Chunk]
) -> bint:
    unread = _leaves_headers_to_device(out, plan, chunk)
    first = plan.ranges[chunk.first_range].block
    _start_blosc(out, source, chunk.layout, first, first + chunk.n_blocks)
    for i in range(chunk.n_ranges):
        span = ref(plan.ranges[chunk.first_range + i])
        block, at = span.block, span.staged
        while at < span.staged + span.nbytes:
            stored = stored_block_bytes(chunk.layout, block)
            nbytes = min(source.block_bytes, source.nbytes - block * source.block_bytes)
            if unread and stored - 4 < nbytes:  # too short to be stored raw
                out.blocks[source.block_base + block] = source.decoded_start + source.decoded_bytes
                stream = _new_stream(out, source, Codec.ZSTD, at + 4, stored - 4, nbytes)
                stream.size_unread = 1
            elif not _add_blosc_block(out, source, chunk.layout, block, _base(span), at):
                return False
            block, at = block + 1, at + stored
    return True


@cfunc
@nogil
def _add_whole_blosc(
    out: FillingView,
    source: pointer[Source],
    plan: PlanView,
    chunk: pointer[Chunk],
    layout: i64,
    marks: pointer[u8],
    base: i64,
) -> bint:
    start = plan.ranges[chunk.first_range].staged
    if layout_field(layout, KIND) == STORED:
        set_one_block(out, source, Space.STAGED, start + HEADER_BYTES)
        return True
    block_bytes = layout_field(layout, BLOCK_BYTES)
    first, stop = mark_blosc_blocks(plan, chunk, block_bytes, marks)
    _start_blosc(out, source, layout, first, stop)
    sound: bint = True
    for block in range(first, stop):
        if marks[block] and sound:
            at = start + block_span(layout, block)[0]
            sound = _add_blosc_block(out, source, layout, block, base, at)
        marks[block] = False
    return sound


@cfunc
@nogil
def _add_single_stream(
    out: FillingView, source: pointer[Source], codec: i64, base: i64, start: i64, stored: i64
) -> bint:
    if codec == Codec.COPY and source.shuffle == Shuffle.NONE:
        set_one_block(out, source, Space.STAGED, start)
        return stored == source.nbytes
    set_one_block(out, source, Space.DECODED, source.decoded_start)
    stream = _new_stream(out, source, codec, start, stored, source.nbytes)
    if codec == Codec.COPY:
        return stored == source.nbytes
    if codec == Codec.LZ4:
        return check_sized_lz4(stream, base)
    if codec == Codec.ZSTD and not out.safe_zstd:
        return check_zstd(stream, base)
    return stored > 0


@cfunc
@nogil
def _is_decodable(out: FillingView, layout: i64) -> bint:
    """Of a blosc chunk whose header the planner has not seen."""
    if layout_field(layout, KIND) in (IRREGULAR, STORED):
        return layout_field(layout, KIND) == STORED
    return layout_field(layout, BLOCK_BYTES) <= out.codecs[layout_field(layout, CODEC)].stream_bytes


@cfunc
@nogil
def add_stored(
    out: FillingView,
    source: pointer[Source],
    plan: PlanView,
    chunk: pointer[Chunk],
    marks: pointer[u8],
    layout: i64,
) -> bint:
    """Add the blocks and streams of what was fetched. `layout` is room for one.

    False if a blosc block is damaged, or if a whole chunk is irregular in any way.
    """
    if chunk.route == Route.RAW_RUNS:
        _add_raw_runs(out, source, plan, chunk)
        return True
    if chunk.route == Route.BLOSC_BLOCKS:
        return _add_blosc_blocks(out, source, plan, chunk)
    array, span = ref(plan.arrays[chunk.array]), ref(plan.ranges[chunk.first_range])
    base, start = _base(span), span.staged
    stored = chunk.nbytes - (CRC32C_BYTES if array.crc32c else 0)
    if array.compression == Compression.BLOSC:
        read_layout(base + start, stored, source.nbytes, layout)
        if not _is_decodable(out, layout):
            return False
        return _add_whole_blosc(out, source, plan, chunk, layout, marks, base)
    if array.shuffle_bytes > 1:
        source.shuffle, source.typesize = Shuffle.BYTE, array.shuffle_bytes
    return _add_single_stream(out, source, array.codec, base, start, stored)


@cfunc
@nogil
def start_source(out: FillingView, plan: PlanView, chunk: pointer[Chunk]) -> pointer[Source]:
    """Describe the chunk as absent. Its placements come next."""
    used, array = out.used, ref(plan.arrays[chunk.array])
    source = ref(out.sources[used.chunks])
    source.dtype, source.itemsize, source.fill = array.dtype, array.itemsize, array.fill
    source.big_endian, source.nbytes = array.big_endian, array.chunk_bytes
    source.shuffle, source.typesize = Shuffle.NONE, 1
    source.decoded_start, source.decoded_bytes = used.decoded_bytes, 0
    source.first_stream, source.n_streams = used.streams, 0
    source.first_placement, source.n_placements = used.placements, chunk.n_placements
    _set_blocks(out, source, Space.FILL, source.nbytes, 0, 0)
    return source


@cfunc
@nogil
def end_source(out: FillingView, source: pointer[Source]) -> void:
    out.used.chunks += 1
    out.used.blocks += source.stop_block - source.first_block
    out.used.streams += source.n_streams
    out.used.decoded_bytes += round_up(source.decoded_bytes, ALIGN)


@cfunc
@nogil
def _copy_placements(out: FillingView, plan: PlanView, chunk: pointer[Chunk]) -> void:
    """Those of a chunk that the host stage has packed read their voxels from there."""
    used, array = out.used, ref(plan.arrays[chunk.array])
    is_packed: bint = 0 < chunk.host_bytes < array.chunk_bytes
    start: i64 = 0
    for row in range(chunk.first_placement, chunk.first_placement + chunk.n_placements):
        out.placements[used.placements] = plan.placements[row]
        part = ref(out.placements[used.placements])
        planned = plan.axes + part.first_axis
        for axis in range(part.n_axes):
            out.axes[used.axes + axis] = planned[axis]
        if is_packed:
            read_packed(out.axes + used.axes, planned, part.n_axes, array.itemsize)
            part.source = start
            start += packed_bytes(part, plan.axes, array.itemsize)
        part.chunk, part.first_axis = used.chunks, used.axes
        used.axes += part.n_axes
        used.placements += 1


@cfunc
@nogil
def _prefetch_headers(plan: PlanView, row: i64) -> void:
    """Other cores wrote them, so each is a wait for memory."""
    chunk = ref(plan.chunks[row])
    if chunk.n_streams and not chunk.host_bytes:
        for i in range(chunk.n_ranges):
            span = ref(plan.ranges[chunk.first_range + i])
            block, at = span.block, span.address
            while at < span.address + span.nbytes:
                prefetch(at)
                if chunk.route != Route.BLOSC_BLOCKS:
                    break
                block, at = block + 1, at + stored_block_bytes(chunk.layout, block)


@cfunc
@nogil
def _add_chunks(
    out: FillingView, plan: PlanView, first: i64, stop: i64, marks: pointer[u8], layout: i64
) -> tuple[i64, i64]:
    irregular: i64 = 0
    for row in range(first, stop):
        chunk = ref(plan.chunks[row])
        if row + _AHEAD < stop and not _leaves_headers_to_device(out, plan, chunk):
            _prefetch_headers(plan, row + _AHEAD)
        source = start_source(out, plan, chunk)
        _copy_placements(out, plan, chunk)
        if chunk.host_bytes:
            source.nbytes = min(source.nbytes, chunk.host_bytes)
            set_one_block(out, source, Space.STAGED, chunk.host_staged)
        elif chunk.route == Route.CACHED:
            source.big_endian = 0
            set_one_block(out, source, Space.CACHED, out.decoded_addresses[row])
        elif chunk.n_ranges and not add_stored(out, source, plan, chunk, marks, layout):
            if chunk.route == Route.BLOSC_BLOCKS:
                return row, irregular
            send_to_host(plan, chunk)
            irregular += 1
        end_source(out, source)
    return -1, irregular


@cfunc
def _are_many(plan: PlanView, first: i64, stop: i64) -> bint:
    rows: i64 = stop - first
    for row in range(first, stop):
        if rows >= FEW_ROWS:
            break
        rows += plan.chunks[row].n_blocks // _BLOCKS_PER_ROW
    return rows >= FEW_ROWS


def add_chunks(filling, tables, first: i64, stop: i64, itemsizes: Ints):
    """Append chunks to the wave's tables.

    Returns the first that is damaged or -1, the number that are irregular, the voxels of their
    largest placement, and the bytes that all write. Irregular chunks are left to the host stage,
    which decodes them or names their fault; all must be added again after that.
    """
    out, plan = FillingView(filling), PlanView(*tables)
    marks: Flags = new_marks(plan)
    room: i32[::1] = np.empty(LAYOUT_FIELDS + 2 * len(marks), np.int32)
    layout, before = cast(i64, ref(room[0])), out.used.placements
    left = leave_gil_if(_are_many(plan, first, stop))
    damaged, irregular = _add_chunks(out, plan, first, stop, ref(marks[0]), layout)
    largest, nbytes = _output_sizes(out, before, itemsizes)
    retake_gil(left)
    return damaged, irregular, largest, nbytes


@cfunc
@nogil
def _output_sizes(out: FillingView, first: i64, itemsizes: Ints) -> tuple[i64, i64]:
    largest: i64 = 0
    nbytes: i64 = 0
    for row in range(first, out.used.placements):
        part = ref(out.placements[row])
        largest = max(largest, part.size)
        nbytes += part.size * itemsizes[part.dtype]
    return largest, nbytes
