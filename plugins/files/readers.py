"""The reading threads, and the jobs as Python sees them."""

from __future__ import annotations

import math
import os
import resource
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from damacy.agent import AgentClosed, AgentError, Blob, Region, TransferError
from damacy.agent.backend import BLOB, Failures, Ranges
from damacy.agent.ranges import total_length
from damacy.agent.workers import join_threads, start_thread
from damacy.plugins.files import queue
from damacy.plugins.files.capi import FileAgent
from damacy.plugins.files.status import Paths

_URGENT_BYTES = 4 << 20  # a job this small, such as chunk headers, does not wait behind large ones
_MIN_PIECE_BYTES = 512 << 10
_STOP_CHECK_S = 0.2


class Method(NamedTuple):
    """How a backend reads."""

    new_agent: Callable[[], FileAgent]
    open_flags: int
    max_piece_bytes: int  # a piece cannot be cancelled, so this bounds the time that closing takes
    # NIXL fails a whole list without naming the range. This finds out which, and why.
    recover: Callable[[Sequence[Blob], Ranges, Region], Failures]


class FileJob:
    def __init__(
        self, blobs: Sequence[Blob], ranges: Ranges, region: Region, stopped: threading.Event
    ) -> None:
        self.blobs, self.ranges, self.region = blobs, ranges, region
        self.failures: Failures = {}
        self._stopped = stopped
        uris, sizes, versions = zip(*blobs, strict=True)
        self._paths = Paths(uris)
        self._identities = np.empty((len(blobs), 2), np.int64)
        self._identities[:, 0] = sizes
        # Blobs of other backends may be in the list, though no range names them.
        self._identities[:, 1] = [each if type(each) is int else 0 for each in versions]
        self.words = words = np.zeros(queue.REGION + 1, np.int64)
        words[queue.PENDING] = words[queue.ROWS] = len(ranges)
        words[queue.RANGES] = ranges.ctypes.data
        words[queue.PATHS] = self._paths.addresses.ctypes.data
        words[queue.IDENTITIES] = self._identities.ctypes.data
        words[queue.BASE], words[queue.DEVICE] = region.address, region.device
        self.address: int = words.ctypes.data

    def done(self) -> bool:
        return not queue.rows_pending(self.address)

    def result(self, timeout: float | None = None) -> Failures:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while pending := queue.rows_pending(self.address):
            if self._stopped.is_set():
                raise AgentClosed("the reading threads have stopped")
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError
            queue.wait_for_change(self.address, pending, min(left, _STOP_CHECK_S))
        return self.failures


class Readers:
    """Up to `count` threads, each with a NIXL agent: one that is shared would need locks."""

    def __init__(self, method: Method, count: int, cpus: frozenset[int]) -> None:
        open_files = max(1, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 4096))
        self._count = min(count, open_files)
        self._piece_files = open_files // self._count
        self._method = method
        self._cpus = cpus
        self._words = np.zeros(queue.QUEUE_WORDS, np.int64)
        self._queue: int = self._words.ctypes.data
        self._regions: list[Region] = []
        self._jobs: dict[int, FileJob] = {}  # keeps the memory that the threads point into
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def register(self, region: Region) -> None:
        self._regions.append(region)

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> FileJob:
        job = FileJob(blobs, ranges, region, self._stopped)
        nbytes = total_length(ranges)
        cost = nbytes + len(ranges) * queue.REQUEST_BYTES
        piece = min(max(cost // self._count + 1, _MIN_PIECE_BYTES), self._method.max_piece_bytes)
        with self._lock:
            if self._stopped.is_set():
                raise AgentClosed("the reading threads have stopped")
            job.words[queue.PIECE_BYTES], job.words[queue.REGION] = (
                piece,
                self._regions.index(region),
            )
            self._forget_ended()
            self._jobs[job.address] = job
            queue.put(self._queue, job.address, nbytes <= _URGENT_BYTES)
            while len(self._threads) < min(self._count, len(self._jobs) + cost // piece):
                name = f"io-{len(self._threads)}"
                self._threads.append(start_thread(name, self._work, self._cpus))
        return job

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            queue.stop(self._queue)
            for address in self._jobs:
                queue.wake(address)

    def join(self, deadline: float) -> bool:
        if ended := join_threads(self._threads, deadline):
            self._jobs.clear()
            self._regions.clear()
        return ended

    def _forget_ended(self) -> None:
        for address, job in list(self._jobs.items()):
            if job.words[queue.PENDING] == 0:
                del self._jobs[address]

    def _work(self) -> None:
        agent = None
        files, flags = np.empty(self._piece_files, np.int64), self._method.open_flags | os.O_CLOEXEC
        piece = queue.take_piece(self._queue, len(files))
        while piece[0]:
            problem = None
            try:
                agent = agent or self._method.new_agent()
                for region in self._regions[len(agent.regions) :]:
                    agent.register(region)
                known = len(agent.regions)
                piece = queue.serve(self._queue, agent.session, known, flags, files, *piece)
                if not piece[0] or self._jobs[piece[0]].words[queue.REGION] >= known:
                    continue
            except AgentError as error:
                problem = error
            if agent:
                agent.close()
                agent = None
            self._settle(*piece, problem)
            piece = queue.take_piece(self._queue, len(files))
        if agent:
            agent.close()

    def _settle(self, address: int, first: int, last: int, problem: AgentError | None) -> None:
        job = self._jobs[address]
        ranges = job.ranges[first:last]
        if problem:
            failures = {
                row: TransferError(f"cannot read {job.blobs[blob].uri}: {problem}")
                for row, blob in enumerate(ranges[:, BLOB].tolist())
            }
        else:
            failures = self._method.recover(job.blobs, ranges, job.region)
        job.failures.update({first + row: error for row, error in failures.items()})
        queue.end_rows(address, last - first)
