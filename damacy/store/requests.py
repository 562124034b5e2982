"""Sends metadata requests to their stores, concurrently, and counts them."""

from __future__ import annotations

import math
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from damacy.agent import Agent, AgentClosed, Blob
from damacy.agent.workers import Workers
from damacy.config import LatencyModel
from damacy.diagnostics.stats import Recorder
from damacy.store.kinds.interface import Extent, Located, Store
from damacy.store.kinds.plain import PlainStore, each_on
from damacy.store.mounts import Mounts

Item = TypeVar("Item")
Result = TypeVar("Result")

_MIN_STATS_PER_JOB = 256  # a backend looks many blobs up at once for less than one by one
_LONGEST_DELAY_NS = 1e18


class Requests:
    def __init__(
        self,
        agent: Agent,
        concurrency: int,
        recorder: Recorder,
        latency: LatencyModel,
        cpus: frozenset[int] = frozenset(),
    ) -> None:
        self.agent = agent
        self._workers = Workers("metadata", concurrency, cpus)
        self._store_workers = Workers("store", concurrency, cpus)  # for the jobs of our jobs
        self.mounts = Mounts(PlainStore(agent, self._store_workers))
        self._recorder = recorder
        self._latency = latency
        self._random = random.Random(latency.seed)
        self._stopped = threading.Event()

    def each(
        self, job: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result | Exception]:
        """Run `job` on all items at once. It may make any request but `locate_all`."""
        return each_on(self._workers, job, items)

    def start(self, job: Callable[..., Result], *arguments: object) -> Future[Result]:
        """The same for one job, without waiting for it."""
        return self._workers.submit(job, *arguments)

    def locate_all(
        self, uris: Sequence[str], again: bool = False, to_read: int = 0
    ) -> list[Located]:
        """On several threads, if they are many."""
        groups = []
        for some in self._by_store(uris).values():
            size = max(_MIN_STATS_PER_JOB, math.ceil(len(some) / self._workers.count))
            groups += [some[start : start + size] for start in range(0, len(some), size)]
        found: dict[str, Located] = {}
        answers = self.each(partial(self.locate, again=again, to_read=to_read), groups)
        for group, answer in zip(groups, answers, strict=True):
            if isinstance(answer, Exception):
                found.update(dict.fromkeys(group, answer))
            else:
                found.update(zip(group, answer, strict=True))
        return list(map(found.__getitem__, uris))

    def locate(self, uris: Sequence[str], again: bool = False, to_read: int = 0) -> list[Located]:
        """With `again`, nothing is taken from what a store or a backend remembers.

        `to_read` is the `nbytes` of `Backend.stat_to_read`, for keys that will be read whole.
        """
        found: dict[str, Located] = {}
        for store, some in self._by_store(uris).items():
            with self.request("stat"):
                if to_read and not again:
                    answer = store.locate_to_read(some, to_read)
                else:
                    answer = store.locate(some, again)
            found.update(zip(some, answer, strict=True))
        return list(map(found.__getitem__, uris))

    def read(self, uri: str, span: slice) -> tuple[Extent, bytes] | None:
        with self.request("submit"):
            return self.mounts.store_of(uri).read(uri, span)

    def stat(self, uris: Sequence[str], again: bool = False) -> list[Blob | Exception | None]:
        """As `locate`, for those who need only sizes and versions."""
        found = zip(uris, self.locate(uris, again), strict=True)
        return [each.as_blob(uri) if isinstance(each, Extent) else each for uri, each in found]

    def fetch(self, uri: str, span: slice) -> tuple[Blob, bytes] | None:
        """As `read`, for those who need only the size and version."""
        found = self.read(uri, span)
        return found and (found[0].as_blob(uri), found[1])

    def children(self, uri: str, limit: int) -> list[str]:
        with self.request("stat"):
            return self.mounts.store_of(uri).children(uri, limit)

    def has_listings(self, uri: str) -> bool:
        return self.mounts.store_of(uri).has_listings(uri)

    @contextmanager
    def request(self, kind: str) -> Iterator[None]:
        if self._stopped.is_set():
            raise AgentClosed("metadata requests have stopped")
        self._recorder.count(metadata_backend_read_jobs=1)
        self._recorder.active("metadata_backend_read", 1)
        try:
            if delay_ns := self._delay_ns():
                self._sleep(kind, delay_ns)
            yield
        finally:
            self._recorder.active("metadata_backend_read", -1)

    def stop(self) -> None:
        self._stopped.set()
        self._workers.stop()
        self._store_workers.stop()

    def join(self, deadline: float) -> bool:
        return self._workers.join(deadline) & self._store_workers.join(deadline)

    def _by_store(self, uris: Sequence[str]) -> dict[Store, list[str]]:
        groups = defaultdict(list)
        for uri in uris:
            groups[self.mounts.store_of(uri)].append(uri)
        return groups

    def _delay_ns(self) -> int:
        model = self._latency
        tail = 0.0
        if model.lognormal_mu_ln_ns or model.lognormal_sigma_ln_ns:
            exponent = self._random.gauss(model.lognormal_mu_ln_ns, model.lognormal_sigma_ln_ns)
            tail = math.exp(min(exponent, math.log(_LONGEST_DELAY_NS)))
        return int(min(model.baseline_ns + tail, model.cap_ns or _LONGEST_DELAY_NS))

    def _sleep(self, kind: str, delay_ns: int) -> None:
        recorder = self._recorder
        recorder.count(
            metadata_latency_ops=1,
            metadata_latency_total_sleep_ns=delay_ns,
            **{f"metadata_latency_{kind}_ops": 1},
        )
        recorder.peak("metadata_latency_max_sleep_ns", delay_ns)
        recorder.active("metadata_latency", 1)
        self._stopped.wait(delay_ns / 1e9)
        recorder.active("metadata_latency", -1)
