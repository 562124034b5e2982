"""The draws of RandomCrops that are rotated or zoomed."""

from __future__ import annotations

import numpy as np

from damacy.agent.arrays import Ints, Ints2
from damacy.errors import InvalidArgument
from damacy.training.fields.drawn import Drawn
from damacy.training.fields.expand import Pad
from damacy.training.fields.layout import BatchLayout
from damacy.training.fields.world.warps import Warps
from damacy.training.resampling.checks import window_indices
from damacy.training.sampling.draws import RandomDraws
from damacy.training.sampling.foreground.points import Points
from damacy.training.sampling.random import Floats, uniforms
from damacy.training.sampling.samplers import RandomCrops

_ROUNDING = 1e-7  # of a voxel


class WarpedDraws(RandomDraws):
    """Keeps each sample as far from the edges of unpadded arrays as its own corners need."""

    def __init__(
        self, crops: RandomCrops, layout: BatchLayout, foreground: Points | None, warps: Warps
    ) -> None:
        super().__init__(crops, layout, foreground)
        self.settings = self.settings, warps.settings
        self._warps = warps
        self._centres, self._sizes = layout.transforms.centres, layout.transforms.sizes
        # The voxels that all unpadded arrays have, and how far their fields reach from the centre.
        self._first = np.full_like(self._centres, -np.inf)
        self._last, self._half = -self._first, np.zeros_like(self._centres)
        is_unread = crops.within not in (None, *layout.frame.members)
        for source in range(len(self._centres)):
            self._note_unpadded(layout, source)
            if is_unread:  # else its field may have a pad
                self._note_within(layout, source)
        self.edges = self._first, self._last, self._half
        reach = np.array(list(map(warps.farthest, self._half, self._sizes)))
        low, stop = self._origins(np.arange(len(reach)), reach)
        if len(cramped := np.argwhere(stop <= low)):
            source, axis = cramped[0]
            padded = f"give {crops.within!r} a field and" if is_unread else "give"
            raise InvalidArgument(
                f"rotated and zoomed, a sample spans up to {2 * reach[source, axis] + 1:.0f} voxels"
                f" on {layout.frame.label(axis)}, which do not fit in source {source}"
                f" ({layout.sources[source][layout.frame.members[0]]._label}); {padded} each"
                " field a pad, or use a smaller shape, smaller angles or a larger least zoom",
                "create",
            )

    def draw(self, epoch: int, indices: Ints, attempt: int = 0) -> Drawn:
        crops, rank, warps = self._crops, self._rank, self._warps
        shared, own = self._fractions(epoch, indices, attempt)
        key = crops.seed, 0 if crops.fixed else epoch, attempt, "warp"
        more = uniforms(key, indices, rank + warps.fractions)
        source, rows = self._sources.choose(shared[:, 0]), np.empty(0, np.int64)
        if self._foreground:
            rows = np.flatnonzero(shared[:, 1] < crops.foreground_share)
            source[rows], point, known = self._foreground_points(shared[rows])
        warp = warps.matrices(more[:, rank:], self._sizes[source])
        low, stop = self._origins(source, _times(np.abs(warp), self._half[source]))
        origin = self._between(low, stop, source, shared[:, 3 : 3 + rank], own[:, :rank])
        if self._foreground:
            bounds = low[rows], stop[rows] - 1
            around = self._around(point, source[rows], warp[rows], more[rows, :rank], bounds)
            origin[rows] = np.where(known, around, origin[rows])
        drawn = Drawn.unmoved(indices, source, origin)._replace(warp=warp)
        return self._moved(drawn, own[:, rank:])

    def _origins(self, source: Ints, reach: Floats) -> tuple[Ints2, Ints2]:
        centre = self._centres[source]
        low = np.maximum(
            self._low[source], np.ceil(self._first[source] + reach - centre - _ROUNDING)
        )
        last = np.floor(self._last[source] - reach - centre + _ROUNDING)
        return low.astype(np.int64), np.minimum(self._stop[source], last + 1).astype(np.int64)

    def _around(
        self, point: Ints2, source: Ints, warp: Floats, own: Floats, bounds: tuple[Ints2, Ints2]
    ) -> Ints2:
        """Origins whose windows hold the points. If an edge is in the way, the nearest to them."""
        centre, inverse = self._centres[source], np.linalg.inv(warp).astype(np.float64)
        # What is left of the window when the origin has been rounded.
        off_by = 0.5 + self._margins(source).astype(np.float64)
        room = np.maximum(centre - _times(np.abs(inverse), off_by), 0)
        away = _times(warp, (2 * own - 1) * room)
        origin = np.clip(np.rint(point - centre - away), *bounds)
        in_window = np.abs(_times(inverse, point - centre - origin))
        is_held = (in_window <= centre + 0.5).all(axis=1, keepdims=True)
        nearest = np.clip(np.rint(point - centre), *bounds)
        found: Ints2 = np.where(is_held, origin, nearest).astype(np.int64)
        return found

    def _note_unpadded(self, layout: BatchLayout, source: int) -> None:
        for use in layout.kind_of(source).uses:
            axes = [axis for axis in self._warps.axes if use.follows(axis)]
            unpadded = [axis for axis in axes if use.picks[axis].pad is Pad.NONE]
            for axis in axes if unpadded else ():
                pick, at = use.picks[axis], (source, axis)
                taken = window_indices(layout, source, use, axis)
                ends = np.array([min(taken), max(taken)]) - self._centres[at]
                self._half[at] = max(self._half[at], np.abs(ends).max())
                if axis in unpadded:
                    start = taken[0] - pick.indices[0]
                    self._first[at] = max(self._first[at], start)
                    self._last[at] = min(self._last[at], start + pick.length - 1)

    def _note_within(self, layout: BatchLayout, source: int) -> None:
        within, axes = layout.grids[source].within, self._warps.axes
        self._half[source, axes] = np.maximum(self._half[source], self._centres[source])[axes]
        for axis in within.keys() & axes:
            at = source, axis
            self._first[at] = max(self._first[at], within[axis].start)
            self._last[at] = min(self._last[at], within[axis].stop - 1)


def _times(matrices: Floats, vectors: Floats) -> Floats:
    product: Floats = (matrices * vectors[:, None, :]).sum(axis=2)
    return product
