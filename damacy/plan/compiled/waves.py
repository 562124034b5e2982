"""Fills a wave with chunks, gives their ranges a place in it, and merges them into reads."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cfunc, nogil, pointer, struct, void
from cython.cimports.damacy.agent.arrays import FEW_ROWS, Ints3, i64, round_up
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.plan.supply import ByteSource
from cython.cimports.damacy.plan.tables import ALIGN, Chunk, Limits, Route, Usage
from cython.cimports.damacy.plan.waves import (
    DIRECT_ALIGNMENT,
    LONGEST_MOVE,
    MOVE_ALIGNMENT,
    MOVE_BYTES,
    MOVE_ROW_BYTES,
    MOVE_SOURCE,
    MOVE_TARGET,
    MOVE_WAY,
    VERDICT_BYTES,
    WaveBuffer,
)

if not cython.compiled:
    from .views import PlanView, SupplyView


# Tables with four columns, one for each Way. Since CACHED has no reads, its table holds the moves.
Lists = struct(rows=pointer[i64], most=i64, counts=i64[4])


@cfunc
@nogil
def _input_bytes(chunk: pointer[Chunk], padding: i64) -> i64:
    moves = chunk.fetched_bytes // LONGEST_MOVE * MOVE_ROW_BYTES
    fixed = ALIGN + VERDICT_BYTES
    return chunk.fetched_bytes + chunk.table_bytes + chunk.n_ranges * padding + moves + fixed


def lone_input_bytes(chunks: Chunk[::1], row: i64, padding: i64):
    """The buffer that a chunk needs in a wave of its own."""
    return _input_bytes(ref(chunks[row]), padding)


@cfunc
@nogil
def is_too_large(chunk: pointer[Chunk], limits: pointer[Limits], padding: i64) -> bint:
    """For a wave of its own."""
    stored = _input_bytes(chunk, padding)
    return (
        stored > limits.lone_input_bytes
        or chunk.decoded_bytes > limits.lone_decoded_bytes
        or stored + chunk.decoded_bytes > limits.lone_total_bytes
    )


@cfunc
@nogil
def _last_row(lists: pointer[Lists], way: i64) -> pointer[i64]:
    """Of an empty table, where the first will be."""
    return lists.rows + 4 * (way * lists.most + max(lists.counts[way] - 1, 0))


@cfunc
@nogil
def _append(lists: pointer[Lists], way: i64, a: i64, b: i64, c: i64, d: i64) -> void:
    lists.counts[way] += 1
    row = _last_row(lists, way)
    row[0], row[1], row[2], row[3] = a, b, c, d


@cfunc
@nogil
def _add_moves(lists: pointer[Lists], way: i64, source: i64, target: i64, size: i64) -> void:
    if lists.counts[ByteSource.CACHED]:
        last = _last_row(lists, ByteSource.CACHED)
        joined = target + size - last[MOVE_TARGET]
        same_shift: bint = source - last[MOVE_SOURCE] == target - last[MOVE_TARGET]
        if last[MOVE_WAY] == way and same_shift and joined <= LONGEST_MOVE:
            last[MOVE_BYTES] = joined
            return
    done: i64 = 0
    while done < size:
        length = min(size - done, LONGEST_MOVE)
        _append(lists, ByteSource.CACHED, way, source + done, target + done, length)
        done += length


@cfunc
@nogil
def _align_direct_reads(lists: pointer[Lists], file_bytes: pointer[i64]) -> void:
    for row in range(lists.counts[ByteSource.DIRECT]):
        read = lists.rows + 4 * (ByteSource.DIRECT * lists.most + row)
        head = read[OFFSET] % DIRECT_ALIGNMENT
        stop = read[OFFSET] + read[LENGTH]
        stop = max(stop, min(round_up(stop, DIRECT_ALIGNMENT), file_bytes[read[BLOB]]))
        read[OFFSET], read[TARGET] = read[OFFSET] - head, read[TARGET] - head
        read[LENGTH] = stop - read[OFFSET]


def take_chunks(tables, sources, first: i64, device_limits, lease, usage: Usage[::1], rows: i64):
    """Add chunks from `first` on while they fit; an empty wave takes any one.

    Returns the first chunk left; the reads into staging, its twin and the cache; and the moves.
    `rows` is a measure of the work.
    """
    plan, supply = PlanView(*tables), SupplyView(*sources)
    limits: Limits = device_limits._asdict()
    buffer: WaveBuffer = lease._asdict()
    most: i64 = plan.n_ranges - plan.chunks[first].first_range
    if buffer.lists_moves:
        most += max(limits.input_bytes, plan.chunks[first].fetched_bytes) // LONGEST_MOVE
    room: Ints3 = np.empty((4, most, 4), np.int64)
    lists = Lists(ref(room[0, 0, 0]), most, [0, 0, 0, 0])
    if rows < FEW_ROWS:
        stop = _take(plan, supply, first, ref(limits), ref(buffer), ref(usage[0]), ref(lists))
    else:
        with nogil:
            stop = _take(plan, supply, first, ref(limits), ref(buffer), ref(usage[0]), ref(lists))
    listed, counts = room.base, lists.counts
    return (
        stop,
        listed[ByteSource.STAGING, : counts[ByteSource.STAGING]],
        listed[ByteSource.DIRECT, : counts[ByteSource.DIRECT]],
        listed[ByteSource.ADMITTED, : counts[ByteSource.ADMITTED]],
        listed[ByteSource.CACHED, : counts[ByteSource.CACHED]],
    )


@cfunc
@nogil
def _take(
    plan: PlanView,
    supply: SupplyView,
    first: i64,
    limits: pointer[Limits],
    buffer: pointer[WaveBuffer],
    used: pointer[Usage],
    lists: pointer[Lists],
) -> i64:
    row: i64 = first
    last_way: i64 = -1
    while row < plan.n_chunks:
        chunk, way = ref(plan.chunks[row]), supply.way[row]
        host_bytes = chunk.decoded_bytes if chunk.route == Route.HOST else 0
        spare: i64 = limits.input_bytes - used.staged_bytes - used.table_bytes - used.host_bytes
        spare -= _input_bytes(chunk, buffer.range_padding) + host_bytes
        work = used.decoded_bytes + used.scratch_bytes + chunk.decoded_bytes + chunk.scratch_bytes
        if used.chunks and (spare < 0 or work > limits.work_bytes or used.chunks >= limits.chunks):
            break

        moves_before = lists.counts[ByteSource.CACHED]
        if way == ByteSource.ADMITTED:
            at = supply.home[row] - buffer.cache_address
            _append(lists, way, chunk.file, chunk.offset, chunk.nbytes, at)
        for i in range(chunk.n_ranges):
            span = ref(plan.ranges[chunk.first_range + i])
            if way >= ByteSource.CACHED:
                address = supply.home[row] + span.offset - chunk.offset
                if not buffer.lists_moves:
                    span.staged = address - buffer.address
                    continue
                skew: i64 = (address - used.staged_bytes) % MOVE_ALIGNMENT
                last = _last_row(lists, ByteSource.CACHED)
                source = address - buffer.cache_address
                if last_way != ByteSource.CACHED or last[MOVE_SOURCE] + last[MOVE_BYTES] != source:
                    skew += MOVE_ALIGNMENT  # moves are rounded out, and must not meet
                span.staged, last_way = used.staged_bytes + skew, ByteSource.CACHED
            else:
                last = _last_row(lists, way)
                gap: i64 = -1
                if last_way == way and last[BLOB] == chunk.file:
                    gap = span.offset - last[OFFSET] - last[LENGTH]
                if (
                    0 <= gap <= min(plan.arrays[chunk.array].request_bytes, max(spare, 0))
                    and last[LENGTH] + gap + span.nbytes <= buffer.max_read_bytes
                ):
                    span.staged = used.staged_bytes + gap
                    last[LENGTH] += gap + span.nbytes
                    spare -= gap
                else:
                    span.staged = round_up(used.staged_bytes, ALIGN)
                    if way == ByteSource.DIRECT:
                        span.staged = round_up(span.staged, DIRECT_ALIGNMENT)
                        span.staged += span.offset % DIRECT_ALIGNMENT
                    at = buffer.start + span.staged
                    _append(lists, way, chunk.file, span.offset, span.nbytes, at)
                source, last_way = buffer.start + span.staged, way
            used.staged_bytes = span.staged + span.nbytes
            if buffer.lists_moves:
                _add_moves(lists, last_way, source, span.staged, span.nbytes)

        used.chunks += 1
        used.blocks += chunk.n_blocks
        used.placements += chunk.n_placements
        used.axes += chunk.n_axes
        used.streams += chunk.n_streams
        moves = lists.counts[ByteSource.CACHED] - moves_before
        used.table_bytes += chunk.table_bytes + moves * MOVE_ROW_BYTES
        used.decoded_bytes += chunk.decoded_bytes
        used.scratch_bytes += chunk.scratch_bytes
        used.host_bytes += host_bytes
        row += 1
    _align_direct_reads(lists, supply.file_bytes)
    return row
