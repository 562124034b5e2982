"""The rules by which a wave is filled with chunks."""

from __future__ import annotations

from typing import NamedTuple

from damacy.plan.supply import ChunkSources
from damacy.plan.tables import ALIGN, Usage, Work

MAX_SEGMENTS = 64
VERDICT_BYTES = 16 * MAX_SEGMENTS  # that a device may put after the tables
DIRECT_ALIGNMENT = 4096  # of a direct read's offset, length and target

# A move takes bytes to their place in the wave on the GPU, where one copy of the buffer will not
# do. Its source is an offset in the staging buffer, its twin or the cache, as its Way says.
MOVE_WAY, MOVE_SOURCE, MOVE_TARGET, MOVE_BYTES = range(4)
MOVE_ALIGNMENT = 16  # source and target are equally far from a multiple of this
MOVE_ROW_BYTES = 32
LONGEST_MOVE = 1 << 20


class WaveBuffer(NamedTuple):
    """A wave's lease, and the rules for filling it."""

    start: int  # in the staging region
    address: int
    cache_address: int
    lists_moves: bool  # else the device reads cached bytes where they are
    range_padding: int
    max_read_bytes: int


class Filling(NamedTuple):
    """A wave's tables while they are written."""

    work: Work
    usage: Usage  # the rows and bytes filled so far
    staged: int  # address of the wave's buffer
    supply: ChunkSources


def range_padding(has_direct: bool) -> int:
    """Return what a range may cost a wave, besides its bytes."""
    return ALIGN + 2 * MOVE_ROW_BYTES + (2 * DIRECT_ALIGNMENT if has_direct else 0)
