"""How a call divides its scratch, and which kernels it launches."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from damacy.devices.cuda.decoder import DecoderCall
from damacy.devices.cuda.zstd import program

_ALIGNMENT = 128
_MIN_MATCH = 3
_FULL_BLOCK_BYTES = 128 << 10
_DENSE_GRID = 512


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    threads: int
    words: tuple[int, ...]


def _capacity(streams: int, total: int) -> tuple[int, int]:
    """Blocks, and rounds of sequences. The rounds suffice even if every match is the shortest."""
    blocks = program.SPARE_BLOCKS * streams + total // program.BYTES_PER_BLOCK
    return blocks, blocks + total // (_MIN_MATCH * program.ROUND_SEQUENCES)


def _part_bytes(streams: int, total: int) -> list[int]:
    blocks, rounds = _capacity(streams, total)
    return [
        rounds * program.ROUND_BYTES,
        program.COUNTERS_BYTES,
        streams * program.JOB_BYTES,
        blocks * program.BLOCK_BYTES,
    ]


def scratch_bytes(streams: int, total: int) -> int:
    """At any alignment: 1.37 for each decoded byte, and 656 for each stream."""
    return _ALIGNMENT + sum(_part_bytes(streams, total))


def launches(call: DecoderCall, tuning: program.Tuning) -> list[Launch]:
    streams, total = call.streams, call.total
    if not streams:
        return []
    start = call.scratch + -call.scratch % _ALIGNMENT
    rounds, counters, jobs, blocks, _ = itertools.accumulate(
        _part_bytes(streams, total), initial=start
    )
    max_blocks, max_rounds = _capacity(streams, total)
    # If the blocks are smaller than usual, each warp takes several groups.
    usual_blocks = min(
        streams * -(-call.longest // _FULL_BLOCK_BYTES), streams + total // _FULL_BLOCK_BYTES
    )
    groups = max(1, -(-2 * usual_blocks // tuning.group_blocks))
    described = counters, jobs, blocks, max_blocks
    parsed = *described, max_rounds, streams, *call.columns
    parse_grid, dense_grid = -(-streams // program.PARSE_THREADS), min(streams, _DENSE_GRID)
    return [
        Launch("zstd_reset", (1, 1), 1, (counters,)),
        Launch("zstd_parse", (parse_grid, 1), program.PARSE_THREADS, parsed),
        Launch("zstd_entropy", (groups, 2), 32, (*described, rounds)),
        Launch("zstd_execute", (streams, 1), tuning.threads, (jobs, blocks, rounds)),
        Launch("zstd_dense", (dense_grid, 1), tuning.threads, (counters, jobs, streams, rounds)),
    ]
