"""Ranges in flight."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.backend import Failures, Job
from damacy.agent.errors import TransferTimeout


class Part(NamedTuple):
    job: Job
    rows: NDArray[np.int64]  # the caller's row for each of the job's
    uri: str  # of its first range
    nbytes: int


class Transfer:
    """The caller must leave the destination alone until `done` is true."""

    def __init__(self, parts: Sequence[Part], requests: int, timeout_s: float | None) -> None:
        self.requests = requests
        self._parts = parts
        self._timeout_s = timeout_s
        self._started = time.monotonic()
        self.seconds = 0.0  # from the start until a wait saw the end

    @property
    def done(self) -> bool:
        return all(part.job.outcome.done() for part in self._parts)

    @property
    def bytes_by_backend(self) -> Counter[str]:
        totals = Counter[str]()
        for part in self._parts:
            totals[part.job.mover] += part.nbytes - sum(part.job.rerouted.values())
            totals.update(part.job.rerouted)
        return +totals

    def wait(self) -> None:
        """Wait for the end, and raise the TransferError of the first range that failed."""
        if failures := self.failures():
            raise failures[min(failures)]

    def failures(self) -> Failures:
        """Wait for the end, and give the error of each range that failed, by row.

        At the deadline, the first row of each unfinished part counts as a TransferTimeout.
        """
        failures: Failures = {}
        for part in self._parts:
            left = None
            if self._timeout_s is not None:
                left = max(0.0, self._started + self._timeout_s - time.monotonic())
            try:
                for row, error in part.job.outcome.result(left).items():
                    failures[int(part.rows[row])] = error
            except TimeoutError:
                failures[int(part.rows[0])] = TransferTimeout(
                    f"storage did not deliver {part.uri} (or a file read with it) within"
                    f" {self._timeout_s:g} s: the read by {part.job.mover} is stuck in progress;"
                    " check that its mount or server responds"
                )
        self.seconds = self.seconds or time.monotonic() - self._started
        return failures
