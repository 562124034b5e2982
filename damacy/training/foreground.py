"""Random points on the positive voxels of masks, which may be coarser than the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from damacy.agent.compiled import Ints, Ints2
from damacy.errors import InvalidArgument
from damacy.training.chance import Floats, Weighted, below, uniforms
from damacy.training.frame import Frame
from damacy.training.nodes import Array, StorageOptions
from damacy.training.slabs import read_slabs

_VOXELS = 1 << 22  # kept of all masks together; of more, a random part is
_LEAST_VOXELS = 1024  # kept of one mask
_PIECE = 1 << 23  # voxels looked through at a time


class Foreground:
    def __init__(
        self,
        masks: Sequence[Array],
        frame: Frame,
        lengths: Ints2,
        weights: Floats | None,
        options: StorageOptions,
    ) -> None:
        self._shapes, self._strides = np.ones_like(lengths), np.ones_like(lengths)
        for source, mask in enumerate(masks):
            axes = frame.axes_of(mask)
            self._shapes[source, axes] = np.maximum(mask.shape, 1)
            self._strides[source, axes] = np.cumprod((1, *mask.shape[:0:-1]))[::-1]
        self._cells = lengths / self._shapes  # a mask's voxel, in those of the data

        kept, counts = _positive_voxels(masks, options)
        self._sizes = np.array([len(each) for each in kept])
        self._firsts = self._sizes.cumsum() - self._sizes
        self.voxels = np.concatenate(kept)
        weights = counts * self._cells.prod(axis=1) if weights is None else weights * (counts > 0)
        if not weights.any():
            raise InvalidArgument(
                f"no foreground mask, such as {masks[0].uri}, has a voxel above 0 in a source with"
                " weight; name another array as foreground, or none",
                "create",
            )
        self._sources = Weighted(weights)

    def choose(self, chances: Floats, within: Floats) -> tuple[Ints, Ints2, Any]:
        """Sources, points, and the axes on which the mask tells places apart."""
        source = self._sources.choose(chances[:, 0])
        voxel = self.voxels[self._firsts[source] + below(chances[:, 1], self._sizes[source])]
        cell = voxel[:, None] // self._strides[source] % self._shapes[source]
        return source, below(cell + within, self._cells[source]), self._shapes[source] > 1


def _positive_voxels(masks: Sequence[Array], options: StorageOptions) -> tuple[list[Ints], Floats]:
    most = max(_VOXELS // len(masks), _LEAST_VOXELS)
    kept: list[Ints] = [np.empty(0, np.int64) for _ in masks]
    counts = np.zeros(len(masks))
    for source, start, slab in read_slabs(masks, options):
        for first in range(0, len(slab), _PIECE):
            found = np.flatnonzero(slab[first : first + _PIECE] > 0) + (start + first)
            counts[source] += len(found)
            kept[source] = _thinned(np.concatenate([kept[source], found]), most)
    return kept, counts


def _thinned(voxels: Ints, most: int) -> Ints:
    """Those with the lowest lots, so that it does not matter in what pieces they were read."""
    if len(voxels) <= most:
        return voxels
    lots = uniforms(("foreground",), voxels, 1)[:, 0]
    lowest: Ints = voxels[lots <= np.partition(lots, most - 1)[most - 1]]
    return lowest
