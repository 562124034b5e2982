"""A read from the disk cache. What it lacks, and what fails its check, comes from below."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter

import numpy as np

from damacy.agent.arrays import Ints
from damacy.agent.backend import Failures, Job
from damacy.agent.chunks.pieces import Reads
from damacy.agent.chunks.tiers import Read
from damacy.agent.compiled import total_length
from damacy.agent.transfer import Transfer, TransferPart
from damacy.plugins.compiled import unsound_checks
from damacy.plugins.disk.contents import DiskContents, OnDisk
from damacy.plugins.disk.tables import MOVER


class CheckedRead:
    """An `Outcome`, which several threads may wait for. `job` reads what was `found`."""

    def __init__(
        self,
        job: Job,
        found: OnDisk,
        contents: DiskContents,
        reads: Reads,
        below: Read,
        timeout_s: float | None,
    ) -> None:
        part = TransferPart(job, _row_numbers(len(found.ranges)), found.data_paths[0], 0)
        self._from_disk = Transfer([part], len(found.ranges), timeout_s)
        self._found, self._contents = found, contents
        self._reads, self._below = reads, below
        self._moved = Counter({MOVER: total_length(found.ranges)})
        self._doubted = bytearray(len(reads.source.blobs))
        self._passed_down: list[tuple[Ints, Transfer]] = []
        self._lock = threading.Lock()
        self._is_checked = self._is_counted = False
        self._pass_down(found.lacking)

    def as_transfer(self) -> Transfer:
        """It needs no timeout, since each of the transfers within it has its own."""
        # Each byte counts for its true mover, so none is left for the job's own.
        job = Job(0, self, "", self._moved, self._doubted, self._progress)
        part = TransferPart(job, _row_numbers(len(self._reads.table)), "", 0)
        return Transfer([part], sum(each.requests for each in self._transfers()), None)

    def done(self) -> bool:
        return all(each.done for each in self._transfers())

    def result(self, timeout: float | None = None) -> Failures:
        if timeout is not None and not self._ends_by(time.monotonic() + timeout):
            raise TimeoutError
        if (stuck := self._from_disk.failures()) and not self._from_disk.done:
            return {0: stuck[min(stuck)]}
        self._pass_down_unsound()
        failures: Failures = {}
        for rows, transfer in self._passed_down:
            failures |= {int(rows[row]): error for row, error in transfer.failures().items()}
        with self._lock:
            for _, transfer in () if self._is_counted else self._passed_down:
                self._moved.update(transfer.bytes_by_backend)
                for number in transfer.doubted:
                    self._doubted[number] = 1
            self._is_counted = True
        return failures

    def _ends_by(self, deadline: float) -> bool:
        if not self._from_disk.ends_by(deadline):
            return False
        self._pass_down_unsound()
        return all(each.ends_by(deadline) for _, each in self._passed_down)

    def _pass_down_unsound(self) -> None:
        with self._lock:
            if not self._is_checked and len(unsound := unsound_checks(self._found.checks)):
                self._contents.forget(unsound)  # so that the tier keeps them anew
                self._moved[MOVER] -= total_length(
                    self._found.ranges[self._found.checks["is_sound"] == 0]
                )
                runs = map(np.arange, unsound["row"], unsound["last_row"] + 1)
                self._pass_down(np.unique(np.concatenate(list(runs))))
            self._is_checked = True

    def _pass_down(self, rows: Ints) -> None:
        if len(rows):
            self._passed_down.append((rows, self._below(self._reads.take(rows))))

    def _transfers(self) -> list[Transfer]:
        return [self._from_disk, *(transfer for _, transfer in self._passed_down)]

    def _progress(self) -> object:
        return [each.progress() for each in self._transfers()]


def _row_numbers(count: int) -> Ints:
    """At least so many."""
    return _numbers_below(1 << count.bit_length())


_numbers_below = functools.cache(np.arange)  # since `arange` gives up the GIL
