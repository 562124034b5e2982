"""Threads that decode chunks and copy out their crops: the CPU device's, and the host stage's."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from damacy.agent import AgentClosed, Region
from damacy.agent.arrays import Ints2
from damacy.agent.fair_share import core_share
from damacy.agent.memory import allocate_host
from damacy.agent.workers import Workers, give_way
from damacy.devices.cpu import compiled
from damacy.errors import OutOfMemory
from damacy.formats.codec_library import codec_library
from damacy.plan.tables import Fault, Work

if not TYPE_CHECKING and compiled.processor_has_avx2():
    from damacy.devices.cpu import compiled_avx2 as compiled  # the same sources, with wider vectors

_BYTES_PER_THREAD = 1 << 20  # less work than this is not worth waking another thread
_SHARES_OF_SCRATCH = 8  # of which the threads may keep one between jobs
_NO_SPANS = np.empty((0, 2), np.int64)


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


class RunningJob:
    """A job from its start until no thread works on it any more."""

    def __init__(self, job: ChunkJob, queue: compiled.ChunkQueue, most_threads: int) -> None:
        sources = job.sources
        sizes = compiled.job_sizes(job.work, sources.start, sources.stop)
        self._stored, self._decoded, self.scratch_bytes, calls_python = sizes
        worth = (self._decoded + job.output_bytes) // _BYTES_PER_THREAD + 1
        threads = most_threads if calls_python else min(most_threads, worth)
        shares = -(-2 * threads // len(sources)) if job.splits_chunks and threads > 1 else 1
        self.threads = min(threads, shares * len(sources))
        self.entry = compiled.QueuedJob(job, self.threads, shares, self.scratch_bytes, calls_python)
        self.has_ended = self.entry.has_ended
        self.error: BaseException | None = None
        self._job: ChunkJob | None = job
        self._queue = queue

    def result(self) -> JobResult:
        """Wait for its end."""
        self._queue.wait(self.entry)
        if not self.has_ended():
            raise AgentClosed("the decoding threads have stopped")
        self._job = None
        if self.error:
            raise self.error
        row, fault, seconds = self.entry.outcome()
        damage = (row, Fault(fault)) if fault else None
        return JobResult(damage, seconds, self._stored, self._decoded)


class ChunkThreads:
    """A thread for each core. One that finds no chunk left in a job goes on to the next job.

    They need the GIL only for Python codecs, and for scratch that is too large to keep.
    """

    def __init__(
        self, name: str, cpus: frozenset[int], scratch_bytes: int, niceness: int = 0
    ) -> None:
        self.count, self._niceness = core_share(cpus), niceness
        self._workers, self._serving = Workers(name, self.count, cpus), 0
        self._most_kept_bytes = scratch_bytes // _SHARES_OF_SCRATCH // self.count
        self._scratch = _Scratch(scratch_bytes - self.count * self._most_kept_bytes)
        self._queue = compiled.ChunkQueue()
        self._jobs: dict[int, RunningJob] = {}  # by address; the threads point into them
        self._lock = threading.Lock()

    def start(self, job: ChunkJob) -> RunningJob:
        """Queue the job."""
        running = RunningJob(job, self._queue, self.count)
        with self._lock:
            jobs = {at: each for at, each in self._jobs.items() if not each.has_ended()}
            self._jobs = jobs = jobs | {running.entry.address: running}
            while self._serving < min(self.count, sum(each.threads for each in jobs.values())):
                server = compiled.ChunkServer(self._queue, codec_library())
                self._workers.submit(self._serve, server)
                self._serving += 1
            self._queue.put(running.entry)
        return running

    def stop(self) -> None:
        """Fail all jobs. A thread still ends the chunk that it has."""
        self._queue.stop()
        self._workers.stop()
        self._scratch.close()

    def join(self, deadline: float) -> bool:
        if ended := self._workers.join(deadline):
            self._jobs = {}
        return ended

    def _serve(self, server: compiled.ChunkServer) -> None:
        give_way(self._niceness)
        kept = Region.of(bytearray())
        while address := server.serve(kept.address, kept.nbytes):
            job = self._jobs[address]
            try:
                if job.scratch_bytes > self._most_kept_bytes:
                    with self._scratch.borrowed(job.scratch_bytes) as scratch:
                        server.work(scratch)
                    continue
                if job.scratch_bytes > kept.nbytes:
                    kept = _allocate(job.scratch_bytes)
                server.work(kept.address)
            except BaseException as error:
                job.error = job.error or error
            finally:
                server.leave()
                del job  # it may hold a slot


def _allocate(nbytes: int) -> Region:
    try:
        return allocate_host(nbytes)
    except OSError as error:
        raise OutOfMemory(
            f"cannot allocate {nbytes} bytes to decode a chunk in ({error})"
        ) from error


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
                    return _allocate(nbytes)
                except OutOfMemory:
                    if not self._lent_bytes:
                        raise
            self._changed.wait()
        raise AgentClosed("the decoding threads have stopped")
