"""Fills a wave with chunks, gives their ranges a place in it, and lists the moves to there."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil, pointer, sizeof, struct, void
from cython.cimports.damacy.agent.arrays import (
    FEW_LIGHT_ROWS,
    Ints2,
    first_row,
    i64,
    leave_gil_if,
    retake_gil,
    round_up,
)
from cython.cimports.damacy.plan.tables import ALIGN, Chunk, Limits, Range, Usage
from cython.cimports.damacy.plan.waves import (
    LONGEST_MOVE,
    MAX_MOVE_GAP,
    MOVE_BYTES,
    MOVE_COLUMNS,
    MOVE_ON_GPU,
    MOVE_ROW_BYTES,
    MOVE_SOURCE,
    MOVE_TARGET,
    VERDICT_BYTES,
    WaveRules,
)

if not cython.compiled:
    from .views import PlanView


Moves = struct(rows=pointer[i64], count=i64, run=i64)  # the run is that of the last


@cfunc
@nogil
def _table_room(table_bytes: i64, staged_bytes: i64) -> i64:
    return table_bytes + (staged_bytes // LONGEST_MOVE + 1) * MOVE_ROW_BYTES + VERDICT_BYTES


def table_room(usage):
    """What a wave's tables take, with all that a device may put after them."""
    used = cast(pointer[Usage], first_row(usage, sizeof(Usage)))
    return _table_room(used.table_bytes, used.staged_bytes)


@cfunc
@nogil
def _needs(chunk: pointer[Chunk], staged_bytes: i64, table_bytes: i64) -> tuple[i64, i64]:
    """The most that a wave's fetched bytes and its tables take, once it has this chunk too."""
    ranges: i64 = 1 if chunk.host_bytes else chunk.n_ranges
    staged: i64 = (
        staged_bytes + (chunk.host_bytes or chunk.fetched_bytes) + (2 * ranges + 1) * ALIGN
    )
    tables: i64 = table_bytes + chunk.table_bytes + ranges * MOVE_ROW_BYTES
    return staged, _table_room(tables, staged)


@cfunc
@nogil
def input_bytes(chunk: pointer[Chunk]) -> i64:
    staged, tables = _needs(chunk, 0, 0)
    return staged + tables


def lone_input_bytes(chunks: Chunk[::1], row: i64):
    """What a chunk's fetched bytes and tables take in a wave of its own."""
    return input_bytes(ref(chunks[row]))


@cfunc
@nogil
def is_too_large(chunk: pointer[Chunk], limits: pointer[Limits]) -> bint:
    """For a wave of its own."""
    stored, decoded = input_bytes(chunk), 0 if chunk.host_bytes else chunk.decoded_bytes
    return (
        stored > limits.lone_input_bytes
        or decoded > limits.lone_decoded_bytes
        or stored + decoded > limits.lone_total_bytes
    )


@cfunc
@nogil
def _move(moves: pointer[Moves], span: pointer[Range], used: pointer[Usage], spare: i64) -> i64:
    """Give a range its place. Returns the gap by which it joined the last move, at most `spare`."""
    source: i64 = span.gpu_address or span.address
    move: pointer[i64] = moves.rows + MOVE_COLUMNS * max(moves.count - 1, 0)
    gap: i64 = -1
    if moves.count and moves.run == span.run:
        gap = source - move[MOVE_SOURCE] - move[MOVE_BYTES]
    if 0 <= gap <= min(MAX_MOVE_GAP, max(spare, ALIGN)):
        span.staged = used.staged_bytes + gap
        move[MOVE_BYTES] += gap + span.nbytes
    else:
        span.staged, gap = round_up(used.staged_bytes, ALIGN) + source % ALIGN, 0
        move = moves.rows + MOVE_COLUMNS * moves.count
        move[MOVE_SOURCE], move[MOVE_TARGET], move[MOVE_BYTES] = source, span.staged, span.nbytes
        move[MOVE_ON_GPU] = span.gpu_address != 0
        moves.count, moves.run = moves.count + 1, span.run
        used.table_bytes += MOVE_ROW_BYTES
    used.staged_bytes = span.staged + span.nbytes
    return gap


@cfunc
@nogil
def _stage_packed(
    chunk: pointer[Chunk], rules: pointer[WaveRules], used: pointer[Usage], moves: pointer[Moves]
) -> void:
    """Give the voxels that the host stage has packed their place. A failed batch has none."""
    span = declare(Range)
    span.address = span.staged = chunk.host_address
    span.nbytes, span.gpu_address, span.run = chunk.host_bytes, 0, -1
    if rules.lists_moves and span.address:
        _move(moves, ref(span), used, 0)
    else:
        used.staged_bytes += span.nbytes
    chunk.host_staged = span.staged


@cfunc
@nogil
def _reserve(chunk: pointer[Chunk], used: pointer[Usage]) -> void:
    used.chunks += 1
    used.placements += chunk.n_placements
    used.axes += chunk.n_axes
    used.table_bytes += chunk.table_bytes
    if chunk.host_bytes:
        used.blocks += 1
        return
    used.blocks += chunk.n_blocks
    used.streams += chunk.n_streams
    used.decoded_bytes += chunk.decoded_bytes
    used.scratch_bytes += chunk.scratch_bytes


def take_chunks(tables, first: i64, stop: i64, device_limits, wave_rules, usage):
    """Add chunks from `first` on while they fit; an empty wave takes any one.

    Their ranges have their addresses. Returns the first chunk left, and the moves.
    """
    plan = PlanView(*tables)
    limits: Limits = device_limits._asdict()
    rules: WaveRules = wave_rules._asdict()
    last = ref(plan.chunks[stop - 1])
    most: i64 = last.first_range + last.n_ranges - plan.chunks[first].first_range
    room: Ints2 = np.empty((most + 1, MOVE_COLUMNS), np.int64)
    used = cast(pointer[Usage], first_row(usage, sizeof(Usage)))
    moves = Moves(ref(room[0, 0]), 0, 0)
    left = leave_gil_if(most >= FEW_LIGHT_ROWS)
    rest = _take(plan, first, stop, ref(limits), ref(rules), used, ref(moves))
    retake_gil(left)
    return rest, room.base[: moves.count]


@cfunc
@nogil
def _take(
    plan: PlanView,
    first: i64,
    stop: i64,
    limits: pointer[Limits],
    rules: pointer[WaveRules],
    used: pointer[Usage],
    moves: pointer[Moves],
) -> i64:
    for row in range(first, stop):
        chunk = ref(plan.chunks[row])
        staged, tables = _needs(chunk, used.staged_bytes, used.table_bytes)
        spare: i64 = limits.input_bytes - staged - tables
        work: i64 = 0 if chunk.host_bytes else chunk.decoded_bytes + chunk.scratch_bytes
        if used.chunks and (
            spare < 0
            or tables > rules.table_bytes
            or used.decoded_bytes + used.scratch_bytes + work > limits.work_bytes
            or used.chunks >= limits.chunks
        ):
            return row

        if chunk.host_bytes:
            _stage_packed(chunk, rules, used, moves)
        for i in range(0 if chunk.host_bytes else chunk.n_ranges):
            span = ref(plan.ranges[chunk.first_range + i])
            span.staged = span.address
            if rules.lists_moves:
                spare -= _move(moves, span, used, spare // 2)  # long moves take table rows too
            else:
                used.staged_bytes += span.nbytes
        _reserve(chunk, used)
    return stop
