"""The part of a stored array that a view shows, and the way from crops of views to stored ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Ints, Ints3, Records, record

# A single index drops its axis. A tuple holds indices that are not evenly spaced.
Indices = int | range | tuple[int, ...]

# Evenly spaced voxels of a stored axis, which lie side by side in the view from `position` on.
INDEX_RUN = record("position", "first", "step", "voxels")
# Columns of the table that says where each axis of a stored crop comes from.
VIEW_AXIS, VIEW_LENGTH, FIRST_RUN, STOP_RUN = range(4)  # VIEW_AXIS is -1 for a dropped one


class Subset(NamedTuple):
    """A stored array's shape and chunks, and the indices that are taken of each of its axes."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    indices: tuple[Indices, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...], chunks: tuple[int, ...]) -> Subset:
        return cls(shape, chunks, tuple(map(range, shape)))

    @property
    def is_whole(self) -> bool:
        return self.indices == tuple(map(range, self.shape))

    @property
    def axes(self) -> list[SubsetAxis]:
        """Those that the view has."""
        rows = zip(self.shape, self.chunks, self.indices, strict=True)
        return [SubsetAxis(n, chunk, each) for n, chunk, each in rows if not isinstance(each, int)]

    def listed(self) -> list[int | range | Ints]:
        """The indices, with uneven ones as arrays, which are quick to digest."""
        return [np.array(each) if isinstance(each, tuple) else each for each in self.indices]

    def narrowed(self, chosen: Mapping[int, Indices]) -> Subset:
        """Take some of what it shows. The axes and the indices count in the view."""
        indices = list(self.indices)
        kept = [axis for axis, each in enumerate(indices) if not isinstance(each, int)]
        for own, axis in enumerate(self.axes):
            if own in chosen:
                indices[kept[own]] = axis.take(chosen[own])
        return self._replace(indices=tuple(indices))


class SubsetAxis(NamedTuple):
    stored_length: int
    chunk: int
    indices: range | tuple[int, ...]

    def cells(self) -> tuple[int, int]:
        """The indices in a chunk, and how many of the first chunk's lie before the view."""
        indices = self.indices
        if not isinstance(indices, range) or self.chunk % indices.step:
            return 1, 0
        before = indices.start if indices.step > 0 else -1 - indices.start
        return self.chunk // abs(indices.step), before % self.chunk // abs(indices.step)

    @property
    def is_whole(self) -> bool:
        return self.indices == range(self.stored_length)

    def take(self, chosen: Indices) -> Indices:
        own = self.indices
        if isinstance(chosen, int):
            return own[chosen]
        if self.is_whole:
            return chosen
        if isinstance(own, range) and isinstance(chosen, range):
            return _spaced(own[chosen[0]], own.step * chosen.step, len(chosen))
        return as_indices(np.array([own[index] for index in chosen]))


def as_indices(indices: Ints | range) -> range | tuple[int, ...]:
    """The one form of some indices, so that equal ones compare equal."""
    first = int(indices[0])
    step = int(indices[1]) - first if len(indices) > 1 else 1
    if isinstance(indices, range) or (step and (np.diff(indices) == step).all()):
        return _spaced(first, step, len(indices))
    return tuple(indices.tolist())


def _spaced(first: int, step: int, count: int) -> range:
    step = step if count > 1 else 1
    return range(first, first + step * count, step)


def runs_of(indices: Sequence[int], singly: bool = False) -> list[tuple[int, int, int, int]]:
    """Split indices into evenly spaced stretches, as rows of INDEX_RUN."""
    if isinstance(indices, range) and not singly:
        return [(0, indices.start, indices.step, len(indices))]
    runs: list[tuple[int, int, int, int]] = []
    for position, index in enumerate(indices):
        if runs and not singly:
            at, first, step, voxels = runs[-1]
            step = index - first if voxels == 1 else step
            if step and index == first + voxels * step:
                runs[-1] = at, first, step, voxels + 1
                continue
        runs.append((position, index, 1, 1))
    return runs


class SubsetTables(NamedTuple):
    """What `stored_crops` needs to know of some views."""

    axes: Ints3  # by view, axis of a stored crop, and the columns above
    runs: Records


def subset_tables(subsets: Sequence[Subset], rank: int) -> SubsetTables:
    """For crops of `rank` axes, the last of which are those of their view."""
    runs: list[tuple[int, int, int, int]] = []

    @functools.cache
    def rows_of(indices: Sequence[int]) -> tuple[int, int]:
        first = len(runs)
        runs.extend(runs_of(indices))
        return first, len(runs)

    views = []
    for subset in subsets:
        axis = rank - len(subset.axes)
        rows = [(lacking, 1, *rows_of(range(1))) for lacking in range(axis)]
        for indices in subset.indices:
            if isinstance(indices, int):
                rows.append((-1, 1, *rows_of((indices,))))
            else:
                rows.append((axis, len(indices), *rows_of(indices)))
                axis += 1
        views.append(rows)
    stored_rank, filler = max(map(len, views)), (-1, 1, *rows_of(range(1)))
    axes = np.array([[filler] * (stored_rank - len(rows)) + rows for rows in views], np.int64)
    return SubsetTables(axes, np.array(runs, INDEX_RUN))
