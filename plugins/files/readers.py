"""The reading threads, and the jobs as Python sees them."""

from __future__ import annotations

import logging
import math
import os
import resource
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from damacy.agent import AgentClosed, AgentError, Blob, Region, Settings, TransferError
from damacy.agent.arrays import Records
from damacy.agent.backend import BLOB, Failures, Job, Ranges
from damacy.agent.checksums import crc32
from damacy.agent.compiled import address_of, total_length
from damacy.agent.errors import Refusal
from damacy.agent.workers import give_way, join_threads, start_thread
from damacy.plugins.compiled import (
    JobQueue,
    end_rows,
    known_identities,
    rows_pending,
    wait_for_change,
    wake,
)
from damacy.plugins.files.capi import FileAgent
from damacy.plugins.files.jobs import FILE_READS, REQUEST_BYTES
from damacy.plugins.files.status import PathStrings

_log = logging.getLogger("damacy")

_URGENT_BYTES = 4 << 20  # a job this small, such as chunk headers, does not wait behind large ones
_MIN_PIECE_BYTES = 512 << 10
_STOP_CHECK_S = 0.2
_STARTED_AT_ONCE = 16  # so that a default number of threads does not creep up during a run
_URI = attrgetter("uri")


class Method(NamedTuple):
    """How a backend reads."""

    new_agent: Callable[[], FileAgent]
    open_flags: int
    max_piece_bytes: int  # a piece cannot be cancelled, so this bounds the time that closing takes
    # NIXL fails a whole list without naming the range. This finds out which, and why.
    recover: Callable[[Sequence[Blob], Ranges, Region], Failures]


class _Files:
    """Blobs as the threads see them."""

    def __init__(self, blobs: list[Blob]) -> None:
        self.blobs = blobs
        self.paths = PathStrings(list(map(_URI, blobs)))
        self.identities = known_identities(blobs)


class FileJob:
    def __init__(
        self, files: _Files, ranges: Ranges, region: Region, stopped: threading.Event
    ) -> None:
        self.blobs, self.ranges, self.region = files.blobs, ranges, region
        self.failures: Failures = {}
        self.doubted = bytearray(len(self.blobs))
        self.checks: Records | None = None
        self._stopped = stopped
        self._files = files
        table = bytearray(FILE_READS.itemsize)
        self.address = address_of(table)
        self.fields = fields = np.frombuffer(table, FILE_READS)[0]
        fields["pending"] = fields["rows"] = len(ranges)
        fields["ranges"] = address_of(ranges)
        fields["paths"] = address_of(files.paths.addresses)
        fields["identities"] = address_of(files.identities)
        fields["doubted"] = address_of(self.doubted)
        fields["base"], fields["device"] = region.address, region.device

    def done(self) -> bool:
        return not rows_pending(self.address)

    def result(self, timeout: float | None = None) -> Failures:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while pending := rows_pending(self.address):
            if self._stopped.is_set():
                raise AgentClosed("the reading threads have stopped")
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError
            wait_for_change(self.address, pending, min(left, _STOP_CHECK_S))
        return self.failures


class FileReaders:
    """`count` threads, or up to `most` while they wait for storage.

    Each has a NIXL agent: one that is shared would need locks. For each job that the line lacks of
    a backlog, `step` fewer are at work.
    """

    def __init__(
        self, method: Method, count: int, settings: Settings, most: int = 0, step: int = 0
    ) -> None:
        open_files = max(1, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 4096))
        self.count, most = min(count, open_files), min(max(count, most), open_files)
        self._piece_files = open_files // most
        self._method = method
        self._cpus, self._niceness = settings.cpus, settings.niceness
        self._queue = JobQueue(self.count, most, step if self.count == count else 0)
        self._regions: list[Region] = []
        self._region_changes = 0
        self._jobs: dict[int, FileJob] = {}  # keeps the memory that the threads point into
        self._threads: list[threading.Thread] = []
        self._usual = 0  # how many of `count` have been started
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._last_files: _Files | None = None
        self._has_warned = False

    def register(self, region: Region) -> None:
        with self._lock:
            self._regions.append(region)
            self._region_changes += 1

    def deregister(self, region: Region) -> None:
        """Each reader's agent follows before its next read."""
        with self._lock:
            self._regions.remove(region)
            self._region_changes += 1
            self._forget_ended()

    def submit(
        self,
        blobs: Sequence[Blob],
        ranges: Ranges,
        region: Region,
        mover: str,
        checks: Records | None = None,
    ) -> Job:
        """With the disk cache's `checks`, those say which rows were read well."""
        files, listed = self._last_files, list(blobs)
        if not files or files.blobs != listed:  # a large batch comes in several jobs
            files = self._last_files = _Files(listed)
        job = FileJob(files, ranges, region, self._stopped)
        if checks is not None:
            job.checks = checks
            job.fields["checks"], job.fields["crc32"] = address_of(checks), crc32()
        nbytes = total_length(ranges)
        cost = nbytes + len(ranges) * REQUEST_BYTES
        piece = min(max(cost // self.count + 1, _MIN_PIECE_BYTES), self._method.max_piece_bytes)
        with self._lock:
            if self._stopped.is_set():
                raise AgentClosed("the reading threads have stopped")
            job.fields["piece_bytes"] = piece
            job.fields["region_changes"] = self._region_changes
            self._forget_ended()
            self._jobs[job.address] = job
            self._queue.put(job.address, nbytes <= _URGENT_BYTES)
            wanted = max(len(self._jobs) + cost // piece, _STARTED_AT_ONCE)
            self._start_usual(min(self.count, wanted))
        return Job(0, job, mover, doubted=job.doubted, progress=partial(self._rows_up_to, job))

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            self._queue.stop()
            for address in self._jobs:
                wake(address)

    def join(self, deadline: float) -> bool:
        if ended := join_threads(self._threads, deadline):
            self._jobs.clear()
            self._regions.clear()
        return ended

    def _rows_up_to(self, job: FileJob) -> int:
        """Those that have not ended, of this job and of all that it may be queued behind."""
        with self._lock:
            ahead = takewhile(lambda each: each is not job, self._jobs.values())
            return sum(rows_pending(each.address) for each in (*ahead, job))

    def _start_usual(self, count: int) -> None:
        while self._usual < count:
            self._start_thread()
            self._usual += 1

    def _start_allowed(self) -> None:
        with self._lock:
            if not self._stopped.is_set() and (more := self._queue.claim_readers()):
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                try:
                    self._start_usual(self.count)
                    for _ in range(more):
                        self._start_thread()
                except RuntimeError:  # at a limit on threads, so those there are must all stay
                    self._queue.keep_all_readers()

    def _start_thread(self) -> None:
        self._threads.append(start_thread(f"io-{len(self._threads)}", self._work, self._cpus))

    def _forget_ended(self) -> None:
        for address in list(self._jobs):
            if not rows_pending(address):
                del self._jobs[address]

    def _work(self) -> None:
        give_way(self._niceness)
        agent = None
        files, flags = self._piece_files, self._method.open_flags | os.O_CLOEXEC
        piece = self._queue.take_piece(files, had_one=False)
        while piece[0]:
            problem = None
            try:
                agent = agent or self._method.new_agent()
                changes = self._region_changes
                agent.register_only(self._regions.copy())
                piece, failed = self._queue.serve(agent.session, changes, flags, files, piece)
                if not failed:
                    self._start_allowed()
                    continue
            except AgentError as error:
                problem = error
            refusal = agent.last_refusal if agent else None
            if agent:
                agent.close()
                agent = None
            self._settle(*piece, problem, refusal)
            piece = self._queue.take_piece(files, had_one=True)
        if agent:
            agent.close()

    def _settle(
        self,
        address: int,
        first: int,
        last: int,
        problem: AgentError | None,
        refusal: Refusal | None,
    ) -> None:
        job = self._jobs[address]
        ranges = job.ranges[first:last]
        if job.checks is not None:  # those that have not passed are read from storage
            failures = {}
        elif problem:
            failures = {
                row: TransferError(f"cannot read {job.blobs[blob].uri}: {problem}")
                for row, blob in enumerate(ranges[:, BLOB].tolist())
            }
        else:
            failures = self._method.recover(job.blobs, ranges, job.region)
            for blob in ranges[:, BLOB].tolist():  # it finds only the changes that are certain
                job.doubted[blob] = 1
            if refusal and not failures and not self._has_warned:
                self._has_warned = True
                uri = job.blobs[ranges[0, BLOB]].uri
                _log.warning("a second try made up for this fault: %r", refusal.of(uri))
            elif refusal:
                failures = {row: refusal.explained_by(error) for row, error in failures.items()}
        job.failures.update({first + row: error for row, error in failures.items()})
        end_rows(address, last - first)
