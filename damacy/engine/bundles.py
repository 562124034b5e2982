"""Takes small batches through the engine several at a time, as one request into one slot.

A request costs the stages a few milliseconds of Python whatever its size. Batches are held back
only while a bundle's worth is under way or ready, so nobody waits for one to fill.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Ints, ints
from damacy.engine.results import Failed, Finished
from damacy.engine.slots import Slots
from damacy.plan.compiled import relocate
from damacy.plan.request import BatchRequest
from damacy.plan.tables import Crops

_BEFORE_FIRST_PLAN = 4  # batches that start one by one; the rest wait to learn a bundle's size


class _Bundle(NamedTuple):
    requests: list[BatchRequest]
    wanted: bool = True


class Bundler:
    """Joins small batches into bundles, and splits the results up again.

    `start` gets bundles, whose results go to `finish`. `deliver` gets each batch, in order, and
    `count_ready` says how many of those have yet to be taken.
    """

    def __init__(
        self,
        slots: Slots,
        start: Callable[[BatchRequest], None],
        deliver: Callable[[Finished | Failed], None],
        count_ready: Callable[[], int],
    ) -> None:
        self.size = 0  # batches in a full bundle, once a plan has told
        self._slots = slots
        self._start = start
        self._deliver = deliver
        self._count_ready = count_ready
        self._held: list[BatchRequest] = []
        self._started: deque[_Bundle] = deque()
        self._in_flight = 0  # batches
        self._lock = threading.Lock()

    def add(self, request: BatchRequest) -> None:
        with self._lock:
            if self._held and (request.alone or _kind(request) != _kind(self._held[0])):
                while self._held:
                    self._start_held()
            if request.alone:
                self._start_bundle([request])
            else:
                self._held.append(request)
                self._start_if_due()

    def resize(self, size: int) -> None:
        with self._lock:
            self.size = size
            self._start_if_due()

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    def start_if_due(self) -> None:
        """After batches were taken, and before any wait for one."""
        with self._lock:
            self._start_if_due()

    def start_all(self) -> None:
        """Without waiting for a last bundle to fill, once its size is known."""
        with self._lock:
            while self._held and self.size:
                self._start_held()

    def finish(self, result: Finished | Failed) -> None:
        with self._lock:
            requests, wanted = self._started.popleft()
            self._in_flight -= len(requests)
            if wanted and isinstance(result, Failed) and len(requests) > 1:
                self._restart([[request] for request in requests])  # to find the one at fault
                wanted = False
        if isinstance(result, Failed):
            if wanted:
                self._deliver(result)
        elif wanted:
            parts = self._slots.hand_out(result.slot, len(requests))
            for request, part in zip(requests, parts, strict=True):
                self._deliver(Finished(request, part))
        else:
            self._slots.take_back_unused(result.slot)
        self.start_if_due()

    def repeat_uncached(self) -> None:
        """Start the oldest bundle again without the caches, in place of `finish`."""
        with self._lock:
            requests, wanted = self._started.popleft()
            self._in_flight -= len(requests)
            if wanted:
                self._restart([requests], uncached=True)
            self._start_if_due()

    def _start_if_due(self) -> None:
        enough = self.size - self._count_ready() if self.size else _BEFORE_FIRST_PLAN
        while self._held and (0 < self.size <= len(self._held) or self._in_flight < enough):
            self._start_held()

    def _start_held(self) -> None:
        size = self.size or 1
        bundle, self._held = self._held[:size], self._held[size:]
        self._start_bundle(bundle)

    def _start_bundle(self, requests: list[BatchRequest], uncached: bool = False) -> None:
        self._started.append(_Bundle(requests))
        self._in_flight += len(requests)
        joined = _joined(requests, self._slots.batch_bytes)
        self._start(replace(joined, uncached=True) if uncached else joined)

    def _restart(self, bundles: list[list[BatchRequest]], uncached: bool = False) -> None:
        """Start these bundles again, and the later ones too, as they would hold the slots."""
        later = [bundle.requests for bundle in self._started if bundle.wanted]
        self._started = deque(bundle._replace(wanted=False) for bundle in self._started)
        for bundle in bundles:
            self._start_bundle(bundle, uncached)
        for bundle in later:
            self._start_bundle(bundle)


def _kind(request: BatchRequest) -> tuple[object, ...]:
    """Return what requests must have in common to be joined: the same columns."""
    crops = request.crops
    return (
        crops.start.shape[1],
        not len(crops.taken),
        not len(crops.adjustment),
        request.mixed_ranks,
    )


def _joined(requests: list[BatchRequest], stride: int) -> BatchRequest:
    """Join requests into one, whose batches lie `stride` bytes apart."""
    if len(requests) == 1:
        return requests[0]
    spelled = list(chain.from_iterable([request.uris for request in requests]))
    uris = list(dict.fromkeys(spelled))
    numbers = dict(zip(uris, range(len(uris)), strict=True))
    columns = zip(*[request.crops for request in requests], strict=True)
    crops = Crops(*map(_stacked, columns))
    sizes = [len(part) for each in requests for part in (each.crops.array, each.uris)]
    renumbered = ints(map(numbers.__getitem__, spelled))
    relocate(crops.array, crops.target, ints(sizes), renumbered, stride)
    first, last, count = requests[0], requests[-1], len(requests)
    nbytes = (count - 1) * stride + last.nbytes
    shape = count, *first.shape
    return BatchRequest(
        uris, crops, shape, nbytes, first.mixed_ranks, count, packings=first.packings
    )


def _stacked(parts: tuple[Ints, ...]) -> Ints:
    """Concatenate the parts, without giving up the GIL as np.concatenate would."""
    if not len(parts[0]):
        return parts[0]
    joined = bytearray().join(parts)  # type: ignore[arg-type]
    return np.frombuffer(joined, np.int64).reshape(-1, *parts[0].shape[1:])
