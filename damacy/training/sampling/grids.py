"""The draws of Tiles and Windows, whose origins lie on a grid in each source."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from damacy.agent.arrays import Ints, Ints2
from damacy.errors import BudgetExceeded, InvalidArgument
from damacy.training.compiled import permute
from damacy.training.fields.drawn import Drawn
from damacy.training.fields.layout import BatchLayout
from damacy.training.sampling.draws import Draws
from damacy.training.sampling.random import below, uniforms
from damacy.training.sampling.samplers import MAX_COUNT, Tiles, Windows
from damacy.training.sampling.valid import ValidFlags, check_labels, valid_origins

_SHUFFLE_ROUNDS = 10


class _Grids:
    """Numbers the points of all sources' grids, in order. `shapes` has a row for each source."""

    def __init__(self, shapes: Ints2, remedy: str) -> None:
        if shapes.prod(axis=1, dtype=np.float64).sum() > MAX_COUNT:
            raise BudgetExceeded(f"there are more than 2**53 {remedy}", "create")
        self._shapes = shapes
        self._firsts = np.concatenate([[0], shapes.prod(axis=1).cumsum()])
        self.total = int(self._firsts[-1])

    def points(self, numbers: Ints, attempt: int) -> tuple[Ints, Ints2]:
        """Their sources, and their places in those grids. Later attempts give random others."""
        if attempt:
            numbers = below(uniforms((attempt, "tile"), numbers, 1)[:, 0], self.total)
        source = self._firsts.searchsorted(numbers, side="right") - 1
        rest, shape = numbers - self._firsts[source], self._shapes[source]
        place = np.empty_like(shape)
        for axis in reversed(range(shape.shape[1])):
            rest, place[:, axis] = np.divmod(rest, shape[:, axis])
        return source, place


class TileDraws(Draws):
    def __init__(self, tiles: Tiles, layout: BatchLayout) -> None:
        window = np.array([extent or 1 for extent in layout.window])
        if isinstance(tiles.overlap, int):
            overlap = np.where(window > 1, tiles.overlap, 0)
        else:
            overlap = np.array([n or 0 for n in layout.frame.per_axis(tiles.overlap, "overlap")])
        if (overlap >= window).any():
            raise InvalidArgument(
                f"overlap={tiles.overlap} leaves no step between tiles of {tiles.shape} on"
                f" {layout.frame.label(int((overlap >= window).argmax()))}; give one for each axis",
                "create",
            )
        self._step, self._low, self._high = window - overlap, layout.bounds.low, layout.bounds.high
        self._grids = _Grids(
            -((self._low - self._high) // self._step) + 1, "tiles; use larger ones"
        )
        self.total = self._grids.total
        self.settings = "tiles", self._step

    def draw(self, epoch: int, indices: Ints, attempt: int = 0) -> Drawn:
        source, place = self._grids.points(indices, attempt)
        origin = np.minimum(self._low[source] + place * self._step, self._high[source])
        return Drawn.unmoved(indices, source, origin)


class WindowDraws(Draws):
    def __init__(self, windows: Windows, layout: BatchLayout) -> None:
        frame, bounds, stride = layout.frame, layout.bounds, windows.stride
        strides = (
            [stride] * frame.rank if isinstance(stride, int) else frame.per_axis(stride, "stride")
        )
        self._windows, self._low = windows, bounds.low
        self._stride = np.array([each or 1 for each in strides])
        shapes = -((bounds.low - bounds.stop) // self._stride)
        # By axis: the valid origins of all sources, and where each source's start among them.
        self._valid: dict[int, tuple[Ints, Ints]] = {}
        for axis, flags in sorted(frame.by_axis(windows.valid, "valid").items()):
            origins, firsts, shapes[:, axis] = self._valid_on(layout, axis, flags)
            self._valid[axis] = origins, firsts
        self._grids = _Grids(shapes, "windows; use a larger stride")
        self.total = self._grids.total
        if not self.total:
            raise InvalidArgument("in no source is a window valid on all axes at once", "create")
        order = windows.shuffle and (windows.seed, windows.fixed)
        self.settings = "windows", order, self._stride, shapes, list(self._valid.items())

    def draw(self, epoch: int, indices: Ints, attempt: int = 0) -> Drawn:
        windows, numbers = self._windows, indices
        if windows.shuffle:
            key = windows.seed, 0 if windows.fixed else epoch, "windows"
            keys = below(uniforms(key, np.arange(_SHUFFLE_ROUNDS), 1)[:, 0], MAX_COUNT)
            numbers = permute(indices, self._grids.total, keys)
        source, place = self._grids.points(numbers, attempt)
        origin = self._low[source] + place * self._stride
        for axis, (origins, firsts) in self._valid.items():
            origin[:, axis] = origins[firsts[source] + place[:, axis]]
        return Drawn.unmoved(indices, source, origin)

    def _valid_on(
        self, layout: BatchLayout, axis: int, flags: Sequence[ValidFlags]
    ) -> tuple[Ints, Ints, Ints]:
        """The valid origins, and each source's first among them and its count."""
        if any(grid.is_resampled(axis) for grid in layout.grids):
            raise InvalidArgument(
                f"valid has flags for {layout.frame.label(axis)}, which is resampled; use isel() on"
                " the sources instead",
                "create",
            )
        lows, stops = layout.bounds.low[:, axis], layout.bounds.stop[:, axis]
        found: list[Ints] = []
        known: dict[object, int] = {}  # sources that are alike, with the same flags, share theirs
        lists = []
        for source, its_flags in enumerate(flags):
            lists.append(known.setdefault((layout.kind_of(source), id(its_flags)), len(found)))
            if lists[-1] == len(found):
                origins = np.arange(lows[source], stops[source], self._stride[axis])
                found.append(valid_origins(layout, source, axis, origins, its_flags.flags))
            check_labels(layout, source, axis, its_flags)
        counts = np.array([len(each) for each in found])
        if not counts.any():
            raise InvalidArgument(
                f"every window touches an index that is not valid on {layout.frame.label(axis)},"
                f" where {flags[0].flags.sum()} of {len(flags[0].flags)} are; use a smaller shape"
                " or offsets",
                "create",
            )
        return np.concatenate(found), (counts.cumsum() - counts)[lists], counts[lists]
