"""The rules by which a wave is filled with chunks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.arrays import Ints, Records
from damacy.plan.tables import AXIS, PLACEMENT, SOURCE, STREAM, Usage, Work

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

WORK_TABLES = {  # as in Work, by their counts in USAGE
    "chunks": SOURCE,
    "blocks": np.dtype(np.int64),
    "placements": PLACEMENT,
    "axes": AXIS,
    "streams": STREAM,
}


class WaveRules(NamedTuple):
    """How the engine fills waves, besides the device's limits."""

    table_bytes: int  # of a wave, with all that a device puts after them
    lists_moves: bool  # else the device reads fetched bytes where they are


class Filling(NamedTuple):
    """A wave's tables while they are written."""

    work: Work
    usage: Usage  # the rows and bytes filled so far
    decoded_addresses: Ints  # of the batch's chunks, in the cache of decoded chunks
    codecs: Records  # CODEC_LIMITS, of whoever decodes the streams
    safe_zstd: bool  # it takes any bytes as zstd, and reads a blosc stream's size itself


def empty_work(reserved: Usage, buffer: NDArray[np.uint8] | None = None) -> Work:
    """Place the tables side by side, so that one copy takes them to a GPU."""
    counts = [int(reserved[0][name]) for name in WORK_TABLES]
    if buffer is None:
        sizes = (
            count * dtype.itemsize
            for count, dtype in zip(counts, WORK_TABLES.values(), strict=True)
        )
        buffer = np.empty(sum(sizes), np.uint8)
    start, tables = 0, []
    for count, dtype in zip(counts, WORK_TABLES.values(), strict=True):
        tables.append(np.frombuffer(buffer, dtype, count, start))
        start += tables[-1].nbytes
    return Work(*tables)
