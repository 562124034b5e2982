"""The host stage's tables: the same work as a device's, but its placements pack the voxels."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cast, cfunc, nogil, pointer, void
from cython.cimports.damacy.agent.arrays import (
    FEW_ROWS,
    Flags,
    Ints,
    Ints2,
    i32,
    i64,
    leave_gil_if,
    new_table,
    retake_gil,
    u8,
)
from cython.cimports.damacy.dtype import Dtype
from cython.cimports.damacy.plan.blosc import LAYOUT_FIELDS
from cython.cimports.damacy.plan.tables import Axis, Chunk, Route, Shuffle, Source, Space, Usage

if not cython.compiled:
    from .crc32c import CRC32C_BYTES
    from .packing import packed_bytes, write_packed
    from .place import plain_placement
    from .ranges import new_marks
    from .streams import (
        FillingView,
        add_stored,
        end_source,
        set_one_block,
        start_source,
    )
    from .views import PlanView


def host_run_end(chunks: Chunk[::1], first: i64, most_bytes: i64):
    """The end of the chunks from `first` on whose packed voxels fit `most_bytes`; one at least."""
    nbytes: i64 = chunks[first].host_bytes
    for row in range(first + 1, len(chunks)):
        nbytes += chunks[row].host_bytes
        if nbytes > most_bytes and chunks[row].host_bytes:
            return row
    return len(chunks)


def list_host_chunks(chunks: Chunk[::1], first: i64, stop: i64, usage: Usage[::1]):
    """The rows that wait for the host stage, their packed bytes, and the most that one has.

    It adds the rows of their tables to `usage`.
    """
    rows: Ints = np.empty(stop - first, np.int64)
    used = ref(usage[0])
    total: i64 = 0
    largest: i64 = 0
    for row in range(first, stop):
        chunk = ref(chunks[row])
        if chunk.host_bytes and not chunk.host_address:
            rows[used.chunks] = row
            used.chunks += 1
            used.blocks += chunk.n_blocks
            used.placements += chunk.n_placements
            used.axes += chunk.n_axes
            used.streams += chunk.n_streams
            total += chunk.host_bytes
            largest = max(largest, chunk.host_bytes)
    return rows.base[: used.chunks], total, largest


@cfunc
@nogil
def _unsigned(itemsize: i64) -> i64:
    if itemsize <= 2:
        return Dtype.U8 if itemsize == 1 else Dtype.U16
    return Dtype.U32 if itemsize == 4 else Dtype.U64


@cfunc
@nogil
def _add_packing(
    out: FillingView, source: pointer[Source], plan: PlanView, chunk: pointer[Chunk]
) -> void:
    """Give the chunk the placements that copy its bits to its `host_address`."""
    used, size, target = out.used, source.itemsize, chunk.host_address
    source.dtype, source.big_endian = _unsigned(size), 0
    is_whole: bint = chunk.host_bytes >= source.nbytes
    source.n_placements = 1 if is_whole else chunk.n_placements
    for i in range(source.n_placements):
        planned = ref(plan.placements[chunk.first_placement + i])
        part, axes = ref(out.placements[used.placements]), out.axes + used.axes
        plain_placement(part)
        part.chunk, part.first_axis, part.dtype = used.chunks, used.axes, source.dtype
        part.target, part.absolute = target, 1
        if is_whole:
            part.source, part.n_axes, axes[0] = 0, 1, Axis(source.nbytes // size, size, size)
        else:
            part.source = planned.source
            part.n_axes = write_packed(axes, plan.axes + planned.first_axis, planned.n_axes, size)
        part.size = 1
        for axis in range(part.n_axes):
            part.size *= axes[axis].extent
        target += packed_bytes(planned, plan.axes, size)
        used.axes += part.n_axes
        used.placements += 1


@cfunc
@nogil
def _add_host_chunks(
    out: FillingView,
    plan: PlanView,
    rows: Ints,
    address: i64,
    crc32c_spans: Ints2,
    marks: pointer[u8],
    layout: i64,
) -> i64:
    for number in range(len(rows)):
        chunk = ref(plan.chunks[rows[number]])
        chunk.host_address = address
        address += chunk.host_bytes
        for i in range(chunk.first_range, chunk.first_range + chunk.n_ranges):
            plan.ranges[i].staged = plan.ranges[i].address
        source = start_source(out, plan, chunk)
        _add_packing(out, source, plan, chunk)
        if chunk.route == Route.HOST or not add_stored(out, source, plan, chunk, marks, layout):
            if chunk.route == Route.BLOSC_BLOCKS:
                return rows[number]
            # The Python codecs decode it, or name its fault.
            source.shuffle, source.n_streams, source.decoded_bytes = Shuffle.NONE, 0, source.nbytes
            set_one_block(out, source, Space.ENCODED, source.decoded_start)
        elif chunk.route == Route.WHOLE and plan.arrays[chunk.array].crc32c:
            crc32c_spans[number, 0] = plan.ranges[chunk.first_range].address
            crc32c_spans[number, 1] = chunk.nbytes - CRC32C_BYTES
        end_source(out, source)
    return -1


def add_host_chunks(filling, tables, rows: Ints, address: i64):
    """Write the tables that decode these chunks, and pack them side by side from `address` on.

    Returns the first row that is damaged or -1, and for each chunk the address and length of what
    its crc32c follows, or zeros.
    """
    out, plan = FillingView(filling), PlanView(*tables)
    marks: Flags = new_marks(plan)
    room: i32[::1] = np.empty(LAYOUT_FIELDS + 2 * len(marks), np.int32)
    layout = cast(i64, ref(room[0]))
    spans: Ints2 = new_table(len(rows), 2)
    left = leave_gil_if(len(rows) + len(marks) >= FEW_ROWS)
    damaged = _add_host_chunks(out, plan, rows, address, spans, ref(marks[0]), layout)
    retake_gil(left)
    return damaged, spans.base
