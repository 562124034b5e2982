"""The samples that were drawn for a batch: their sources, origins, flips and turns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.arrays import Ints, Ints2

Floats = NDArray[np.float64]


class Drawn(NamedTuple):
    indices: Ints
    source: Ints
    origin: Ints2
    flips: Any  # bool, by sample and axis
    turns: Ints
    # The same two, as `expand` takes them: axes are mirrored first, then exchanged.
    mirrored: Ints
    exchanged: Ints
    warp: Floats  # the matrix of each one's rotation and zoom; empty if the sampler has neither

    @classmethod
    def unmoved(cls, indices: Ints, source: Ints, origin: Ints2) -> Drawn:
        turns, mirrored, exchanged = np.zeros((3, len(indices)), np.int64)
        flips, warp = np.zeros(origin.shape, bool), np.empty((len(indices), 0, 0))
        return cls(indices, source, origin, flips, turns, mirrored, exchanged, warp)

    def rows(self, start: int, stop: int) -> Drawn:
        return Drawn._make([column[start:stop] for column in self])
