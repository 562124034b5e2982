"""A wave's streams as the decoders want them: grouped by codec, with an array for each property."""

from __future__ import annotations

from typing import NamedTuple

from damacy.agent.arrays import Ints
from damacy.devices.cuda.decoder import Decoder

# The first six are in the order of StreamColumns.
SOURCES, SOURCE_BYTES, TARGET_BYTES, ACTUAL_BYTES, TARGETS, STATUSES = range(6)
STREAM_OF_ROW = 6


class CallRows(NamedTuple):
    """The rows of the columns that one call of a decoder takes."""

    decoder: Decoder
    rows: range
    longest: int
    total: int


def split_call(call: CallRows, target_bytes: Ints, scratch_bytes: int) -> list[CallRows]:
    """Split a decoder's call into as few as the scratch allows.

    A call takes about as long for few streams as for many.
    """
    decoder, rows, longest, total = call
    if not rows:
        return []
    needed = decoder.scratch_bytes(len(rows), longest, total)
    if needed <= scratch_bytes:
        return [call]
    assert len(rows) > 1, "sizing.py keeps one stream within the scratch"
    size = -(-len(rows) // -(-needed // scratch_bytes))
    calls = []
    for part in (rows[start : start + size] for start in range(0, len(rows), size)):
        sizes = target_bytes[part.start : part.stop].tolist()
        smaller = CallRows(decoder, part, max(sizes), sum(sizes))
        calls += split_call(smaller, target_bytes, scratch_bytes)
    return calls
