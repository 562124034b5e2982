"""When a request that is late is made a second time, while the first goes on."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from damacy.agent.workers import Workers
from damacy.plugins.objects.bucket import Bucket
from damacy.plugins.objects.flow import Flow, Speed

Result = TypeVar("Result")

_TIMES_THE_USUAL = 4
_SOONEST_S, _SOONEST_UNMEASURED_S = 0.25, 1.0  # a busy host alone makes shorter delays
_SHARE = 0.03  # of the requests that end
_FIRST_CREDIT, _MOST_CREDIT = 2.0, 64.0
# A stalled batch ends no more requests, and so earns no credit. It gets hedges by the clock.
_PERIOD_WITHOUT_CREDIT_S = 1.0


class Hedging:
    """Of one bucket. Threads may race for its credit, which at worst makes a hedge more."""

    def __init__(self, bucket: Bucket, flow: Flow) -> None:
        self._bucket = bucket
        self._flow = flow
        self._credit = _FIRST_CREDIT
        self._latest_at = 0.0

    @property
    def patience(self) -> Speed:
        """A request that is slower than this is late."""
        speed = self._flow.speed
        soonest = _SOONEST_S if self._flow.is_measured else _SOONEST_UNMEASURED_S
        latency_s = max(_TIMES_THE_USUAL * speed.latency_s, soonest)
        return Speed(latency_s, _TIMES_THE_USUAL * speed.s_per_byte)

    def earn(self, requests: float) -> None:
        self._credit = min(self._credit + _SHARE * requests, _MOST_CREDIT)

    def spend(self, now: float) -> bool:
        """Whether a late request may be hedged now."""
        if self._bucket.connector.options.retries == 0 or self._bucket.session.retry_after.holds:
            return False
        if self._credit < 1 and now < self._latest_at + _PERIOD_WITHOUT_CREDIT_S:
            return False
        self._credit, self._latest_at = max(self._credit - 1, 0), now
        return True

    def run(
        self, workers: Workers, requests: Sequence[Callable[[], Result]]
    ) -> list[futures.Future[Result]]:
        """For requests that block, and may have several steps. Gives the attempts that won."""
        firsts = [workers.submit(request) for request in requests]
        return [self._race(workers, *each) for each in zip(requests, firsts, strict=True)]

    def _race(
        self, workers: Workers, request: Callable[[], Result], first: futures.Future[Result]
    ) -> futures.Future[Result]:
        attempts, wait_s = [first], max(self.patience.latency_s, _SOONEST_UNMEASURED_S)
        while not (ended := futures.wait(attempts, wait_s, futures.FIRST_COMPLETED).done):
            if self.spend(time.monotonic()):
                attempts.append(workers.submit(request))
                wait_s *= 2
        self.earn(1)
        return ended.pop()
