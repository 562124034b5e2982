"""Pulls samples from the user's iterables, and packs them into requests."""

from __future__ import annotations

import contextlib
import math
from array import array
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from operator import attrgetter

import numpy as np

from damacy.agent.compiled import Ints, Ints2, brief
from damacy.dtype import ITEMSIZES, Dtype
from damacy.engine.planner import Request
from damacy.errors import InvalidArgument, RankMismatch
from damacy.plan.tables import Crops
from damacy.sample import Sample

_FARTHEST = 2**62  # no array is this long
_URI, _AABB = attrgetter("uri"), attrgetter("aabb")


class Feed:
    """Any thread may add to `iterators`. The rest is for one thread at a time."""

    def __init__(self, batch_size: int, sample_shape: tuple[int, ...], dtype: Dtype) -> None:
        self.iterators: deque[Iterator[Sample]] = deque()
        self.uris: list[str] = []  # of the next batch's samples
        self._bounds = array("q")  # their starts and stops
        self._batch_size = batch_size
        self._shape = sample_shape
        self._dtype = dtype
        itemsize = ITEMSIZES[dtype]
        self._sample_bytes = math.prod(sample_shape) * itemsize
        self._strides = [
            itemsize * math.prod(sample_shape[n:]) for n in range(1, len(sample_shape) + 1)
        ]
        self._extent = np.array(sample_shape, np.int64)
        self._constants = self._constants_for(batch_size)

    def fill(self, what: str) -> bool:
        """Pull until the next batch is whole. An iterator that fails is dropped."""
        while self.iterators and len(self.uris) < self._batch_size:
            pulled: list[Sample] = []
            try:
                try:
                    pulled += islice(self.iterators[0], self._batch_size - len(self.uris))
                finally:
                    self.add(pulled, what)
            except Exception:
                self.iterators.popleft()
                raise
            if len(self.uris) < self._batch_size:
                self.iterators.popleft()
        return len(self.uris) == self._batch_size

    def add(self, samples: list[Sample], what: str) -> None:
        """Up to the first that is bad. Sound ones are checked together, which is much faster."""
        rank = len(self._shape)
        with contextlib.suppress(OverflowError):
            if set(map(type, samples)) == {Sample}:
                boxes = list(map(_AABB, samples))
                bounds = array("q", list(chain.from_iterable(chain.from_iterable(boxes))))
                if set(map(len, boxes)) == {rank} and _all_have_extent(_view(bounds), self._extent):
                    self._bounds += bounds
                    self.uris += map(_URI, samples)
                    return
        for sample in samples:
            if (
                not isinstance(sample, Sample)
                or tuple(b - a for a, b in sample.aabb) != self._shape
            ):
                raise self._refusal(sample, what)
            starts = (min(max(start, -_FARTHEST), _FARTHEST) for start, _ in sample.aabb)
            self._bounds += array("q", [each for start in starts for each in (start, 0)])
            self.uris.append(sample.uri)

    def take_request(self) -> Request:
        """For the samples pulled so far, which are then forgotten."""
        count, distinct = len(self.uris), list(dict.fromkeys(self.uris))
        numbers = dict(zip(distinct, range(count), strict=False))
        starts = _view(self._bounds[::2]).reshape(count, -1)
        constants = self._constants if count == self._batch_size else self._constants_for(count)
        crops = Crops(_view(array("q", map(numbers.__getitem__, self.uris))), starts, *constants)
        self.uris, self._bounds = [], array("q")
        return Request(distinct, crops, (count, *self._shape), count * self._sample_bytes)

    def _constants_for(self, count: int) -> tuple[Ints2, Ints, Ints2, Ints]:
        """The columns of Crops from `extent` to `dtype`."""
        return (
            np.full((count, len(self._shape)), self._shape, np.int64),
            np.arange(count, dtype=np.int64) * self._sample_bytes,
            np.full((count, len(self._shape)), self._strides, np.int64),
            np.full(count, self._dtype, np.int64),
        )

    def _refusal(self, sample: object, what: str) -> Exception:
        if not isinstance(sample, Sample):
            return TypeError(f"push takes an iterable of Sample, and got {type(sample).__name__}")
        extent = tuple(stop - start for start, stop in sample.aabb)
        box = f"the box {list(sample.aabb)} of {sample.uri}"
        if len(extent) != len(self._shape):
            return RankMismatch(
                f"{box} has {len(extent)} axes, but sample_shape {self._shape} has"
                f" {len(self._shape)}",
                what,
            )
        return InvalidArgument(f"{box} has extent {extent}, not sample_shape {self._shape}", what)


def _view(numbers: array[int]) -> Ints:
    return np.frombuffer(numbers, np.int64)


@brief
def _all_have_extent(bounds: Ints, extent: Ints) -> bool:
    for axis in range(len(bounds) // 2):
        start, stop = bounds[2 * axis], bounds[2 * axis + 1]
        if stop < start or stop - start != extent[axis % len(extent)]:
            return False
    return True
