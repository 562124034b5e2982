"""The samples that were drawn for a batch: their sources, origins, flips and turns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from damacy.agent.arrays import Ints, Ints2


class Drawn(NamedTuple):
    indices: Ints
    source: Ints
    origin: Ints2
    flips: Any  # bool, by sample and axis
    turns: Ints
    # The same two, as `expand` takes them: axes are mirrored first, then exchanged.
    mirrored: Ints
    exchanged: Ints

    @classmethod
    def unmoved(cls, indices: Ints, source: Ints, origin: Ints2) -> Drawn:
        none = np.zeros((3, len(indices)), np.int64)
        return cls(indices, source, origin, np.zeros(origin.shape, bool), *none)

    def rows(self, start: int, stop: int) -> Drawn:
        return Drawn(*(column[start:stop] for column in self))
