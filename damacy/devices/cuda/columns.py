"""A wave's streams as the decoders want them: grouped by codec, with an array for each property."""

from __future__ import annotations

from typing import NamedTuple

from damacy.agent.arrays import Ints
from damacy.devices.cuda.decoders import Decoders
from damacy.plan.tables import Codec

# The first six are in the order of nvcomp.Columns.
SOURCES, SOURCE_BYTES, TARGET_BYTES, ACTUAL_BYTES, TARGETS, STATUSES = range(6)
STREAM_OF_ROW = 6


class DecoderCall(NamedTuple):
    codec: Codec
    rows: range
    longest: int
    total: int


def split_call(
    call: DecoderCall, decoders: Decoders, target_bytes: Ints, scratch_bytes: int
) -> list[DecoderCall]:
    """Split a decoder's call into as few as the scratch allows.

    A call takes about as long for few streams as for many.
    """
    codec, rows, longest, total = call
    if not rows:
        return []
    needed = decoders.scratch_bytes(codec, len(rows), longest, total)
    if needed <= scratch_bytes:
        return [call]
    assert len(rows) > 1, "Limits.stream_bytes keeps one stream within the scratch"
    size = -(-len(rows) // -(-needed // scratch_bytes))
    calls = []
    for part in (rows[start : start + size] for start in range(0, len(rows), size)):
        sizes = target_bytes[part.start : part.stop].tolist()
        smaller = DecoderCall(codec, part, max(sizes), sum(sizes))
        calls += split_call(smaller, decoders, target_bytes, scratch_bytes)
    return calls
