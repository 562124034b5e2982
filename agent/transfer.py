"""Tracks ranges in flight, and waits for them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from damacy.agent.backend import Failures, Job
from damacy.agent.errors import TransferTimeout

_LOOKS_PER_TIMEOUT = 16  # at its progress


class TransferPart(NamedTuple):
    job: Job
    rows: NDArray[np.int64]  # the caller's row for each of the job's
    uri: str  # of its first range
    nbytes: int


class Transfer:
    """Tracks the ranges of one read. Leave their destination alone until `done` is true."""

    def __init__(
        self, parts: Sequence[TransferPart], requests: int, timeout_s: float | None
    ) -> None:
        self.requests = requests
        self._parts = parts
        self._timeout_s = timeout_s
        self._started = time.monotonic()
        self._moved_at = 0.0  # when a wait began, or last saw progress
        self._progress: object = None
        self._steps: list[Callable[[Failures], Failures]] = []
        self._ended_with: Failures | None = None
        self._waiting = threading.Lock()  # so that the steps run once
        self.seconds = 0.0  # from the start until a wait saw the end

    @property
    def done(self) -> bool:
        """Whether every range has ended, so that nothing more is written."""
        return all(part.job.outcome.done() for part in self._parts)

    @property
    def bytes_by_backend(self) -> Counter[str]:
        totals = Counter[str]()
        for part in self._parts:
            totals[part.job.mover] += part.nbytes - sum(part.job.rerouted.values())
            totals.update(part.job.rerouted)
        return +totals

    @property
    def doubted(self) -> set[int]:
        """The indexes of the blobs that may have changed since `stat`; look them up again."""
        flags = [part.job.doubted for part in self._parts if 1 in part.job.doubted]
        return {index for each in flags for index, flag in enumerate(each) if flag}

    def progress(self) -> object:
        """Its result changes while the transfer is not stuck."""
        return [part.job.progress() for part in self._parts if not part.job.outcome.done()]

    def then(self, step: Callable[[Failures], Failures]) -> Self:
        """Pass the failures through `step` when a wait ends: once, unless it has timed out."""
        self._steps.append(step)
        return self

    def ends_by(self, deadline: float) -> bool:
        """Wait for the end, but not past this `time.monotonic()`."""
        try:
            for part in self._parts:
                part.job.outcome.result(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            return False
        return True

    def wait(self) -> None:
        """Wait for the end, and raise the TransferError of the first range that failed."""
        if failures := self.failures():
            raise failures[min(failures)]

    def failures(self) -> Failures:
        """Wait for the end, and give the error of each range that failed, by row.

        After `timeout_s` without progress, the first row of each unfinished part counts as a
        TransferTimeout.
        """
        with self._waiting:
            return self._wait_for_parts() if self._ended_with is None else self._ended_with

    def _wait_for_parts(self) -> Failures:
        failures: Failures = {}
        has_ended = True
        self._moved_at = self._moved_at or time.monotonic()
        for part in self._parts:
            try:
                for row, error in self._result(part.job).items():
                    failures[int(part.rows[row])] = error
            except TimeoutError:
                has_ended = False
                failures[int(part.rows[0])] = TransferTimeout(
                    f"storage did not deliver {part.uri} (or a file read with it) within"
                    f" {self._timeout_s:g} s: the read by {part.job.mover} is stuck in progress;"
                    " check that its mount or server responds"
                )
        self.seconds = self.seconds or time.monotonic() - self._started
        for step in self._steps:
            failures = step(failures)
        if has_ended:
            self._ended_with, self._steps = failures, []
        return failures

    def _result(self, job: Job) -> Failures:
        if self._timeout_s is None:
            return job.outcome.result()
        while (left := self._moved_at + self._timeout_s - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                return job.outcome.result(min(left, self._timeout_s / _LOOKS_PER_TIMEOUT))
            if (progress := self.progress()) != self._progress:
                self._progress, self._moved_at = progress, time.monotonic()
        return job.outcome.result(0)
