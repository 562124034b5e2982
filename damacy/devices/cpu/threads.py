"""Threads that decode chunks and copy out their crops: the CPU device's, and the host stage's."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from damacy.agent import AgentClosed, Region
from damacy.agent.arrays import Ints2
from damacy.agent.fair_share import core_share
from damacy.agent.memory import allocate_host
from damacy.agent.workers import Workers
from damacy.devices.cpu import compiled
from damacy.diagnostics.nvtx import traced
from damacy.errors import OutOfMemory
from damacy.formats.codec_library import codec_library
from damacy.plan.tables import Fault, Work

if not TYPE_CHECKING and compiled.processor_has_avx2():
    from damacy.devices.cpu import compiled_avx2 as compiled  # the same sources, with wider vectors

_BYTES_PER_THREAD = 1 << 20  # less work than this is not worth waking another thread
_NO_SPANS = np.empty((0, 2), np.int64)


class JobAddresses(NamedTuple):
    first: int  # of the job's chunks
    stop: int
    shares: int  # that each is taken in, unless it must be decoded
    cursor: int  # counts the shares that threads have taken
    stopped: int  # a flag
    slot: int


class ChunkJob(NamedTuple):
    """Chunks to decode, and to copy to where their placements say."""

    work: Work
    sources: range
    output_bytes: int
    owner: object  # holds all that the addresses point into, should the pipeline close meanwhile
    slot: int = 0
    splits_chunks: bool = False  # threads may share one that needs no decoding
    crc32c_spans: Ints2 = _NO_SPANS  # these two are as in compiled/chunks.py
    decode: Callable[[int, int], bool] | None = None


class JobResult(NamedTuple):
    damage: tuple[int, Fault] | None  # the first such chunk
    seconds: float  # of the thread that took longest
    stored_bytes: int
    decoded_bytes: int
    thread_seconds: float  # these two are sums over the threads
    cpu_seconds: float


class _ThreadResult(NamedTuple):
    row: int
    fault: int
    seconds: float
    cpu_seconds: float


class RunningJob(NamedTuple):
    runs: list[Future[_ThreadResult]]  # one for each thread
    stored_bytes: int
    decoded_bytes: int

    def has_ended(self) -> bool:
        return all(run.done() for run in self.runs)

    def result(self) -> JobResult:
        """Wait until no thread works on the job any more."""
        for run in self.runs:
            run.exception()
        results = [run.result() for run in self.runs]
        damage = min(((run.row, Fault(run.fault)) for run in results if run.fault), default=None)
        seconds, cpu = [run.seconds for run in results], sum(run.cpu_seconds for run in results)
        sizes = self.stored_bytes, self.decoded_bytes
        return JobResult(damage, max(seconds), *sizes, sum(seconds), cpu)


class ChunkThreads:
    """A thread for each core. One that finds no chunk left in a job goes on to the next job."""

    def __init__(self, name: str, cpus: frozenset[int], scratch_bytes: int, count: int = 0) -> None:
        self.workers = Workers(name, count or core_share(cpus), cpus)
        self._scratch = _Scratch(scratch_bytes)
        self._stopped = np.zeros(1, np.int64)
        self._run = traced(name)(compiled.run_chunks)

    def start(self, job: ChunkJob) -> RunningJob:
        """Queue the job."""
        sources = job.sources
        stored, decoded, scratch_bytes = compiled.job_sizes(job.work, sources.start, sources.stop)
        worth = (decoded + job.output_bytes) // _BYTES_PER_THREAD + 1
        threads = self.workers.count if job.decode else min(self.workers.count, worth)
        shares = -(-2 * threads // len(sources)) if job.splits_chunks and threads > 1 else 1
        cursor = np.zeros(1, np.int64)

        def run() -> _ThreadResult:
            taken = (
                sources.start,
                sources.stop,
                shares,
                cursor.ctypes.data,
                self._stopped.ctypes.data,
            )
            addresses = JobAddresses(*taken, job.slot)
            with self._scratch.borrowed(scratch_bytes) as scratch:
                started, cpu = time.perf_counter(), time.thread_time()
                verdict = self._run(
                    job.work, addresses, scratch, codec_library(), job.crc32c_spans, job.decode
                )
            return _ThreadResult(*verdict, time.perf_counter() - started, time.thread_time() - cpu)

        runs = [self.workers.submit(run) for _ in range(min(threads, shares * len(sources)))]
        return RunningJob(runs, stored, decoded)

    def stop(self) -> None:
        """Fail all jobs. A thread still ends the chunk that it has."""
        self.workers.stop()
        self._stopped[0] = 1  # only now, when no job can pass for complete
        self._scratch.close()

    def join(self, deadline: float) -> bool:
        return self.workers.join(deadline)


class _Scratch:
    """Buffers to decode into, kept for the next job. Only one that is alone may pass the bound."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._lent_bytes = 0
        self._idle: list[Region] = []
        self._changed = threading.Condition()
        self._closed = False

    @contextlib.contextmanager
    def borrowed(self, nbytes: int) -> Iterator[int]:
        if not nbytes:
            yield 0
            return
        with self._changed:
            region = self._take(nbytes)
            self._lent_bytes += region.nbytes
        try:
            yield region.address
        finally:
            with self._changed:
                self._lent_bytes -= region.nbytes
                self._idle.append(region)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._idle.clear()
            self._changed.notify_all()

    def _take(self, nbytes: int) -> Region:
        while not self._closed:
            while self._idle:  # those that are too small are freed
                if (region := self._idle.pop()).nbytes >= nbytes:
                    return region
            if not self._lent_bytes or self._lent_bytes + nbytes <= self._most_bytes:
                try:
                    return allocate_host(nbytes)
                except OSError as error:
                    if not self._lent_bytes:
                        raise OutOfMemory(
                            f"cannot allocate {nbytes} bytes to decode a chunk in ({error})"
                        ) from error
            self._changed.wait()
        raise AgentClosed("the decoding threads have stopped")
