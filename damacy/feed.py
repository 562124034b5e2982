"""Pulls samples from the user's iterables, and packs them into requests."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from damacy.dtype import NUMPY_DTYPES, Dtype
from damacy.engine.planner import Request
from damacy.errors import InvalidArgument, RankMismatch
from damacy.plan.tables import Crops
from damacy.sample import Sample

_FARTHEST = 2**62  # no array is this long


class Feed:
    """Any thread may add to `iterators`. The rest is for one thread at a time."""

    def __init__(self, batch_size: int, sample_shape: tuple[int, ...], dtype: Dtype) -> None:
        self.iterators: deque[Iterator[Sample]] = deque()
        self.samples: list[Sample] = []  # of the next batch
        self._batch_size = batch_size
        self._shape = sample_shape
        self._dtype = dtype
        itemsize = NUMPY_DTYPES[dtype].itemsize
        self._sample_bytes = math.prod(sample_shape) * itemsize
        self._strides = [
            itemsize * math.prod(sample_shape[n:]) for n in range(1, len(sample_shape) + 1)
        ]

    def fill(self, what: str) -> bool:
        """Pull until the next batch is whole. An iterator that fails is dropped."""
        samples, shape = self.samples, list(self._shape)
        while self.iterators and len(samples) < self._batch_size:
            try:
                for sample in islice(self.iterators[0], self._batch_size - len(samples)):
                    if not isinstance(sample, Sample) or [b - a for a, b in sample.aabb] != shape:
                        raise self._refusal(sample, what)
                    samples.append(sample)
            except Exception:
                self.iterators.popleft()
                raise
            if len(samples) < self._batch_size:
                self.iterators.popleft()
        return len(samples) == self._batch_size

    def request(self) -> Request:
        """For the samples pulled so far."""
        count, rank = len(self.samples), len(self._shape)
        uris: dict[str, int] = {}
        array = [uris.setdefault(sample.uri, len(uris)) for sample in self.samples]
        starts = [start for sample in self.samples for start, _ in sample.aabb]
        if min(starts) < -_FARTHEST or max(starts) > _FARTHEST:
            starts = [min(max(start, -_FARTHEST), _FARTHEST) for start in starts]
        crops = Crops(
            array=np.array(array, np.int64),
            start=np.array(starts, np.int64).reshape(count, rank),
            extent=np.full((count, rank), self._shape, np.int64),
            target=np.arange(0, count * self._sample_bytes, self._sample_bytes, dtype=np.int64),
            stride=np.full((count, rank), self._strides, np.int64),
            dtype=np.full(count, self._dtype, np.int64),
        )
        return Request(list(uris), crops, (count, *self._shape), count * self._sample_bytes)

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
