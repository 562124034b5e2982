"""Which streams of a call are spread over many thread blocks, and in which passes (segments.cu)."""

from __future__ import annotations

from typing import NamedTuple

CELL_BYTES = 4
_MOST_PASSES = 8  # in the least scratch, unless the passes are full


class Passes(NamedTuple):
    segment_log: int
    segments: int  # at most, in all passes
    width: int  # segments in a pass


class Spreading(NamedTuple):
    """The rules. Tests lower them, so that small streams take the way of large ones."""

    least_bytes: int = 1 << 20
    # Spreading takes two to three times the work, so it pays only for a stream that would keep
    # its one thread block busy after the others have ended: one of this share of the call.
    least_share: float = 1 / 100
    least_segment_log: int = 14
    most_segment_log: int = 17  # a full block: a smaller segment reads sequences that it skips
    full_width: int = 512  # thread blocks that fill an H100
    most_cells: int = 1 << 28  # in a pass: the wider it is, the less its slowest segment matters

    def least_bytes_in(self, total: int) -> int:
        """Return the size from which a stream is spread, in a call that decodes `total` bytes."""
        return max(self.least_bytes, int(total * self.least_share))

    def most_segments(self, streams: int, total: int, segment_log: int) -> int:
        return min(streams, total // self.least_bytes_in(total)) + (total >> segment_log)

    def least_cells(self, total: int) -> int:
        full_pass = self.full_width << self.most_segment_log
        return max(min(total // _MOST_PASSES, full_pass), 1 << self.least_segment_log)

    def passes(self, streams: int, total: int, cells: int) -> Passes:
        """Choose the largest segments that still fill the GPU, and passes of equal width."""
        cells = min(cells, self.most_cells)
        filling_log = (min(cells, total) // self.full_width).bit_length() - 1
        segment_log = min(max(filling_log, self.least_segment_log), self.most_segment_log)
        segments = max(1, self.most_segments(streams, total, segment_log))
        count = -(-segments // (cells >> segment_log))
        return Passes(segment_log, segments, -(-segments // count))


DEFAULT_SPREADING = Spreading()
