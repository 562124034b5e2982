"""The matrices that take an index of a sample's window to its source."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from damacy.training.fields.drawn import Drawn, Floats
from damacy.training.fields.world.grid import SourceGrid


class Transforms:
    """`extents` has the window of each source. Samples are flipped and turned about its centre."""

    def __init__(self, extents: Floats, turn: Sequence[int], grids: Sequence[SourceGrid]) -> None:
        self.centres, self._turn = (extents - 1) / 2, list(turn)
        self.sizes = np.ones_like(extents)  # of a voxel, on the axes that are rotated
        self._offsets, self._steps = np.zeros_like(extents), np.ones_like(extents)
        for source, grid in enumerate(grids):
            for axis, line in grid.axes.items():
                self._offsets[source, axis], self._steps[source, axis] = line
            for axis, size in grid.sizes.items():
                self.sizes[source, axis] = size

    def to_grid(self, drawn: Drawn) -> Floats:
        """By sample, with a last row and column for the translation."""
        count, rank = drawn.origin.shape
        linear = np.eye(rank) * (1 - 2 * (drawn.mirrored[:, None, None] >> np.arange(rank) & 1))
        if self._turn:
            turned = np.flatnonzero(drawn.exchanged)[:, None]
            linear[turned, :, self._turn] = linear[turned, :, self._turn[::-1]]
        if drawn.warp.size:
            linear = drawn.warp @ linear
        centre, matrices = self.centres[drawn.source], np.zeros((count, rank + 1, rank + 1))
        matrices[:, :rank, :rank] += linear
        matrices[:, :rank, rank] = drawn.origin + centre - (linear @ centre[:, :, None])[:, :, 0]
        matrices[:, rank, rank] = 1
        return matrices

    def to_finest(self, drawn: Drawn) -> Floats:
        """Likewise, to the finest level of the array that origins count on."""
        matrices = self.to_grid(drawn)
        matrices[:, :-1] *= self._steps[drawn.source][:, :, None]
        matrices[:, :-1, -1] += self._offsets[drawn.source]
        return matrices
