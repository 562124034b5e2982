"""Random parts of a mask's voxels, of a bounded size. Voxels are flat indices.

A voxel's lot depends on its index alone, so the order of reading does not matter.
"""

from __future__ import annotations

import numpy as np

from damacy.agent.arrays import Ints
from damacy.training.sampling.random import Floats, uniforms

_LEAST_OF_A_CLASS = 32  # voxels that are kept on average; that none is has a chance of 1e-14
_SLACK = 1.5  # times as many as are kept may be held, so that they are not thinned at every step
_LOTS_AT_A_TIME = 1 << 15  # whose steps stay in the processor's cache


class VoxelSample:
    """A count of voxels, and those `most` of them that have the lowest lots."""

    def __init__(self, most: int) -> None:
        self.count = 0
        self._most, self._held = most, 0
        self._parts: list[Ints] = [np.empty(0, np.int64)]
        self._highest_lot = 1.0  # that may still be among the lowest

    def add(self, voxels: Ints) -> None:
        self.count += len(voxels)
        self._parts.append(voxels[_lots(voxels) <= self._highest_lot])
        self._held += len(self._parts[-1])
        if self._held > _SLACK * self._most:
            self._thin()

    def kept(self) -> Ints:
        """The voxels, in order."""
        return np.sort(self._thin())

    def _thin(self) -> Ints:
        voxels = np.concatenate(self._parts)
        if len(voxels) > self._most:
            lots = _lots(voxels)
            self._highest_lot = np.partition(lots, self._most - 1)[self._most - 1]
            voxels = voxels[lots <= self._highest_lot]
        self._parts, self._held = [voxels], len(voxels)
        return voxels


class ClassSample:
    """Keeps about `most` voxels, and equally many of each class, in proportion to their weights.

    A class's *unit* is its total weight over that number. A voxel that weighs a unit or more is
    kept. A lighter one is kept with the chance of its part of a unit, and then stands for a unit.
    Units only grow, so no voxel that was left out is wanted later.
    """

    def __init__(self, most: int) -> None:
        self.classes: Ints = np.empty(0, np.int64)  # rising
        self.totals: Floats = np.empty(0)
        self._most, self._held = most, 0
        self._parts: list[tuple[Ints, Ints, Floats]] = []  # voxels, their classes and weights

    def add(self, voxels: Ints, classes: Ints, weights: Floats) -> None:
        if not len(voxels):
            return
        # Labels come in long runs, so only the first of each is looked up.
        starts = np.flatnonzero(np.concatenate([[True], classes[1:] != classes[:-1]]))
        known, self.classes = self.classes, np.union1d(self.classes, classes[starts])
        rows = self.classes.searchsorted(classes[starts]).repeat(
            np.diff(starts, append=len(voxels))
        )
        totals = np.bincount(rows, weights, len(self.classes)).astype(np.float64)
        totals[self.classes.searchsorted(known)] += self.totals
        self.totals = totals
        kept = _lots(voxels) * self._units()[rows] < weights
        self._parts.append((voxels[kept], classes[kept], weights[kept]))
        self._held += len(self._parts[-1][0])
        if self._held > _SLACK * self._of_a_class() * len(self.classes):
            self._thin()

    def kept(self) -> tuple[Ints, Ints, Floats]:
        """The voxels, in order; their rows of `classes`; and the weights that they stand for."""
        voxels, classes, weights = self._thin()
        order = np.lexsort((classes, voxels))
        rows = self.classes.searchsorted(classes[order])
        return voxels[order], rows, np.maximum(weights[order], self._units()[rows])

    def _of_a_class(self) -> int:
        return max(self._most // max(len(self.classes), 1), _LEAST_OF_A_CLASS)

    def _units(self) -> Floats:
        return self.totals / self._of_a_class()

    def _thin(self) -> tuple[Ints, Ints, Floats]:
        none = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
        voxels, classes, weights = map(np.concatenate, zip(none, *self._parts, strict=True))
        kept = _lots(voxels) * self._units()[self.classes.searchsorted(classes)] < weights
        self._parts, self._held = [(voxels[kept], classes[kept], weights[kept])], int(kept.sum())
        return self._parts[0]


def _lots(voxels: Ints) -> Floats:
    lots = np.empty(len(voxels))
    for first in range(0, len(voxels), _LOTS_AT_A_TIME):
        some = slice(first, first + _LOTS_AT_A_TIME)
        lots[some] = uniforms(("foreground",), voxels[some], 1)[:, 0]
    return lots
