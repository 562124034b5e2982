"""Chooses the bytes to fetch: of raw and blosc chunks, only the blocks that crops touch."""

import cython
import numpy as np
from cython import NULL, bint, cast, cfunc, declare, nogil, pointer, sizeof, void
from cython import address as ref
from cython.cimports.damacy.agent.arrays import (
    FEW_LIGHT_ROWS,
    Flags,
    Ints,
    Ints2,
    first_row,
    i64,
    ints_at,
    leave_gil_if,
    new_table,
    retake_gil,
    round_up,
    u8,
)
from cython.cimports.damacy.formats.metadata import Compression
from cython.cimports.damacy.plan.blosc import (
    BLOCK_BYTES,
    HEADER_BYTES,
    IRREGULAR,
    KIND,
    SPLITS,
    STORED,
)
from cython.cimports.damacy.plan.decoding import Load, Needs
from cython.cimports.damacy.plan.tables import (
    ALIGN,
    DEVICE_COLUMNS,
    INDEX_LAYOUT,
    INDEX_NBYTES,
    INDEX_OFFSET,
    Array,
    Axis,
    Chunk,
    CodecLimits,
    Limits,
    Placement,
    Range,
    Route,
    Source,
    Stream,
)
from cython.cimports.libc.stdint import INT64_MAX
from cython.cimports.libc.stdlib import free, realloc
from cython.cimports.libc.string import memcpy

from damacy.plan import decoding as described
from damacy.plan.tables import AXIS, CHUNK, RANGE

if not cython.compiled:
    from .blosc import block_span, layout_field, max_streams
    from .host_share import LOADS, share_loads, weigh_chunk
    from .recycling import recycled
    from .sorting import Keyed, sort_by_key
    from .views import PlanView
    from .waves import is_too_large


_RAW_BLOCK_BYTES = declare(i64, 8 << 10)
_LARGE_CHUNK_BYTES = declare(i64, 4 << 20)
_NO_RANGES, _NO_AXES = np.empty(0, RANGE), np.empty(0, AXIS)


@cfunc
@nogil
def _sort_by_offset(
    chunks: pointer[Chunk], count: i64, spare: pointer[Chunk], room: pointer[Keyed]
) -> void:
    ordered: bint = True
    highest: i64 = -1
    for row in range(count):
        ordered &= chunks[row].offset < 0 or chunks[row].offset >= highest
        highest = max(highest, chunks[row].offset)
    if ordered:
        return
    for row in range(count):
        spare[row], room[row] = chunks[row], Keyed(chunks[row].offset, row)
    order = sort_by_key(room, count)
    for row in range(count):
        chunks[row] = spare[order[row].row]


def locate(table, indexes: Ints):
    """Look each chunk up in its file's index, given by address; 0 is an absent file.

    A file's chunks end up in the order of their offsets. Returns how many are absent, and the
    files that would hold those.
    """
    count: i64 = len(table)
    chunks = cast(pointer[Chunk], first_row(table, sizeof(Chunk)))
    spare, room = recycled(count, CHUNK), np.empty(4 * count, np.int64)
    copies = cast(pointer[Chunk], first_row(spare, sizeof(Chunk)))
    keyed = cast(pointer[Keyed], first_row(room, 8))
    files: Ints = np.empty(len(indexes), np.int64)
    left = leave_gil_if(count >= FEW_LIGHT_ROWS)
    _locate(chunks, count, indexes, copies, keyed)
    absent, with_holes = _list_absent(chunks, count, files)
    retake_gil(left)
    return absent, files.base[:with_holes]


@cfunc
@nogil
def _locate(
    chunks: pointer[Chunk], count: i64, indexes: Ints, spare: pointer[Chunk], room: pointer[Keyed]
) -> void:
    first: i64 = 0
    for row in range(count):
        chunk = ref(chunks[row])
        chunk.offset, chunk.nbytes, chunk.layout = -1, -1, 0
        if indexes[chunk.file]:
            entry = ints_at(indexes[chunk.file]) + 3 * chunk.inner
            chunk.offset, chunk.nbytes = entry[INDEX_OFFSET], entry[INDEX_NBYTES]
            chunk.layout = entry[INDEX_LAYOUT]
        if row + 1 == count or chunks[row + 1].file != chunk.file:
            _sort_by_offset(ref(chunks[first]), row + 1 - first, spare, room)
            first = row + 1


@cfunc
@nogil
def _list_absent(chunks: pointer[Chunk], count: i64, files: Ints) -> tuple[i64, i64]:
    absent: i64 = 0
    listed: i64 = 0
    for row in range(count):
        if chunks[row].nbytes < 0:
            absent += 1
            if listed == 0 or files[listed - 1] != chunks[row].file:
                files[listed] = chunks[row].file
                listed += 1
    return absent, listed


@cfunc
@nogil
def _is_divisible(array: pointer[Array], compression: i64) -> bint:
    """A checksum or a shuffle over the whole chunk needs all of it."""
    whole: i64 = array.codec < 0 or array.crc32c or array.shuffle_bytes
    return array.compression == compression and whole == 0


def lacking_layouts(arrays, chunks, placements, direct: Flags):
    """The blosc chunks whose block table is worth a request, and how many have theirs already.

    A chunk that goes `direct` to the GPU (this is by array) always needs it. So does a large one,
    whose blocks may be too long for the device.
    """
    plan = PlanView(arrays, chunks, _NO_RANGES, placements, _NO_AXES)
    rows: Ints = np.empty(len(chunks), np.int64)
    left = leave_gil_if(len(placements) >= FEW_LIGHT_ROWS)
    count, known = _list_lacking(plan, direct, rows)
    retake_gil(left)
    return rows.base[:count], known


@cfunc
@nogil
def _list_lacking(plan: PlanView, direct: Flags, rows: Ints) -> tuple[i64, i64]:
    count: i64 = 0
    known: i64 = 0
    for row in range(plan.n_chunks):
        chunk = ref(plan.chunks[row])
        array = ref(plan.arrays[chunk.array])
        if chunk.route == Route.CACHED:
            continue
        if chunk.layout:
            known += 1
        elif _is_divisible(array, Compression.BLOSC) and chunk.nbytes > 0:
            wanted: i64 = 0
            for i in range(chunk.n_placements):
                wanted += plan.placements[chunk.first_placement + i].size * array.itemsize
            saves: bint = wanted < array.chunk_bytes and chunk.nbytes > 2 * array.request_bytes
            if saves or direct[chunk.array] or array.chunk_bytes > _LARGE_CHUNK_BYTES:
                rows[count] = row
                count += 1
    return count, known


def new_marks(plan: PlanView):
    """Room for a mark on each block of any chunk."""
    most: i64 = 0
    for row in range(plan.n_arrays):
        most = max(most, max_streams(plan.arrays[row].chunk_bytes))
    return bytearray(most)


@cfunc
@nogil
def mark_blocks(
    plan: PlanView, chunk: pointer[Chunk], block_bytes: i64, marks: pointer[u8]
) -> tuple[i64, i64]:
    """Mark the blocks that crops touch, and give their span. The caller clears the marks."""
    axes = plan.axes
    first: i64 = INT64_MAX
    stop: i64 = 0
    for row in range(chunk.first_placement, chunk.first_placement + chunk.n_placements):
        part = ref(plan.placements[row])
        # Axes with steps no longer than a block touch every block along their way.
        run_bytes: i64 = plan.arrays[chunk.array].itemsize
        runs: i64 = 1
        for i in range(part.first_axis, part.first_axis + part.n_axes):
            if axes[i].source_stride <= block_bytes:
                run_bytes += (axes[i].extent - 1) * axes[i].source_stride
            else:
                runs *= axes[i].extent
        for run in range(runs):
            start: i64 = part.source
            rest: i64 = run
            for i in range(part.first_axis, part.first_axis + part.n_axes):
                if axes[i].source_stride > block_bytes:
                    start += rest % axes[i].extent * axes[i].source_stride
                    rest //= axes[i].extent
            low, high = start // block_bytes, (start + run_bytes - 1) // block_bytes + 1
            for block in range(low, high):
                marks[block] = True
            first, stop = min(first, low), max(stop, high)
    return first, stop


@cfunc
@nogil
def mark_blosc_blocks(
    plan: PlanView, chunk: pointer[Chunk], block_bytes: i64, marks: pointer[u8]
) -> tuple[i64, i64]:
    """As `mark_blocks`, but a short last block is never marked alone.

    Only a full block fails to decode where the header's type size or block size is damaged. The
    short one would be unshuffled or placed wrongly, in a chunk that c-blosc refuses.
    """
    array = ref(plan.arrays[chunk.array])
    first, stop = mark_blocks(plan, chunk, block_bytes, marks)
    full_blocks = array.chunk_bytes // block_bytes
    if first == full_blocks:
        first -= 1
        marks[first] = True
    return first, stop


@cfunc
@nogil
def _add_range(
    chunk: pointer[Chunk], ranges: pointer[Range], start: i64, stop: i64, block: i64
) -> void:
    span = ref(ranges[chunk.first_range + chunk.n_ranges])
    span.offset, span.nbytes, span.block = chunk.offset + start, stop - start, block
    chunk.n_ranges += 1
    chunk.fetched_bytes += stop - start


@cfunc
@nogil
def _choose_raw_runs(
    plan: PlanView, chunk: pointer[Chunk], header_bytes: i64, marks: pointer[u8]
) -> void:
    array = ref(plan.arrays[chunk.array])
    chunk.route, chunk.block_bytes = Route.RAW_RUNS, _RAW_BLOCK_BYTES
    first, stop = mark_blocks(plan, chunk, _RAW_BLOCK_BYTES, marks)
    chunk.n_blocks = stop - first
    block: i64 = first
    while block < stop:
        run = block
        while block < stop and marks[block]:
            marks[block] = False
            block += 1
        if block > run:
            start, end = run * _RAW_BLOCK_BYTES, min(block * _RAW_BLOCK_BYTES, array.chunk_bytes)
            _add_range(chunk, plan.ranges, header_bytes + start, header_bytes + end, run)
        block += 1


@cfunc
@nogil
def _choose_blosc_blocks(plan: PlanView, chunk: pointer[Chunk], marks: pointer[u8]) -> void:
    """Blocks share a range if they follow each other, in the chunk and as they are stored."""
    array = ref(plan.arrays[chunk.array])
    block_bytes = layout_field(chunk.layout, BLOCK_BYTES)
    chunk.route, chunk.block_bytes = Route.BLOSC_BLOCKS, block_bytes
    first, stop = mark_blosc_blocks(plan, chunk, block_bytes, marks)
    last_end: i64 = -1  # of the block before, if that is wanted
    for block in range(first, stop):
        if not marks[block]:
            last_end = -1
            continue
        marks[block] = False
        start, end = block_span(chunk.layout, block)
        if start == last_end:
            plan.ranges[chunk.first_range + chunk.n_ranges - 1].nbytes += end - start
            chunk.fetched_bytes += end - start
        else:
            _add_range(chunk, plan.ranges, start, end, block)
        last_end = end
        chunk.decoded_bytes += min(block_bytes, array.chunk_bytes - block * block_bytes)
        chunk.n_streams += layout_field(chunk.layout, SPLITS)
    chunk.n_blocks = stop - first


@cfunc
@nogil
def _choose_whole(plan: PlanView, chunk: pointer[Chunk], is_regular: bint) -> void:
    array = ref(plan.arrays[chunk.array])
    _add_range(chunk, plan.ranges, 0, chunk.nbytes, 0)
    chunk.route = Route.WHOLE if is_regular else Route.HOST
    chunk.n_blocks, chunk.n_streams, chunk.decoded_bytes = 1, is_regular, array.chunk_bytes
    if is_regular and array.compression == Compression.BLOSC:  # its header is not known yet
        # A stream takes 5 bytes of the frame or more.
        chunk.n_blocks = chunk.n_streams = min(
            max_streams(array.chunk_bytes), chunk.nbytes // 5 + 1
        )


@cfunc
@nogil
def _choose(plan: PlanView, chunk: pointer[Chunk], marks: pointer[u8]) -> void:
    array = ref(plan.arrays[chunk.array])
    if chunk.route == Route.CACHED:
        chunk.n_blocks = 1
    elif chunk.nbytes < 0:
        chunk.route = Route.ABSENT
    elif _is_divisible(array, Compression.NONE) and chunk.nbytes == array.chunk_bytes:
        _choose_raw_runs(plan, chunk, 0, marks)
    elif not chunk.layout:
        _choose_whole(plan, chunk, array.codec >= 0)
    elif layout_field(chunk.layout, KIND) == IRREGULAR:
        _choose_whole(plan, chunk, False)
    elif layout_field(chunk.layout, KIND) == STORED:
        _choose_raw_runs(plan, chunk, HEADER_BYTES, marks)
    else:
        _choose_blosc_blocks(plan, chunk, marks)

    for row in range(chunk.first_placement, chunk.first_placement + chunk.n_placements):
        chunk.n_axes += plan.placements[row].n_axes
    chunk.decoded_bytes = round_up(chunk.decoded_bytes, ALIGN)
    chunk.table_bytes = (
        sizeof(Source)
        + chunk.n_blocks * 8
        + chunk.n_placements * sizeof(Placement)
        + chunk.n_axes * sizeof(Axis)
        + chunk.n_streams * (sizeof(Stream) + 8 * DEVICE_COLUMNS)
    )


def choose_ranges(arrays, chunks, placements, axes, device_limits, decoding, batches: i64):
    """Set each chunk's route and needs, and who decodes it. Returns the ranges, and the Needs."""
    limits: Limits = device_limits._asdict()
    codecs = cast(pointer[CodecLimits], first_row(decoding.codecs, sizeof(CodecLimits)))
    plan = PlanView(arrays, chunks, _NO_RANGES, placements, axes)
    marks: Flags = new_marks(plan)
    table: Ints2 = new_table(LOADS, sizeof(Load) // 8)
    loads = cast(pointer[Load], ref(table[0, 0]))
    count: i64 = 0
    plan.ranges = NULL  # they grow by `realloc`, since NumPy would need the GIL
    try:
        with nogil:
            for row in range(plan.n_chunks):
                if count + len(marks) > plan.n_ranges:
                    plan.n_ranges = max(2 * plan.n_ranges, plan.n_chunks + len(marks))
                    larger = realloc(plan.ranges, plan.n_ranges * sizeof(Range))
                    if not larger:
                        raise MemoryError
                    plan.ranges = cast(pointer[Range], larger)
                chunk = ref(plan.chunks[row])
                chunk.first_range = count
                _choose(plan, chunk, ref(marks[0]))
                weigh_chunk(plan, chunk, ref(limits), codecs, loads)
                count += chunk.n_ranges
        ranges = recycled(count, RANGE)
        kept = first_row(ranges, sizeof(Range))
        share_loads(plan, ref(limits), decoding, table, batches)
        left = leave_gil_if(count >= FEW_LIGHT_ROWS)
        memcpy(kept, plan.ranges, count * sizeof(Range))
        needs = _sum_needs(plan, ref(limits))
        retake_gil(left)
    finally:
        free(plan.ranges)
    return ranges, described.Needs(**needs)


@cfunc
@nogil
def _sum_needs(plan: PlanView, limits: pointer[Limits]) -> Needs:
    needs = Needs(0, 0, 0, 0, 0, 0, -1)
    for row in range(plan.n_chunks):
        chunk = ref(plan.chunks[row])
        needs.fetched_bytes += chunk.fetched_bytes
        needs.chunks_to_load += chunk.n_ranges > 0
        if chunk.host_bytes:
            needs.host_chunks += 1
            needs.packed_bytes += chunk.host_bytes
            needs.largest_for_host = max(needs.largest_for_host, chunk.fetched_bytes)
            if needs.too_large < 0 and is_too_large(chunk, limits):
                needs.too_large = row
        else:
            needs.work_bytes += chunk.decoded_bytes + chunk.scratch_bytes
    return needs
