"""The rules by which a wave is filled with chunks."""

from __future__ import annotations

from typing import NamedTuple

from damacy.agent.arrays import Ints
from damacy.plan.tables import Usage, Work

MAX_SEGMENTS = 64
VERDICT_BYTES = 16 * MAX_SEGMENTS  # that a device may put after the tables

# A move takes fetched bytes from the chunk store to their offset in the wave on the GPU. Its source
# is a host address, unless it is ON_GPU already. Source and target are equally far from a multiple
# of ALIGN, and a move may be rounded out to those.
MOVE_SOURCE, MOVE_TARGET, MOVE_BYTES, MOVE_ON_GPU, MOVE_COLUMNS = range(5)
MAX_MOVE_GAP = 20 << 10  # so many unwanted bytes are moved too, if that saves a move
# A device may put the moves after the tables, cut to this length and with this size each.
LONGEST_MOVE, MOVE_ROW_BYTES = 1 << 20, 24

# Columns of a table of framed ranges: those in GPU memory whose headers the host must see.
FRAMED_ADDRESS, FRAMED_BYTES, FRAMED_IS_BLOSC = range(3)


class WaveRules(NamedTuple):
    """How the engine fills waves, besides the device's limits."""

    table_bytes: int  # of a wave, with all that a device puts after them
    lists_moves: bool  # else the device reads fetched bytes where they are


class Filling(NamedTuple):
    """A wave's tables while they are written."""

    work: Work
    usage: Usage  # the rows and bytes filled so far
    decoded_addresses: Ints  # of the batch's chunks, in the cache of decoded chunks
