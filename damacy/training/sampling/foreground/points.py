"""Random points on the voxels of masks, which may be coarser or smaller than the data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from damacy.agent.arrays import Flags, Ints, Ints2
from damacy.diagnostics.log import log
from damacy.errors import InvalidArgument
from damacy.hierarchy.group import some_of
from damacy.training.sampling.foreground.kept import MaskStorage, kept_scan
from damacy.training.sampling.foreground.masks import Mask
from damacy.training.sampling.foreground.options import Foreground, shares_of
from damacy.training.sampling.foreground.scan import (
    KeptVoxels,
    VoxelGroups,
    scan_groups,
    scan_positive,
)
from damacy.training.sampling.random import Floats, Weighted, below


def points_on(
    masks: Sequence[Mask], foreground: Foreground, weights: Floats | None, storage: MaskStorage
) -> Points:
    """Scan the masks. `weights` are the sources' shares, if they are given."""
    if foreground.classes is None and not foreground.weighted:
        columns = kept_scan(partial(scan_positive, masks), masks, foreground, storage)
        return _UniformPoints(masks, weights, KeptVoxels(*columns[:3]), KeptVoxels(*columns[3:]))
    columns = kept_scan(partial(scan_groups, masks, foreground), masks, foreground, storage)
    return _GroupPoints(masks, weights, foreground, VoxelGroups(*columns))


class Points(ABC):
    settings: object  # all that the points depend on

    def __init__(self, masks: Sequence[Mask], weights: Floats | None, has_some: Flags) -> None:
        self._shapes = np.array([mask.shape for mask in masks])
        self._strides = np.array([mask.strides for mask in masks])
        self._starts = np.array([mask.starts for mask in masks])
        self._cells = np.array([mask.steps for mask in masks])
        # How far from a point the nearest output voxel that shows its object may lie.
        self.margins = np.array([mask.cuts_voxels for mask in masks], np.int64)
        self._volumes = np.abs(self._cells).prod(axis=1)
        self._known = np.array([mask.tells_places for mask in masks]) & has_some[:, None]
        has_weight = np.full(len(masks), True) if weights is None else weights > 0
        if not (has_some & has_weight).any():
            raise InvalidArgument(
                f"no foreground mask, such as {masks[0].array.uri}, has a voxel above 0 that a crop"
                " can cover, in a source with weight; name another array as foreground, or none",
                "create",
            )
        if len(empty := np.flatnonzero(has_weight & ~has_some)):
            log.warning(
                "%d of %d masks have no foreground that a crop can cover, so %s: %s",
                *(len(empty), len(masks)),
                "their sources get no foreground crops; give weights to draw from them"
                if weights is None
                else "the crops of their sources fall anywhere",
                some_of(masks[number].array.uri for number in empty.tolist()),
            )

    def choose(self, fractions: Floats, within: Floats) -> tuple[Ints, Ints2, Any]:
        """Draw sources and points, and give the axes on which the mask tells places apart.

        `fractions` has four columns, for the source and the voxel. `within` places a point in it.
        """
        source, voxel = self._voxels(fractions)
        cell = voxel[:, None] // self._strides[source] % self._shapes[source]
        point = np.floor(self._starts[source] + (cell + within) * self._cells[source])
        if self.margins.any():
            point = self._with_centre_in(cell, source, point)
        return source, point.astype(np.int64), self._known[source]

    def _with_centre_in(self, cell: Ints2, source: Ints, point: Floats) -> Floats:
        """Move each point to an output voxel whose centre is in the mask's voxel, if one is."""
        edges = self._starts[source] + np.array([cell, cell + 1]) * self._cells[source]
        first, stop = np.ceil(np.sort(edges, axis=0) - 0.5)
        has_one = (self.margins[source] > 0) & (first < stop)
        return np.where(has_one, np.clip(point, first, stop - 1), point)

    @abstractmethod
    def _voxels(self, fractions: Floats) -> tuple[Ints, Ints]:
        """Draw sources, and a voxel of each. For a source that has none, that means nothing."""


class _UniformPoints(Points):
    """Draws among all positive voxels, and again among those in reach if that one is not.

    So a sample in reach does not depend on the fields, and neither does a Loader's state.
    """

    def __init__(
        self,
        masks: Sequence[Mask],
        weights: Floats | None,
        positive: KeptVoxels,
        in_reach: KeptVoxels,
    ) -> None:
        super().__init__(masks, weights, in_reach.sizes > 0)
        self._positive, self._in_reach, self.settings = positive, in_reach, positive.voxels
        by_mask = zip(masks, np.split(positive.voxels, positive.sizes.cumsum()[:-1]), strict=True)
        self._is_in_reach = np.concatenate([*(m.is_in_reach(each) for m, each in by_mask), [True]])
        self._sources = Weighted(positive.counts * self._volumes if weights is None else weights)
        self._other_sources = Weighted(in_reach.counts * self._volumes) if weights is None else None

    def _voxels(self, fractions: Floats) -> tuple[Ints, Ints]:
        source = self._sources.choose(fractions[:, 0])
        row = _row_in(self._positive, source, fractions[:, 1])
        voxel = self._positive.voxels.take(row, mode="clip")
        again = np.flatnonzero(~self._is_in_reach[row])
        if self._other_sources:
            source[again] = self._other_sources.choose(fractions[again, 2])
        row = _row_in(self._in_reach, source[again], fractions[again, 3])
        voxel[again] = self._in_reach.voxels.take(row, mode="clip")
        return source, voxel


def _row_in(kept: KeptVoxels, source: Ints, fractions: Floats) -> Ints:
    firsts = kept.sizes.cumsum() - kept.sizes
    rows: Ints = firsts[source] + below(fractions, kept.sizes[source])
    return rows


class _GroupPoints(Points):
    """Gives each kept voxel its chance: its group's, times its part of the group's weight."""

    def __init__(
        self,
        masks: Sequence[Mask],
        weights: Floats | None,
        foreground: Foreground,
        groups: VoxelGroups,
    ) -> None:
        classes, class_of = np.unique(groups.classes, return_inverse=True)
        shares = _shares(classes, foreground, masks)[class_of]
        has_some = np.bincount(groups.source, minlength=len(masks)) > 0
        super().__init__(masks, weights, has_some)
        if weights is None:  # a class is shared among the sources by how much of it they have
            chances = shares * _parts(groups.totals * self._volumes[groups.source], class_of)
        else:  # a source is shared among the classes that it has
            chances = weights[groups.source] * _parts(shares, groups.source)
        chances = chances[groups.group] * _parts(groups.weights, groups.group)
        empty = np.flatnonzero(~has_some)
        self._source = np.concatenate([groups.source[groups.group], empty])
        self._voxel = np.concatenate([groups.voxels, np.zeros_like(empty)])
        of_empty = np.zeros(len(empty)) if weights is None else weights[empty]
        self._rows = Weighted(np.concatenate([chances, of_empty]))
        # The last bits of a sum depend on the pieces that it was added up in.
        totals = groups.totals.astype(np.float32)
        self.settings = foreground.classes, groups.classes, totals, groups.group, groups.voxels

    def _voxels(self, fractions: Floats) -> tuple[Ints, Ints]:
        row = self._rows.choose(fractions[:, 0])
        return self._source[row], self._voxel[row]


def _parts(values: Floats, wholes: Ints) -> Floats:
    """Each value, as a part of the sum of those with the same number in `wholes`."""
    parts: Floats = values / np.bincount(wholes, values)[wholes]
    return parts


def _shares(found: Ints, foreground: Foreground, masks: Sequence[Mask]) -> Floats:
    """The share of each class that was found."""
    if not (given := shares_of(foreground)):
        return np.ones(len(found))
    present, by_bits = set(found.view(np.uint64).tolist()), {c % 2**64: c for c in given}
    if absent := [each for bits, each in by_bits.items() if bits not in present]:
        others = some_of(each for each in given if each not in absent)
        raise InvalidArgument(
            f"no mask, such as {masks[0].array.uri}, has a voxel of the classes {some_of(absent)}"
            f" that a crop can cover; of those asked for, they have {others}. List only those,"
            ' or use classes="balanced"',
            "create",
        )
    return np.array([given[by_bits[bits]] for bits in found.view(np.uint64).tolist()])
