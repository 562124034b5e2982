"""Which source and origin the sample at an index has. Whole batches at a time, as arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from damacy.agent.arrays import Ints, Ints2
from damacy.training.fields.drawn import Drawn
from damacy.training.fields.layout import BatchLayout
from damacy.training.sampling.foreground.points import Points
from damacy.training.sampling.random import Floats, Weighted, below, uniforms
from damacy.training.sampling.samplers import RandomCrops


class Draws(ABC):
    """Gives a sampler's samples by their index in the epoch."""

    total: int | None  # samples in an epoch, if that is known
    settings: object  # all that the samples depend on, but for the sources and the epoch
    edges: object = None  # and what keeps them further from the arrays' edges than the bounds do
    equal_steps = False  # rather drop a few samples than leave a rank a step short
    restarts = True  # else each pass goes on where the last one stopped
    are_computed = True  # by no code of the user's, so any thread may draw them
    samples_ahead = 4096  # worth drawing in one go

    def begin(self, epoch: int, position: int) -> None:  # noqa: B027
        """A pass starts."""

    def passed(self, position: int) -> None:  # noqa: B027
        """The samples before it have been handed out."""

    def reported(self, error: Exception) -> None:  # noqa: B027
        """The loop has been given this error in place of a batch."""

    def left(self, position: int, most: int) -> int:
        return min((self.total or 0) - position, most)

    def near(self, position: int, most: int) -> Ints:
        """Indices that can be drawn outside a pass: from `position` on, or else the last ones."""
        first = max(min(position, (self.total or 0) - most), 0)
        return np.arange(first, first + self.left(first, most))

    @abstractmethod
    def draw(self, epoch: int, indices: Ints, attempt: int = 0) -> Drawn:
        """Give the samples at `indices`. Later attempts give stand-ins for unreadable ones."""


class RandomDraws(Draws):
    equal_steps = True

    def __init__(self, crops: RandomCrops, layout: BatchLayout, foreground: Points | None) -> None:
        bounds, frame = layout.bounds, layout.frame
        self.total = crops.n
        self._crops, self._moves, self._rank = crops, layout.moves, frame.rank
        self._low, self._stop = bounds.low, bounds.stop
        self._window = np.array([extent or 1 for extent in layout.window])
        given = None if crops.weights is None else np.asarray(crops.weights, np.float64)
        volumes = (self._stop - self._low).prod(axis=1, dtype=np.float64)
        self._sources = Weighted(volumes if given is None else given)

        self._regions, self._region_shifts = np.ones_like(self._low), np.zeros_like(self._low)
        for number, source in enumerate(layout.sources if crops.crops_per_region > 1 else ()):
            reference = source[frame.members[0]]
            for axis, own in zip(frame.axes_of(reference), reference._subset.axes, strict=True):
                self._regions[number, axis], self._region_shifts[number, axis] = own.cells()
        self._foreground = foreground
        self.settings = (
            ("random", crops.n, crops.seed, given, *layout.moves, *["fixed"] * crops.fixed),
            (crops.crops_per_region, crops.mix, self._regions),
            self._foreground and (float(crops.foreground_share), self._foreground.settings),
            *([foreground.margins] if foreground and foreground.margins.any() else []),
        )

    def draw(self, epoch: int, indices: Ints, attempt: int = 0) -> Drawn:
        rank, (shared, own) = self._rank, self._fractions(epoch, indices, attempt)
        source = self._sources.choose(shared[:, 0])
        origin = self._anywhere(source, shared[:, 3 : 3 + rank], own[:, :rank])
        if self._foreground:
            rows = np.flatnonzero(shared[:, 1] < self._crops.foreground_share)
            source[rows], origin[rows] = self._on_foreground(shared[rows], own[rows, :rank])
        return self._moved(Drawn.unmoved(indices, source, origin), own[:, rank:])

    def _fractions(self, epoch: int, indices: Ints, attempt: int) -> tuple[Floats, Floats]:
        """The random numbers that each sample shares with its region, and its own."""
        crops, rank = self._crops, self._rank
        epoch = 0 if crops.fixed else epoch
        # Each stretch of `mix` samples takes turns among its own regions.
        mix = crops.mix or 1
        regions = mix // crops.crops_per_region
        region = indices // mix * regions + indices % regions
        shared = uniforms((crops.seed, epoch, attempt, "region"), region, 2 * rank + 5)
        return shared, uniforms((crops.seed, epoch, attempt, "crop"), indices, 2 * rank + 1)

    def _anywhere(self, source: Ints, shared: Floats, own: Floats) -> Ints2:
        return self._between(self._low[source], self._stop[source], source, shared, own)

    def _between(self, low: Ints2, stop: Ints2, source: Ints, shared: Floats, own: Floats) -> Ints2:
        """Draw uniform origins, through regions that are chosen by their size."""
        size, shift = self._regions[source], self._region_shifts[source]
        corner = (low + below(shared, stop - low) + shift) // size * size - shift
        low, stop = np.maximum(low, corner), np.minimum(stop, corner + size)
        origin: Ints2 = low + below(own, stop - low)
        return origin

    def _foreground_points(self, shared: Floats) -> tuple[Ints, Ints2, Any]:
        assert self._foreground
        return self._foreground.choose(shared[:, [0, 2, -2, -1]], shared[:, 3 + self._rank : -2])

    def _margins(self, source: Ints) -> Ints2:
        assert self._foreground
        margins: Ints2 = self._foreground.margins[source]
        return margins

    def _on_foreground(self, shared: Floats, own: Floats) -> tuple[Ints, Ints2]:
        source, point, known = self._foreground_points(shared)
        margin = np.minimum(self._margins(source), (self._window - 1) // 2)
        around = point - margin - below(own, self._window - 2 * margin)
        around = np.clip(around, self._low[source], self._stop[source] - 1)
        elsewhere = self._anywhere(source, shared[:, 3 : 3 + self._rank], own)
        return source, np.where(known, around, elsewhere)

    def _moved(self, drawn: Drawn, fractions: Floats) -> Drawn:
        flip, turn = list(self._moves.flip), self._moves.turn
        drawn.flips[:, flip] = fractions[:, flip] < 0.5
        drawn.mirrored[:] = drawn.flips @ (1 << np.arange(self._rank))
        if turn:  # as np.rot90 does it
            a, b = 1 << turn[0], 1 << turn[1]
            drawn.turns[:] = below(fractions[:, -1], 4)
            drawn.mirrored[:] ^= np.array([0, b, a | b, a])[drawn.turns]
            drawn.exchanged[:] = drawn.turns & 1
        return drawn
