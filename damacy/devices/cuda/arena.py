"""Where a wave lies in the GPU's one block of working memory.

Waves take turns at its two ends, so that one is uploaded while the one before is decoded:

    even   | input | decoded, scratch      |  next input  |
    odd    |  next input  | decoded, scratch      | input |

A chunk too large for that takes the whole block, and the next upload waits for it.
"""

from __future__ import annotations

from typing import NamedTuple

ALIGNMENT = 256
PADDING = 4 * ALIGNMENT  # that aligning a wave's parts may add


class ArenaLayout(NamedTuple):
    """Where one wave's parts lie in the arena, as offsets."""

    input: int
    decoded: int
    scratch: int
    scratch_bytes: int
    input_bytes: int
    free_bytes: int  # at the other end


class Arena(NamedTuple):
    nbytes: int
    input_bytes: int  # of an ordinary wave, at most
    min_scratch_bytes: int  # for a small stream

    def layout(
        self, wave: int, input_bytes: int, decoded_bytes: int, scratch_bytes: int
    ) -> ArenaLayout:
        """`scratch_bytes` is what the wave's longest stream needs by itself."""
        inputs, decoded = _aligned(input_bytes), _aligned(decoded_bytes)
        is_ordinary = inputs + decoded + scratch_bytes + self.input_bytes <= self.nbytes
        free = self.input_bytes if is_ordinary else 0
        start, work = (self.nbytes - inputs, free) if wave % 2 else (0, inputs)
        spare = self.nbytes - free - inputs - decoded
        return ArenaLayout(start, work, work + decoded, spare, inputs, free)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
