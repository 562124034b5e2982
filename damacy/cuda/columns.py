"""A wave's streams as the decoders want them: grouped by codec, with an array for each property."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from damacy.agent.compiled import Ints, Ints2, Sized, brief, compiled, copy_bytes
from damacy.cuda.decoders import DEFLATE_ALIGNMENT, Decoders
from damacy.plan.supply import Way
from damacy.plan.tables import Checksum, Codec, Streams
from damacy.plan.waves import MOVE_BYTES, MOVE_SOURCE, MOVE_TARGET, MOVE_WAY

# The first six are in the order of nvcomp.Columns.
SOURCES, SOURCE_BYTES, TARGET_BYTES, ACTUAL_BYTES, TARGETS, STATUSES = range(6)
STREAM_OF_ROW = 6
_CODECS = len(Codec)


class Call(NamedTuple):
    codec: Codec
    rows: range
    longest: int
    total: int


@Sized
def fill_columns(
    streams: Streams, columns: Ints2, on_host: int, staged: int, decoded: int, zstd_verifies: bool
) -> Ints2:
    """`on_host` and `staged` are the two addresses of the fetched bytes.

    Returns for each codec its first row, its end, and the most and all bytes that it decodes.
    """
    groups = np.zeros((_CODECS, 4), np.int64)
    counts = np.zeros(_CODECS + 1, np.int64)
    for stream in streams:
        counts[stream.codec + 1] += 1
    for codec in range(_CODECS):
        counts[codec + 1] += counts[codec]
        groups[codec, 0] = groups[codec, 1] = counts[codec]
    for number in range(len(streams)):
        stream = streams[number]
        codec, source = stream.codec, stream.source
        row = groups[codec, 1]
        if codec == Codec.DEFLATE and source % DEFLATE_ALIGNMENT:
            # Over its own header (2 bytes or more) or its trailer (4), both read already.
            source = (source + 1) // DEFLATE_ALIGNMENT * DEFLATE_ALIGNMENT
            copy_bytes(on_host + source, on_host + stream.source, stream.source_bytes)
        columns[SOURCES, row], columns[SOURCE_BYTES, row] = staged + source, stream.source_bytes
        columns[TARGETS, row] = decoded + stream.target
        columns[TARGET_BYTES, row] = stream.target_bytes
        # A stream that a decoder passes over must not look decoded.
        columns[ACTUAL_BYTES, row], columns[STATUSES, row] = -1, 0
        columns[STREAM_OF_ROW, row] = number
        if codec == Codec.ZSTD and zstd_verifies:
            stream.checksum = Checksum.NONE.value
        groups[codec, 1] += 1
        groups[codec, 2] = max(groups[codec, 2], stream.target_bytes)
        groups[codec, 3] += stream.target_bytes
    return groups


@brief
def has_deflate(streams: Streams) -> bool:
    for stream in streams:  # noqa: SIM110
        if stream.codec == Codec.DEFLATE:
            return True
    return False


@compiled
def move_cached_on_host(moves: Ints2, cache: int, staging: int, wave: int) -> None:
    """Deflate streams are aligned in the wave's buffer, so they must lie in it."""
    for move in moves:
        if move[MOVE_WAY] == Way.CACHED:
            copy_bytes(wave + move[MOVE_TARGET], cache + move[MOVE_SOURCE], move[MOVE_BYTES])
            move[MOVE_WAY], move[MOVE_SOURCE] = (
                Way.STAGING.value,
                wave - staging + move[MOVE_TARGET],
            )


def split_call(
    call: Call, decoders: Decoders, target_bytes: Ints, scratch_bytes: int
) -> list[Call]:
    """Into as few as the scratch allows: a call takes about as long for few streams as for many."""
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
        smaller = Call(codec, part, max(sizes), sum(sizes))
        calls += split_call(smaller, decoders, target_bytes, scratch_bytes)
    return calls
