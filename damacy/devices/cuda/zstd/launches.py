"""How a call divides its scratch, and which kernels it launches."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from damacy.devices.cuda.decoder import DecoderCall, Launch
from damacy.devices.cuda.host_share import SMALL_STREAM_BYTES
from damacy.devices.cuda.zstd import program
from damacy.devices.cuda.zstd.spreading import CELL_BYTES, DEFAULT_SPREADING, Spreading

_ALIGNMENT = 128
_MIN_MATCH = 3
_FULL_BLOCK_BYTES = 128 << 10
_DENSE_GRID = 512
_USUAL_SHARE_OF_ROUNDS = 0.58  # noisy 16-bit images take 0.5


class _Parts(NamedTuple):
    """Of every call's scratch: their sizes, or their addresses."""

    rounds: int
    counters: int
    jobs: int
    blocks: int


class _SpreadParts(NamedTuple):
    """These follow them if streams are spread, and the cells take the rest."""

    segments: int
    extents: int
    ranks: int
    lengths: int


def _capacity(streams: int, total: int) -> tuple[int, int]:
    """Blocks, and rounds of sequences. The rounds suffice even if every match is the shortest."""
    blocks = program.SPARE_BLOCKS * streams + total // program.BYTES_PER_BLOCK
    return blocks, blocks + total // (_MIN_MATCH * program.ROUND_SEQUENCES)


def _least_rounds(streams: int, longest: int, total: int, spreading: Spreading) -> int:
    """Few writers fill half of the capacity, so a call of small streams may have less.

    Streams that find no room are decoded in a second turn. The first leaves less unused than one
    stream may take, so two suffice for any bytes.
    """
    _, rounds = _capacity(streams, total)
    if longest > SMALL_STREAM_BYTES or longest >= spreading.least_bytes:
        return rounds
    for_two_turns = -(-(rounds + _capacity(1, longest)[1]) // 2)
    return min(rounds, max(for_two_turns, int(rounds * _USUAL_SHARE_OF_ROUNDS)))


def _part_bytes(streams: int, total: int, rounds: int) -> _Parts:
    blocks, _ = _capacity(streams, total)
    return _Parts(
        rounds * program.ROUND_BYTES,
        program.COUNTERS_BYTES,
        streams * program.JOB_BYTES,
        blocks * program.BLOCK_BYTES,
    )


def _spread_part_bytes(streams: int, total: int, spreading: Spreading) -> _SpreadParts:
    blocks, _ = _capacity(streams, total)
    segments = 1 + streams + (total >> spreading.least_segment_log)
    return _SpreadParts(
        segments * program.SEGMENT_BYTES, blocks * program.EXTENT_BYTES, 4 * segments, 4 * streams
    )


def scratch_bytes(
    streams: int, longest: int, total: int, spreading: Spreading = DEFAULT_SPREADING
) -> int:
    """At any alignment: 656 for each stream, and 1.37 for each decoded byte, or 0.8 in turns.

    If a stream is long enough to be spread, 0.5 more for each byte, up to 256 MiB.
    """
    rounds = _least_rounds(streams, longest, total, spreading)
    nbytes = _ALIGNMENT + sum(_part_bytes(streams, total, rounds))
    if longest >= spreading.least_bytes:
        nbytes += sum(_spread_part_bytes(streams, total, spreading))
        nbytes += _ALIGNMENT + CELL_BYTES * spreading.least_cells(total)
    return nbytes


def launches(
    call: DecoderCall, tuning: program.Tuning, spreading: Spreading = DEFAULT_SPREADING
) -> list[Launch]:
    streams, total = call.streams, call.total
    if not streams:
        return []
    max_blocks, enough_rounds = _capacity(streams, total)
    room = call.scratch_bytes - _ALIGNMENT - sum(_part_bytes(streams, total, rounds=0))
    max_rounds = min(enough_rounds, room // program.ROUND_BYTES)
    *addresses, end = itertools.accumulate(
        _part_bytes(streams, total, max_rounds), initial=_aligned(call.scratch)
    )
    rounds, counters, jobs, blocks = addresses
    # If the blocks are smaller than usual, each warp takes several groups.
    groups = max(1, -(-2 * _usual_blocks(call) // tuning.group_blocks))
    described = counters, jobs, blocks, max_blocks
    least_spread = spreading.least_bytes_in(total)
    spreads = call.longest >= least_spread
    parsed = *described, max_rounds, streams, *call.columns, least_spread if spreads else 0
    parse_grid = streams if spreads else -(-streams // program.PARSE_THREADS)
    dense_grid = min(streams, _DENSE_GRID)
    each_turn = [
        Launch("zstd_parse", (parse_grid, 1), program.PARSE_THREADS, parsed),
        Launch("zstd_entropy", (groups, 2), 32, (*described, rounds)),
        Launch("zstd_execute", (streams, 1), tuning.threads, (jobs, blocks, rounds, 0)),
        Launch("zstd_dense", (dense_grid, 1), tuning.threads, (counters, jobs, streams, rounds)),
    ]
    listed = []
    for turn in range(1 if max_rounds == enough_rounds else 2):
        listed += [Launch("zstd_reset", (1, 1), 1, (counters, turn)), *each_turn]
    if spreads:
        listed += _spread_launches(call, _Parts(*addresses), end, tuning, spreading)
    return listed


def _spread_launches(
    call: DecoderCall, parts: _Parts, start: int, tuning: program.Tuning, spreading: Spreading
) -> list[Launch]:
    """`start` is the address of the scratch that `parts` leave free."""
    streams, total, threads = call.streams, call.total, tuning.threads
    rounds, counters, jobs, blocks = parts
    segments, extents, ranks, lengths, end = itertools.accumulate(
        _spread_part_bytes(streams, total, spreading), initial=start
    )
    cells = _aligned(end)
    room = (call.scratch + call.scratch_bytes - cells) // CELL_BYTES
    segment_log, max_segments, width = spreading.passes(streams, total, room)
    described = counters, jobs, blocks, _capacity(streams, total)[0], extents
    placed = counters, jobs, blocks, extents, lengths, max_segments, segment_log
    ranked = counters, jobs, extents, lengths, segments, ranks, segment_log
    each_block, each_stream = (max(1, _usual_blocks(call)), 1), (streams, 1)
    tiles = -(-(1 << segment_log) // (threads * tuning.rows))

    listed = [
        Launch("zstd_measure", each_block, threads, (*described, rounds)),
        Launch("zstd_place", each_stream, threads, placed),
        Launch("zstd_rank", each_stream, threads, ranked),
    ]
    for first_rank in range(0, max_segments, width):
        its = counters, jobs, segments, cells, first_rank, segment_log
        listed += [
            Launch("zstd_link", (width, 1), threads, (*its, blocks, extents, rounds)),
            Launch("zstd_resolve", (tiles, width), threads, (*its, ranks)),
        ]
    return [*listed, Launch("zstd_verify", each_block, threads, described)]


def _usual_blocks(call: DecoderCall) -> int:
    return min(
        call.streams * -(-call.longest // _FULL_BLOCK_BYTES),
        call.streams + call.total // _FULL_BLOCK_BYTES,
    )


def _aligned(address: int) -> int:
    return address + -address % _ALIGNMENT
