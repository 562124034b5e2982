"""Ranges in flight."""

from __future__ import annotations

import concurrent.futures
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.backend import Failures
from damacy.agent.errors import TransferTimeout


class Part(NamedTuple):
    outcome: Future[Failures]
    rows: NDArray[np.int64]  # the caller's row for each of the job's
    uri: str  # of its first range
    mover: str
    nbytes: int


class Transfer:
    """The caller must leave the destination alone until `done` is true."""

    def __init__(self, parts: Sequence[Part], requests: int, timeout_s: float | None) -> None:
        self.requests = requests
        self._parts = parts
        self._timeout_s = timeout_s
        self._started = time.monotonic()
        self._last_end = last_end = [self._started]
        for part in parts:
            part.outcome.add_done_callback(lambda _: last_end.__setitem__(0, time.monotonic()))

    @property
    def done(self) -> bool:
        return all(part.outcome.done() for part in self._parts)

    @property
    def seconds(self) -> float:
        """From the start to the end of the last part that has ended."""
        return self._last_end[0] - self._started

    @property
    def bytes_by_backend(self) -> Counter[str]:
        totals = Counter[str]()
        for part in self._parts:
            totals[part.mover] += part.nbytes
        return totals

    def wait(self) -> None:
        """Wait for the end, and raise the TransferError of the first range that failed."""
        if failures := self.failures():
            raise failures[min(failures)]

    def failures(self) -> Failures:
        """Wait for the end, and give the error of each range that failed, by row.

        At the deadline, the first row of each unfinished part counts as a TransferTimeout.
        """
        left = None
        if self._timeout_s is not None:
            left = max(0.0, self._started + self._timeout_s - time.monotonic())
        concurrent.futures.wait([part.outcome for part in self._parts], left)
        failures: Failures = {}
        for part in self._parts:
            if part.outcome.done():
                for row, error in part.outcome.result().items():
                    failures[int(part.rows[row])] = error
            else:
                failures[int(part.rows[0])] = TransferTimeout(
                    f"storage did not deliver {part.uri} (or a file read with it) within"
                    f" {self._timeout_s:g} s; check that its mount or server responds"
                )
        return failures
