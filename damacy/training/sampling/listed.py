"""The user's own iterable of samples. Every rank runs through all of it, and keeps its share."""

from __future__ import annotations

import hashlib
import itertools
from collections import UserList, deque
from collections.abc import Collection, Iterable, Iterator, Sequence, Set, Sized
from typing import Any

import numpy as np

from damacy.agent.arrays import Ints
from damacy.agent.uris import normalize
from damacy.diagnostics.log import log
from damacy.errors import InvalidArgument, RankMismatch
from damacy.hierarchy.array import Array
from damacy.sample import Sample
from damacy.store.nodes import node_uri
from damacy.training.fields.drawn import Drawn
from damacy.training.fields.layout import BatchLayout
from damacy.training.sampling.draws import Draws
from damacy.training.state import digest

_NEIGHBOURS = 64  # on each side, kept as stand-ins
_SKIPPED_AT_A_TIME = 256
_FARTHEST = 2**61
_LISTS = list, tuple, deque, UserList, np.ndarray  # whose order can be read without side effects
_REORDERED = (
    "the list of samples is not as it was in the epoch that is being resumed, so samples would be"
    " lost or come twice; fill it anew for each epoch, and shuffle it from a seed that depends on"
    " the epoch alone, or go on to the next epoch with set_epoch"
)


class ListedDraws(Draws):
    are_computed = False
    samples_ahead = 1

    def __init__(self, samples: Iterable[Sample]) -> None:
        if not isinstance(samples, Iterable) or isinstance(samples, str | bytes):
            raise TypeError(
                "Loader takes a RandomCrops, Windows, Tiles or an iterable of Sample,"
                f" not {type(samples).__name__}"
            )
        if isinstance(samples, Set):
            raise TypeError("a set's order differs between ranks and runs; pass a list of samples")
        self._samples = samples
        self.restarts = not isinstance(samples, Iterator)
        self._error: Exception | None = None  # in the place of the sample after those held
        self._epoch_told: int | None = None  # to the iterable, since it was last iterated
        self._list: tuple[Sample, ...] | None = None  # as it was when the latest pass began
        self._order: str | None = None  # its digest, or that of a loaded state
        boxes = _digest(samples)
        self.set_epoch(0)
        self.settings = "listed", self.total, boxes
        self._rewind(samples)
        self._pull(1)
        if self._error:
            raise self._error
        if not self._held:
            raise ValueError("the iterable of samples is empty")
        self.shape = [stop - start for start, stop in self._held[0].aabb]
        if not self.shape or min(self.shape) < 1:
            raise ValueError(f"the first sample's box, {self._held[0].aabb}, is empty")
        self._numbers: dict[str, int] = {}
        self._transposed: dict[str, Array] = {}
        self._uris: dict[str, str] = {}  # of the arrays, by the names that they were opened by

    def __getstate__(self) -> dict[str, Any]:
        """A generator cannot be pickled, and the next pass makes another anyway."""
        return vars(self) | ({"_iterator": iter(())} if self.restarts else {})

    @property
    def total(self) -> int | None:  # type: ignore[override]
        return len(self._samples) if isinstance(self._samples, Sized) else None

    def own_sources(self) -> list[str]:
        if not isinstance(self._samples, Collection):
            raise TypeError(
                "with samples from a generator, give the Loader the arrays that they name, as"
                " sources=[...]; or pass a list of samples"
            )
        return list(dict.fromkeys(_checked(sample).uri for sample in self._samples))

    def bind(self, layout: BatchLayout) -> None:
        """Number the sources. A sample names one by any of its arrays that no other source has."""
        self._frame, self._rank = layout.frame, layout.frame.rank
        self._shifts = layout.starts
        self._geometry = layout.window, *layout.bounds, *layout.subsets
        first: dict[str, object] = {}
        for number, source in enumerate(layout.sources):
            self._uris |= {array._origin.named_as: array.uri for array in source.values()}
            voxels = [array._voxels for array in source.values()]
            for uri, _ in voxels:
                is_alike = first.setdefault(uri, voxels) == voxels
                self._numbers[uri] = self._numbers.get(uri, number) if is_alike else -1
            self._transposed |= {
                array.uri: array for array in source.values() if self._is_transposed(array)
            }

    def set_epoch(self, epoch: int) -> None:
        """Tell the iterable its epoch; early, since its length may depend on it."""
        set_epoch = getattr(self._samples, "set_epoch", None)
        if set_epoch and self.restarts and epoch != self._epoch_told:
            set_epoch(epoch)
            self._epoch_told = epoch

    def order(self, position: int) -> str | None:
        """A digest of the list that positions count in. Made only when it is asked for.

        Of another iterable we hold only a few samples, so it is that of the last one handed out.
        """
        if self._order is None and self._list is not None:
            self._order = self._order_of(self._list)
        return self._order or self._digest_before(position)

    def order_now(self) -> str | None:
        return self._order_of(self._samples) if isinstance(self._samples, _LISTS) else None

    def expect_order(self, order: str | None) -> None:
        self._list, self._order = None, order

    def begin(self, epoch: int, position: int) -> None:
        if self.restarts:
            self.set_epoch(epoch)
            self._check_resume(position)
            self._list = tuple(self._samples) if isinstance(self._samples, _LISTS) else None
            self._order = self._order if position else None
            self._rewind(self._samples if self._list is None else self._list)
        elif self._first > position:
            raise InvalidArgument(
                "the samples come from an iterator, which cannot go back; make a new Loader"
            )
        self.passed(position)
        if self._list is None:
            self._check_skipped(position)
        if not (self.restarts or self.left(position, 1)):
            log.warning(
                "this pass is empty: the samples come from an iterator, which is used up; for"
                " several epochs, pass a list, or an object whose __iter__ starts again"
            )

    def passed(self, position: int) -> None:
        """Drop handed-out samples, in stretches, so that an error or Ctrl-C keeps the count."""
        while (surplus := position - _NEIGHBOURS - self._first) > 0:
            self._pull(self._first + min(surplus, _SKIPPED_AT_A_TIME))
            if not (count := min(surplus, len(self._held))):
                return
            del self._held[:count]
            self._first += count

    def left(self, position: int, most: int) -> int:
        """Count the samples left, up to `most`. An error is no end: steps before it stay whole."""
        self._pull(position + most + _NEIGHBOURS)
        return most if self._error else max(min(self._first + len(self._held) - position, most), 0)

    def near(self, position: int, most: int) -> Ints:
        """Among the samples that are held: an iterator cannot go back, nor skip any."""
        self._pull(self._first + _NEIGHBOURS + most)
        stop = self._first + len(self._held)
        first = max(min(position, stop - most), self._first)
        return np.arange(first, min(first + most, stop))

    def reported(self, error: Exception) -> None:
        """Forget the error, so that an iterator that can go on does so in the next pass."""
        if error is self._error:
            self._error = None

    def draw(self, epoch: int, indices: Ints, attempt: int = 0) -> Drawn:
        if self._error and not attempt and indices[-1] >= self._first + len(self._held):
            raise self._error
        nth, sign = -(-attempt // 2), 1 if attempt % 2 else -1
        if attempt and isinstance(every := self._list or self._samples, Sequence):
            # 1, -1, 2, -2, 4, -4, ...: in a sorted list, near samples share the bad chunk.
            rows = (indices + sign * 2 ** (nth - 1)) % len(every)
            samples = [_checked(every[row]) for row in rows.tolist()]
        else:
            rows = np.clip(indices + sign * nth - self._first, 0, len(self._held) - 1)
            samples = [self._held[row] for row in rows.tolist()]
        source = np.array([self._source_of(sample.uri) for sample in samples], np.int64)
        origins = [self._origin_of(sample) for sample in samples]
        return Drawn.unmoved(indices, source, np.array(origins, np.int64).reshape(-1, self._rank))

    def _check_resume(self, position: int) -> None:
        """At the pass and not at the load, since scripts shuffle in between."""
        if not position:
            return
        is_list = isinstance(self._samples, _LISTS)
        order = self.order(0) if is_list else None
        total = self.total
        if (total is not None and position > total) or (order and order != self.order_now()):
            raise InvalidArgument(_REORDERED)

    def _check_skipped(self, position: int) -> None:
        """If the state's last sample is nowhere, samples are drawn afresh, and none can be lost."""
        self._pull(position)
        if self._order and self.total and self._order != self._digest_before(position):
            every = itertools.islice(self._samples, self.total) if self.restarts else ()
            if any(self._order_of([sample]) == self._order for sample in every):
                raise InvalidArgument(_REORDERED)
        self._order = None

    def _digest_before(self, position: int) -> str | None:
        row = position - 1 - self._first
        return self._order_of([self._held[row]]) if 0 <= row < len(self._held) else None

    def _order_of(self, samples: Iterable[Sample]) -> str:
        """Digest the samples, with sources by number, so that it holds when they have moved."""
        boxes = hashlib.sha256()
        for sample in map(_checked, samples):
            boxes.update(f"{self._number_of(sample.uri)}{sample.aabb}".encode())
        return digest((boxes.hexdigest(), self._geometry))

    def _rewind(self, samples: Iterable[Sample]) -> None:
        self._iterator, self._epoch_told = iter(samples), None
        self._held: list[Sample] = []
        self._first = 0  # the index of `_held[0]`
        self._error = None

    def _pull(self, stop: int) -> None:
        if self._error or (lacking := stop - self._first - len(self._held)) <= 0:
            return
        try:  # not `islice`, whose call of `__iter__` may start the iterator again
            self._held += map(_checked, map(next, itertools.repeat(self._iterator, lacking)))
        except Exception as error:
            self._error = error

    def _is_transposed(self, array: Array) -> bool:
        """Whether a box on its axes would be another box on those of the frame."""
        names, rank = self._frame.names, len(self.shape)
        dims = list(array.dims or ())
        return bool(names) and len(dims) == rank and dims != names[:rank]

    def _number_of(self, uri: str) -> int:
        """The number of the one source that `uri` names; else -1."""
        if uri not in self._numbers:
            plain = node_uri(normalize(uri))
            plain = self._uris.get(plain, plain)
            self._numbers[uri] = self._numbers.get(plain, -1)
            if plain in self._transposed:
                self._transposed[uri] = self._transposed[plain]
            if plain in self._shifts:
                self._shifts[uri] = self._shifts[plain]
        return self._numbers[uri]

    def _source_of(self, uri: str) -> int:
        if (number := self._numbers.get(uri)) is None:
            number = self._number_of(uri)
        if array := self._transposed.get(uri):
            raise InvalidArgument(
                f"a sample names {uri}, whose axes are {array.dims}, but boxes count on the axes"
                f" {tuple(self._frame.names)} of {self._frame.reference.uri}; name an array with"
                " these axes, or put the field of this one first"
            )
        if number < 0:
            raise InvalidArgument(
                f"a sample names {uri}, which is not an array of exactly one of the sources;"
                " name the array that its box is in, and list its source in `sources`"
            )
        return number

    def _origin_of(self, sample: Sample) -> list[int]:
        extent = [stop - start for start, stop in sample.aabb]
        if extent != self.shape:
            raise (InvalidArgument if len(extent) == len(self.shape) else RankMismatch)(
                f"the box {list(sample.aabb)} of {sample.uri} has extent {extent}, but the first"
                f" sample's is {self.shape}; give all samples one extent"
            )
        starts = [min(max(start, -_FARTHEST), _FARTHEST) for start, _ in sample.aabb]
        starts += [0] * (self._rank - len(starts))
        if shift := self._shifts.get(sample.uri):  # the box counts in the array that it names
            return [start + first for start, first in zip(starts, shift, strict=True)]
        return starts


def _digest(samples: Iterable[Sample]) -> str:
    """Digest a list's boxes, in order. Other iterables may be endless, or differ by epoch."""
    boxes, numbers = hashlib.sha256(), dict[str, int]()
    for sample in map(_checked, samples if isinstance(samples, list | tuple) else ()):
        boxes.update(f"{numbers.setdefault(sample.uri, len(numbers))}{sample.aabb}".encode())
    return boxes.hexdigest()


def _checked(sample: Any) -> Sample:
    if not isinstance(sample, Sample):
        raise TypeError(f"a Loader's iterable must give Sample, not {type(sample).__name__}")
    return sample
