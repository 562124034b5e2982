"""Random points on the positive voxels of masks, which may be coarser or smaller than the data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from damacy.agent.arrays import Ints, Ints2
from damacy.diagnostics.log import log
from damacy.engine.whole_arrays import Box, read_boxes
from damacy.errors import InvalidArgument
from damacy.hierarchy.array import StorageOptions
from damacy.hierarchy.group import some_of
from damacy.training.fields.layout import BatchLayout
from damacy.training.sampling.foreground.masks import Mask
from damacy.training.sampling.random import Floats, Weighted, below, uniforms

_VOXELS = 1 << 22  # kept of all masks together; of more, a random part is
_LEAST_VOXELS = 1024  # kept of one mask
_PIECE = 1 << 23  # voxels looked through at a time


class Foreground:
    """Draws among all positive voxels, and again among those in reach if that one is not.

    So a sample in reach does not depend on the fields, and neither does a Loader's state.
    """

    def __init__(
        self, layout: BatchLayout, name: str, weights: Floats | None, options: StorageOptions
    ) -> None:
        masks = [Mask(layout, number, name) for number in range(len(layout.sources))]
        self._shapes = np.array([mask.shape for mask in masks])
        self._strides = np.array([mask.strides for mask in masks])
        self._starts = np.array([mask.starts for mask in masks])
        self._cells = np.array([mask.steps for mask in masks])
        self._known = np.array([mask.tells_places for mask in masks])

        positive, in_reach = _scan(masks, options)
        self._all, self._in_reach = _Voxels(positive), _Voxels(in_reach)
        self.voxels = self._all.voxels
        self._is_in_reach = np.concatenate(
            [*(m.is_in_reach(f.voxels) for m, f in zip(masks, positive, strict=True)), [True]]
        )
        has_some = self._in_reach.sizes > 0
        has_weight = np.full(len(masks), True) if weights is None else weights > 0
        if not (has_some & has_weight).any():
            raise InvalidArgument(
                f"no foreground mask, such as {masks[0].array.uri}, has a voxel above 0 that a crop"
                " can cover, in a source with weight; name another array as foreground, or none",
                "create",
            )
        if len(empty := np.flatnonzero(has_weight & ~has_some)):
            log.warning(
                "%d of %d masks have no voxel above 0 that a crop can cover, so %s: %s",
                *(len(empty), len(masks)),
                "their sources get no foreground crops; give weights to draw from them"
                if weights is None
                else "the crops of their sources fall anywhere",
                some_of(masks[number].array.uri for number in empty),
            )
        volumes = np.abs(self._cells).prod(axis=1)
        self._sources = Weighted(self._all.counts * volumes if weights is None else weights)
        self._other_sources = Weighted(self._in_reach.counts * volumes) if weights is None else None

    def choose(self, fractions: Floats, within: Floats) -> tuple[Ints, Ints2, Any]:
        """Draw sources and points, and give the axes on which the mask tells places apart.

        `fractions` has four columns: for a source and a voxel, and for the second draw of each.
        """
        source = self._sources.choose(fractions[:, 0])
        row = self._all.choose(source, fractions[:, 1])
        voxel = self._all.at(row)
        again = np.flatnonzero(~self._is_in_reach[row])
        if self._other_sources:
            source[again] = self._other_sources.choose(fractions[again, 2])
        voxel[again] = self._in_reach.at(self._in_reach.choose(source[again], fractions[again, 3]))
        cell = voxel[:, None] // self._strides[source] % self._shapes[source]
        point = np.floor(self._starts[source] + (cell + within) * self._cells[source])
        known = self._known[source] & (self._in_reach.sizes[source, None] > 0)
        return source, point.astype(np.int64), known


class _VoxelSample:
    """A count of voxels, and a random part of them, as flat indices."""

    def __init__(self, most: int) -> None:
        self.count = 0
        self.voxels: Ints = np.empty(0, np.int64)
        self._most = most

    def add(self, voxels: Ints) -> None:
        """Keeps those with the lowest lots, so that the order of reading does not matter."""
        self.count += len(voxels)
        self.voxels = np.concatenate([self.voxels, voxels])
        if len(voxels) and len(self.voxels) > self._most:
            lots = uniforms(("foreground",), self.voxels, 1)[:, 0]
            self.voxels = self.voxels[lots <= np.partition(lots, self._most - 1)[self._most - 1]]


class _Voxels:
    """The kept voxels of all masks, in one array."""

    def __init__(self, found: Sequence[_VoxelSample]) -> None:
        self.counts = np.array([each.count for each in found], np.float64)
        self.sizes = np.array([len(each.voxels) for each in found])
        self.voxels = np.concatenate([each.voxels for each in found])
        self._firsts = self.sizes.cumsum() - self.sizes

    def choose(self, source: Ints, fractions: Floats) -> Ints:
        """Rows of `voxels`. For a source that has none, the row means nothing."""
        rows: Ints = self._firsts[source] + below(fractions, self.sizes[source])
        return rows

    def at(self, rows: Ints) -> Ints:
        return self.voxels.take(rows, mode="clip")


def _scan(
    masks: Sequence[Mask], options: StorageOptions
) -> tuple[list[_VoxelSample], list[_VoxelSample]]:
    """For each mask its positive voxels, and those of them that a crop can cover."""
    most = max(_VOXELS // len(masks), _LEAST_VOXELS)
    positive = [_VoxelSample(most) for _ in masks]
    in_reach = [
        _VoxelSample(most) if m.is_limited else f for m, f in zip(masks, positive, strict=True)
    ]
    for number, box, values in read_boxes([mask.array for mask in masks], options):
        mask = masks[number]
        for voxels in _positive_in(mask, box, values):
            positive[number].add(voxels)
            if mask.is_limited:
                in_reach[number].add(voxels[mask.is_in_reach(voxels)])
    for found in (*positive, *in_reach):
        found.voxels.sort()
    return positive, in_reach


def _positive_in(mask: Mask, box: Box, values: Any) -> Iterator[Ints]:
    """The positive voxels of a box, as flat indices in the whole array."""
    shape = mask.array.shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    corner = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
    flat = values.reshape(-1)
    for first in range(0, len(flat), _PIECE):
        in_box = np.flatnonzero(mask.is_positive(flat[first : first + _PIECE])) + first
        voxels = in_box + corner
        for axis in range(1, len(shape)):
            if skipped := (shape[axis] - values.shape[axis]) * strides[axis]:
                voxels += in_box // math.prod(values.shape[axis:]) * skipped
        yield voxels
