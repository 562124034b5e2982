"""Fills a wave with chunks, gives their ranges a place in it, and merges them into reads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.agent.compiled import Ints, Ints2, Ints3, Sized, brief, inlined, lean, round_up
from damacy.plan.supply import Supply, Way
from damacy.plan.tables import ALIGN, Chunk, Chunks, Limits, Plan, Route, Usage

MAX_SEGMENTS = 64
VERDICT_BYTES = 16 * MAX_SEGMENTS  # that a device may put after the tables
DIRECT_ALIGNMENT = 4096  # of a direct read's offset, length and target

# A move takes bytes to their place in the wave on the GPU, where one copy of the buffer will not
# do. Its source is an offset in the staging buffer, its twin or the cache, as its Way says.
MOVE_WAY, MOVE_SOURCE, MOVE_TARGET, MOVE_BYTES = range(4)
MOVE_ALIGNMENT = 16  # source and target are equally far from a multiple of this
_MOVE_ROW_BYTES = 32
_LONGEST_MOVE = 1 << 20
_MOVES = Way.CACHED.value  # their place among the tables of reads, since that way has none


class Buffer(NamedTuple):
    """A wave's lease, and the rules for filling it."""

    start: int  # in the staging region
    address: int
    cache_address: int
    lists_moves: bool  # else the device reads cached bytes where they are
    range_padding: int
    max_read_bytes: int


def range_padding(has_direct: bool) -> int:
    """What a range may cost a wave, besides its bytes."""
    return ALIGN + 2 * _MOVE_ROW_BYTES + (2 * DIRECT_ALIGNMENT if has_direct else 0)


@inlined
def _input_bytes(chunk: Chunk, padding: int) -> int:
    moves = chunk.fetched_bytes // _LONGEST_MOVE * _MOVE_ROW_BYTES
    fixed = ALIGN + VERDICT_BYTES
    return int(chunk.fetched_bytes + chunk.table_bytes + chunk.n_ranges * padding + moves + fixed)


@brief
def lone_input_bytes(chunks: Chunks, row: int, padding: int) -> int:
    """The buffer that a chunk needs in a wave of its own."""
    return _input_bytes(chunks[row], padding)


@lean
def first_too_large(chunks: Chunks, limits: Limits, padding: int) -> int:
    """For a wave of its own; -1 if all fit."""
    for row, chunk in enumerate(chunks):
        stored = _input_bytes(chunk, padding)
        if (
            stored > limits.lone_input_bytes
            or chunk.decoded_bytes > limits.lone_decoded_bytes
            or stored + chunk.decoded_bytes > limits.lone_total_bytes
        ):
            return row
    return -1


@inlined
def _append(tables: Ints3, counts: Ints, table: int, a: int, b: int, c: int, d: int) -> None:
    row = tables[table, counts[table]]
    row[0], row[1], row[2], row[3] = a, b, c, d
    counts[table] += 1


@inlined
def _add_moves(tables: Ints3, counts: Ints, way: int, source: int, target: int, size: int) -> None:
    if counts[_MOVES]:
        last = tables[_MOVES, counts[_MOVES] - 1]
        joined = target + size - last[MOVE_TARGET]
        same_shift = source - last[MOVE_SOURCE] == target - last[MOVE_TARGET]
        if last[MOVE_WAY] == way and same_shift and joined <= _LONGEST_MOVE:
            last[MOVE_BYTES] = joined
            return
    for done in range(0, size, _LONGEST_MOVE):
        length = min(size - done, _LONGEST_MOVE)
        _append(tables, counts, _MOVES, way, source + done, target + done, length)


@inlined
def _align_direct_reads(reads: Ints2, file_bytes: Ints) -> None:
    for read in reads:
        head = read[OFFSET] % DIRECT_ALIGNMENT
        stop = read[OFFSET] + read[LENGTH]
        stop = max(stop, min(round_up(stop, DIRECT_ALIGNMENT), file_bytes[read[BLOB]]))
        read[OFFSET], read[TARGET] = read[OFFSET] - head, read[TARGET] - head
        read[LENGTH] = stop - read[OFFSET]


@Sized
def take_chunks(
    plan: Plan, supply: Supply, first: int, limits: Limits, buffer: Buffer, usage: Usage
) -> tuple[int, Ints2, Ints2, Ints2, Ints2]:
    """Add chunks from `first` on while they fit; an empty wave takes any one.

    Returns the first chunk left; the reads into staging, its twin and the cache; and the moves.
    """
    used = usage[0]
    most = len(plan.ranges) - plan.chunks[first].first_range
    if buffer.lists_moves:
        most += max(limits.input_bytes, plan.chunks[first].fetched_bytes) // _LONGEST_MOVE
    tables, counts = np.empty((4, most, 4), np.int64), np.zeros(4, np.int64)
    row, last_way = first, -1
    while row < len(plan.chunks):
        chunk, way = plan.chunks[row], supply.way[row]
        host_bytes = chunk.decoded_bytes if chunk.route == Route.HOST else 0
        spare = limits.input_bytes - used.staged_bytes - used.table_bytes - used.host_bytes
        spare -= _input_bytes(chunk, buffer.range_padding) + host_bytes
        work = used.decoded_bytes + used.scratch_bytes + chunk.decoded_bytes + chunk.scratch_bytes
        if used.chunks and (spare < 0 or work > limits.work_bytes or used.chunks >= limits.chunks):
            break

        moves_before = counts[_MOVES]
        if way == Way.ADMITTED:
            at = supply.home[row] - buffer.cache_address
            _append(tables, counts, way, chunk.file, chunk.offset, chunk.nbytes, at)
        for span in plan.ranges[chunk.first_range : chunk.first_range + chunk.n_ranges]:
            if way >= Way.CACHED:
                address = supply.home[row] + span.offset - chunk.offset
                if not buffer.lists_moves:
                    span.staged = address - buffer.address
                    continue
                skew = (address - used.staged_bytes) % MOVE_ALIGNMENT
                last = tables[_MOVES, max(counts[_MOVES] - 1, 0)]
                source = address - buffer.cache_address
                if last_way != Way.CACHED or last[MOVE_SOURCE] + last[MOVE_BYTES] != source:
                    skew += MOVE_ALIGNMENT  # moves are rounded out, and must not meet
                span.staged, last_way = used.staged_bytes + skew, Way.CACHED.value
            else:
                last, gap = tables[way, max(counts[way] - 1, 0)], -1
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
                    if way == Way.DIRECT:
                        span.staged = round_up(span.staged, DIRECT_ALIGNMENT)
                        span.staged += span.offset % DIRECT_ALIGNMENT
                    at = buffer.start + span.staged
                    _append(tables, counts, way, chunk.file, span.offset, span.nbytes, at)
                source, last_way = buffer.start + span.staged, way
            used.staged_bytes = span.staged + span.nbytes
            if buffer.lists_moves:
                _add_moves(tables, counts, last_way, source, span.staged, span.nbytes)

        used.chunks += 1
        used.blocks += chunk.n_blocks
        used.placements += chunk.n_placements
        used.axes += chunk.n_axes
        used.streams += chunk.n_streams
        used.table_bytes += chunk.table_bytes + (counts[_MOVES] - moves_before) * _MOVE_ROW_BYTES
        used.decoded_bytes += chunk.decoded_bytes
        used.scratch_bytes += chunk.scratch_bytes
        used.host_bytes += host_bytes
        row += 1

    direct = tables[Way.DIRECT.value, : counts[Way.DIRECT.value]]
    _align_direct_reads(direct, supply.file_bytes)
    staging = tables[Way.STAGING.value, : counts[Way.STAGING.value]]
    admitted = tables[Way.ADMITTED.value, : counts[Way.ADMITTED.value]]
    return row, staging, direct, admitted, tables[_MOVES, : counts[_MOVES]]
