"""A wave's streams as nvCOMP wants them: grouped by codec, with an array for each property."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from damacy.compiled import Ints, Ints2, compiled, copy_bytes
from damacy.cuda import nvcomp
from damacy.plan.tables import Codec, Streams

# The first six are in the order of nvcomp.Columns.
SOURCES, SOURCE_BYTES, TARGET_BYTES, ACTUAL_BYTES, TARGETS, STATUSES, STREAM_OF_ROW = range(7)
DEFLATE_ALIGNMENT = 4
_CODECS = len(Codec)


class Call(NamedTuple):
    codec: Codec
    rows: range
    scratch_bytes: int


@compiled
def fill_columns(streams: Streams, columns: Ints2, on_host: int, staged: int, decoded: int) -> Ints:
    """`on_host` and `staged` are the two addresses of the fetched bytes.

    Returns the first row of each codec, and the end.
    """
    starts = np.zeros(_CODECS + 1, np.int64)
    row = 0
    for codec in range(_CODECS):
        for number in range(len(streams)):
            stream = streams[number]
            if stream.codec != codec:
                continue
            source = stream.source
            if codec == Codec.DEFLATE and source % DEFLATE_ALIGNMENT:
                # Over its own header (2 bytes or more) or its trailer (4), both read already.
                source = (source + 1) // DEFLATE_ALIGNMENT * DEFLATE_ALIGNMENT
                copy_bytes(on_host + source, on_host + stream.source, stream.source_bytes)
            columns[SOURCES, row], columns[SOURCE_BYTES, row] = staged + source, stream.source_bytes
            columns[TARGETS, row] = decoded + stream.target
            columns[TARGET_BYTES, row] = stream.target_bytes
            # A stream that nvCOMP passes over must not look decoded.
            columns[ACTUAL_BYTES, row], columns[STATUSES, row] = -1, 0
            columns[STREAM_OF_ROW, row] = number
            row += 1
        starts[codec + 1] = row
    return starts


def plan_calls(codec: Codec, rows: range, target_bytes: Ints, scratch_bytes: int) -> list[Call]:
    """As few as the scratch allows: a call takes about as long for few streams as for many."""
    if not rows:
        return []
    sizes = target_bytes[rows.start : rows.stop]
    needed = nvcomp.scratch_bytes(codec, len(rows), int(sizes.max()), int(sizes.sum()))
    if needed <= scratch_bytes:
        return [Call(codec, rows, needed)]
    assert len(rows) > 1, "Limits.stream_bytes keeps one stream within the scratch"
    size = -(-len(rows) // -(-needed // scratch_bytes))
    parts = (rows[start : start + size] for start in range(0, len(rows), size))
    return [call for part in parts for call in plan_calls(codec, part, target_bytes, scratch_bytes)]
