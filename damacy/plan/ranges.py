"""Chooses the bytes to fetch: of raw and blosc chunks, only the blocks that crops touch."""

from __future__ import annotations

import numpy as np

from damacy.agent.compiled import (
    Flags,
    Ints,
    Sized,
    compiled,
    helper,
    inlined,
    lean,
    pointer,
    round_up,
)
from damacy.formats.metadata import Compression
from damacy.plan import blosc
from damacy.plan.tables import (
    ALIGN,
    AXIS,
    INDEX_LAYOUT,
    INDEX_NBYTES,
    INDEX_OFFSET,
    PLACEMENT,
    RANGE,
    SOURCE,
    STREAM_TABLE_BYTES,
    Array,
    Arrays,
    Axes,
    Chunk,
    Chunks,
    Codec,
    Limits,
    Placements,
    Plan,
    Ranges,
    Route,
)
from damacy.plan.waves import first_too_large

RAW_BLOCK_BYTES = 8 << 10
_USUAL_BLOSC_STREAM_BYTES = 32 << 10
_SOURCE_BYTES, _PLACEMENT_BYTES, _AXIS_BYTES = SOURCE.itemsize, PLACEMENT.itemsize, AXIS.itemsize


@inlined
def _sort_by_offset(chunks: Chunks) -> None:
    offsets, ordered, highest = np.empty(len(chunks), np.int64), True, -1
    for row, chunk in enumerate(chunks):
        offsets[row] = chunk.offset
        ordered &= chunk.offset < 0 or chunk.offset >= highest
        highest = max(highest, chunk.offset)
    if not ordered:
        unsorted = chunks.copy()
        for row, old in enumerate(np.argsort(offsets, kind="mergesort")):
            chunks[row] = unsorted[old]


@Sized
def locate(chunks: Chunks, indexes: Ints) -> None:
    """Look each chunk up in its file's index, given by address; 0 is an absent file.

    A file's chunks end up in the order of their offsets.
    """
    first = 0
    for row, chunk in enumerate(chunks):
        chunk.offset, chunk.nbytes, chunk.layout = -1, -1, 0
        if indexes[chunk.file]:
            entry = pointer(indexes[chunk.file] + 3 * 8 * chunk.inner, np.int64)
            chunk.offset, chunk.nbytes = entry[INDEX_OFFSET], entry[INDEX_NBYTES]
            chunk.layout = entry[INDEX_LAYOUT]
        if row + 1 == len(chunks) or chunks[row + 1].file != chunk.file:
            if row > first:
                _sort_by_offset(chunks[first : row + 1])
            first = row + 1


@inlined
def _is_divisible(array: Array, compression: Compression) -> bool:
    """A checksum or a shuffle over the whole chunk needs all of it."""
    whole = array.on_host or array.crc32c or array.shuffle_bytes
    return bool(array.compression == compression.value and not whole)


@Sized
def lacking_layouts(
    arrays: Arrays, chunks: Chunks, placements: Placements, direct: Flags
) -> tuple[Ints, int]:
    """The blosc chunks whose block table is worth a request, and how many have theirs already.

    A chunk that goes `direct` to the GPU (this is by array) always needs it.
    """
    rows = np.empty(len(chunks), np.int64)
    count = known = 0
    for row in range(len(chunks)):
        chunk = chunks[row]
        array = arrays[chunk.array]
        if chunk.route == Route.CACHED:
            continue
        if chunk.layout:
            known += 1
        elif _is_divisible(array, Compression.BLOSC) and chunk.nbytes > 0:
            wanted = 0
            for i in range(chunk.n_placements):
                wanted += placements[chunk.first_placement + i].size * array.itemsize
            saves = wanted < array.chunk_bytes and chunk.nbytes > 2 * array.request_bytes
            if saves or direct[chunk.array]:
                rows[count] = row
                count += 1
    return rows[:count], known


@helper
def new_marks(arrays: Arrays) -> Flags:
    """Room for a mark on each block of any chunk."""
    most = 0
    for array in arrays:
        most = max(most, blosc.max_streams(array.chunk_bytes))
    return np.zeros(most, np.bool_)


@lean
def mark_blocks(
    chunk: Chunk, placements: Placements, axes: Axes, itemsize: int, block_bytes: int, marks: Flags
) -> tuple[int, int]:
    """Mark the blocks that crops touch, and give their span. The caller clears the marks."""
    first, stop = len(marks), 0
    for row in range(chunk.first_placement, chunk.first_placement + chunk.n_placements):
        part = placements[row]
        # Axes with steps no longer than a block touch every block along their way.
        run_bytes, runs = itemsize, 1
        for i in range(part.first_axis, part.first_axis + part.n_axes):
            if axes[i].source_stride <= block_bytes:
                run_bytes += (axes[i].extent - 1) * axes[i].source_stride
            else:
                runs *= axes[i].extent
        for run in range(runs):
            start, rest = part.source, run
            for i in range(part.first_axis, part.first_axis + part.n_axes):
                if axes[i].source_stride > block_bytes:
                    start += rest % axes[i].extent * axes[i].source_stride
                    rest //= axes[i].extent
            low, high = start // block_bytes, (start + run_bytes - 1) // block_bytes + 1
            for block in range(low, high):
                marks[block] = True
            first, stop = min(first, low), max(stop, high)
    return first, stop


@lean
def mark_blosc_blocks(plan: Plan, chunk: Chunk, block_bytes: int, marks: Flags) -> tuple[int, int]:
    """As `mark_blocks`, but a short last block is never marked alone.

    Only a full block fails to decode where the header's type size or block size is damaged. The
    short one would be unshuffled or placed wrongly, in a chunk that c-blosc refuses.
    """
    array = plan.arrays[chunk.array]
    first, stop = mark_blocks(chunk, plan.placements, plan.axes, array.itemsize, block_bytes, marks)
    full_blocks = array.chunk_bytes // block_bytes
    if first == full_blocks:
        first -= 1
        marks[first] = True
    return first, stop


@inlined
def _add_range(chunk: Chunk, ranges: Ranges, start: int, stop: int, block: int) -> None:
    span = ranges[chunk.first_range + chunk.n_ranges]
    span.offset, span.nbytes, span.block = chunk.offset + start, stop - start, block
    chunk.n_ranges += 1
    chunk.fetched_bytes += stop - start


@inlined
def _zstd_scratch(limits: Limits, decoded_bytes: int, streams: int) -> int:
    per_byte = decoded_bytes * limits.zstd_scratch_percent // 100
    return per_byte + streams * limits.zstd_scratch_per_stream


@lean
def _choose_raw_runs(plan: Plan, chunk: Chunk, header_bytes: int, marks: Flags) -> None:
    array = plan.arrays[chunk.array]
    chunk.route, chunk.block_bytes = Route.RAW_RUNS.value, RAW_BLOCK_BYTES
    first, stop = mark_blocks(
        chunk, plan.placements, plan.axes, array.itemsize, RAW_BLOCK_BYTES, marks
    )
    chunk.n_blocks = stop - first
    block = first
    while block < stop:
        run = block
        while block < stop and marks[block]:
            marks[block] = False
            block += 1
        if block > run:
            start, end = run * RAW_BLOCK_BYTES, min(block * RAW_BLOCK_BYTES, array.chunk_bytes)
            _add_range(chunk, plan.ranges, header_bytes + start, header_bytes + end, run)
        block += 1


@lean
def _choose_blosc_blocks(plan: Plan, chunk: Chunk, limits: Limits, marks: Flags) -> None:
    array = plan.arrays[chunk.array]
    block_bytes = blosc.field(chunk.layout, blosc.BLOCK_BYTES)
    chunk.route, chunk.block_bytes = Route.BLOSC_BLOCKS.value, block_bytes
    first, stop = mark_blosc_blocks(plan, chunk, block_bytes, marks)
    for block in range(first, stop):
        if marks[block]:
            marks[block] = False
            start, end = blosc.block_span(chunk.layout, block)
            _add_range(chunk, plan.ranges, start, end, block)
            chunk.decoded_bytes += min(block_bytes, array.chunk_bytes - block * block_bytes)
    chunk.n_blocks = stop - first
    chunk.n_streams = chunk.n_ranges * blosc.field(chunk.layout, blosc.SPLITS)
    if blosc.field(chunk.layout, blosc.CODEC) == Codec.ZSTD:
        chunk.scratch_bytes = _zstd_scratch(limits, chunk.decoded_bytes, chunk.n_streams)


@lean
def _choose_whole(plan: Plan, chunk: Chunk, limits: Limits, on_host: bool) -> None:
    array = plan.arrays[chunk.array]
    _add_range(chunk, plan.ranges, 0, chunk.nbytes, 0)
    chunk.route = Route.HOST.value if on_host else Route.WHOLE.value
    chunk.n_blocks, chunk.decoded_bytes = 1, array.chunk_bytes
    if on_host:
        return
    chunk.n_streams = 1
    if array.compression == Compression.ZSTD:
        chunk.scratch_bytes = _zstd_scratch(limits, array.chunk_bytes, 1)
    elif array.compression == Compression.BLOSC:  # its header is not known yet
        # A stream takes 5 bytes of the frame or more.
        chunk.n_blocks = chunk.n_streams = min(
            blosc.max_streams(array.chunk_bytes), chunk.nbytes // 5 + 1
        )
        streams = array.chunk_bytes // _USUAL_BLOSC_STREAM_BYTES + 1
        chunk.scratch_bytes = _zstd_scratch(limits, array.chunk_bytes, streams)


@compiled
def choose_ranges(
    arrays: Arrays, chunks: Chunks, placements: Placements, axes: Axes, limits: Limits, padding: int
) -> tuple[Ranges, int, int, int, int]:
    """Set each chunk's route and needs.

    Returns the ranges, their bytes, the bytes to decode them in, how many chunks have any, and
    the first chunk that is too large for the device, or -1.
    """
    marks = new_marks(arrays)
    plan = Plan(arrays, chunks, np.empty(len(chunks) + len(marks), RANGE), placements, axes)
    count = total = work = to_load = 0
    for chunk in chunks:
        if count + len(marks) > len(plan.ranges):
            larger = np.empty(2 * len(plan.ranges), RANGE)
            for row in range(count):
                larger[row] = plan.ranges[row]
            plan = Plan(arrays, chunks, larger, placements, axes)
        array = arrays[chunk.array]
        chunk.first_range = count

        if chunk.route == Route.CACHED:
            chunk.n_blocks = 1
        elif chunk.nbytes < 0:
            chunk.route = Route.ABSENT.value
        elif _is_divisible(array, Compression.NONE) and chunk.nbytes == array.chunk_bytes:
            _choose_raw_runs(plan, chunk, 0, marks)
        elif not chunk.layout:
            _choose_whole(plan, chunk, limits, array.on_host != 0)
        elif not blosc.is_decodable(chunk.layout, limits.codecs, limits.stream_bytes):
            _choose_whole(plan, chunk, limits, True)
        elif blosc.field(chunk.layout, blosc.KIND) == blosc.STORED:
            _choose_raw_runs(plan, chunk, blosc.HEADER_BYTES, marks)
        else:
            _choose_blosc_blocks(plan, chunk, limits, marks)

        for row in range(chunk.first_placement, chunk.first_placement + chunk.n_placements):
            chunk.n_axes += placements[row].n_axes
        chunk.decoded_bytes = round_up(chunk.decoded_bytes, ALIGN)
        chunk.table_bytes = (
            _SOURCE_BYTES
            + chunk.n_blocks * 8
            + chunk.n_placements * _PLACEMENT_BYTES
            + chunk.n_axes * _AXIS_BYTES
            + chunk.n_streams * STREAM_TABLE_BYTES
        )
        count += chunk.n_ranges
        total += chunk.fetched_bytes
        work += chunk.decoded_bytes + chunk.scratch_bytes
        to_load += chunk.n_ranges > 0
    return plan.ranges[:count], total, work, to_load, first_too_large(chunks, limits, padding)
