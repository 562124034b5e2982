"""Pulls samples from the user's iterables, and packs them into requests."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from damacy.agent.arrays import Ints, Ints2, ints
from damacy.diagnostics.replay.secrets import without_secrets
from damacy.dtype import ITEMSIZES, Dtype
from damacy.errors import InvalidArgument, RankMismatch
from damacy.plan.compiled import pull_samples
from damacy.plan.request import BatchRequest
from damacy.plan.tables import Crops
from damacy.sample import Sample

_FARTHEST = 2**62  # no array is this long


class Feed:
    """Gathers the pushed samples into batches.

    Any thread may add to `iterators`. The rest is for one thread at a time.
    """

    def __init__(self, batch_size: int, sample_shape: tuple[int, ...], dtype: Dtype) -> None:
        self.iterators: deque[Iterator[Sample]] = deque()
        self._numbers: dict[str, int] = {}  # of the next batch's URIs
        self._arrays: list[int] = []  # the number of each sample's
        self._starts = np.empty((batch_size, len(sample_shape)), np.int64)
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

    @property
    def count(self) -> int:
        """Of the next batch's samples so far."""
        return len(self._arrays)

    def fill(self, what: str) -> bool:
        """Pull until the next batch is whole. An iterator that fails is dropped."""
        while self.iterators and self.count < self._batch_size:
            tables = self._extent, self._starts, self._arrays, self._numbers
            try:
                for sample in (unusual := pull_samples(self.iterators[0], Sample, *tables)):
                    self.add(sample, what)
            except Exception:
                self.iterators.popleft()
                raise
            if not unusual and self.count < self._batch_size:
                self.iterators.popleft()
        return self.count == self._batch_size

    def add(self, sample: object, what: str) -> None:
        if not isinstance(sample, Sample) or tuple(b - a for a, b in sample.aabb) != self._shape:
            raise self._refusal(sample, what)
        self._starts[self.count] = [min(max(at, -_FARTHEST), _FARTHEST) for at, _ in sample.aabb]
        self._arrays.append(self._numbers.setdefault(sample.uri, len(self._numbers)))

    def drop_remainder(self) -> None:
        self._arrays, self._numbers = [], {}

    def take_request(self) -> BatchRequest:
        """Make a request of the samples pulled so far, and forget them."""
        count, uris = self.count, list(self._numbers)
        constants = self._constants if count == self._batch_size else self._constants_for(count)
        crops = Crops(ints(self._arrays), self._starts[:count], *constants)
        self._arrays, self._numbers, self._starts = [], {}, np.empty_like(self._starts)
        return BatchRequest(uris, crops, (count, *self._shape), count * self._sample_bytes)

    def _constants_for(self, count: int) -> tuple[Ints2, Ints, Ints2, Ints]:
        """Build the columns of Crops from `extent` to `dtype`."""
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
        box = f"the box {list(sample.aabb)} of {without_secrets(sample.uri)}"
        if len(extent) != len(self._shape):
            return RankMismatch(
                f"{box} has {len(extent)} axes, but sample_shape {self._shape} has"
                f" {len(self._shape)}",
                what,
            )
        return InvalidArgument(f"{box} has extent {extent}, not sample_shape {self._shape}", what)
