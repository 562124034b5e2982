"""Runs metadata requests concurrently, and counts them."""

from __future__ import annotations

import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from damacy.agent import Agent, AgentClosed, Blob, TransferError
from damacy.agent.workers import Workers
from damacy.config import LatencyModel
from damacy.stats import Recorder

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
        self._recorder = recorder
        self._latency = latency
        self._random = random.Random(latency.seed)
        self._stopped = threading.Event()

    def each(
        self, job: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result | Exception]:
        """Run `job` on all items at once. It may call `fetch`, `stat` and `children`."""
        futures = [self._workers.submit(job, item) for item in items]
        results: list[Result | Exception] = []
        for future in futures:
            error = future.exception()
            results.append(error if isinstance(error, Exception) else future.result())
        return results

    def stat_all(self, uris: Sequence[str]) -> list[Blob | Exception | None]:
        """Of one backend."""
        size = max(_MIN_STATS_PER_JOB, math.ceil(len(uris) / self._workers.count))
        groups = [uris[start : start + size] for start in range(0, len(uris), size)]
        answers: list[Blob | Exception | None] = []
        for group, answer in zip(groups, self.each(self.stat, groups), strict=True):
            answers += [answer] * len(group) if isinstance(answer, Exception) else answer
        return answers

    def fetch(self, uri: str, span: slice) -> tuple[Blob, bytes] | None:
        with self.request("submit"):
            return self.agent.backend(uri).fetch(uri, span)

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        with self.request("stat"):
            return self.agent.backend(uris[0]).stat(uris)

    def children(self, uri: str, limit: int) -> list[str]:
        with self.request("stat"):
            return self.agent.backend(uri).children(uri, limit)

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

    def join(self, deadline: float) -> bool:
        return self._workers.join(deadline)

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
