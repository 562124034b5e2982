"""How many pieces a call's streams are cut into, and which kernels it launches."""

from __future__ import annotations

from typing import NamedTuple

from damacy.devices.cuda.decoder import DecoderCall, Launch
from damacy.devices.cuda.inflate import program

_ALIGNMENT = 128
_SCRATCH_PER_PIECE = program.RING_BYTES + program.PIECE_BYTES + program.CHAIN_BYTES


class Spread(NamedTuple):
    """When streams are cut into pieces. Each piece is decoded twice, so few would gain nothing."""

    piece_bytes: int = 128 << 10  # decoded, at least
    least_per_stream: int = 8
    most_per_stream: int = 256  # they are linked one by one
    most_per_call: int = 1056  # twice the thread blocks that an H100 holds

    def of_call(self, streams: int, longest: int, total: int) -> int:
        """Return the most pieces that a call of these sizes has."""
        if longest < self.least_per_stream * self.piece_bytes:
            return 0
        return min(total // self.piece_bytes, self.most_per_call, streams * self.most_per_stream)

    def of_stream(self, streams: int, longest: int, total: int) -> int:
        """Return the pieces of each stream, or 0 if the streams stay whole."""
        pieces = self.of_call(streams, longest, total) // streams
        return pieces if pieces >= self.least_per_stream else 0

    def scratch_bytes(self, streams: int, longest: int, total: int) -> int:
        """At any alignment: none for short streams, and at most 67 MiB."""
        pieces = self.of_call(streams, longest, total)
        return pieces and _ALIGNMENT + pieces * _SCRATCH_PER_PIECE


DEFAULT_SPREAD = Spread()


def launches(call: DecoderCall, is_gzip: bool, threads: int, spread: Spread) -> list[Launch]:
    streams, columns = call.streams, call.columns
    if not streams:
        return []
    each = spread.of_stream(streams, call.longest, call.total)
    rings = call.scratch + -call.scratch % _ALIGNMENT
    pieces = rings + streams * each * program.RING_BYTES
    chains = pieces + streams * each * program.PIECE_BYTES
    jobs = columns.sources, columns.source_bytes, columns.targets, columns.target_bytes
    whole = *jobs, is_gzip, pieces, chains, each, columns.actual_bytes, columns.statuses
    finish = Launch("inflate_streams", (streams, 1), threads, whole)
    if not each:
        return [finish]
    return [
        Launch("inflate_search", (each, streams), threads, (*jobs, is_gzip, pieces)),
        Launch("inflate_measure", (each, streams), threads, (*jobs, pieces, rings)),
        Launch("inflate_link", (1, streams), threads, (*jobs, pieces, rings, chains, each)),
        Launch("inflate_pieces", (each, streams), threads, (*jobs, is_gzip, pieces, chains)),
        finish,
    ]
