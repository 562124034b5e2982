"""The jobs that wait for the decoding threads, and the loop that serves them without the GIL.

A few threads join each job, and it has ended when the last of them has left.
"""

import cython
import numpy as np
from cython import (
    NULL,
    bint,
    cast,
    cclass,
    cfunc,
    declare,
    double,
    final,
    nogil,
    p_void,
    pointer,
    struct,
    void,
)
from cython import address as ref
from cython.cimports.damacy.agent.arrays import Ints, Ints2, fetch_and_add, i64, round_up
from cython.cimports.damacy.plugins.system import (
    pthread_cond_broadcast,
    pthread_cond_signal,
    pthread_cond_t,
    pthread_cond_wait,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)
from cython.cimports.posix.time import (
    CLOCK_MONOTONIC,
    clock_gettime,
    timespec,
)

if not cython.compiled:
    from .assemble import PLACING_WORDS
    from .chunks import Job, take_chunks, view_work
    from .decode import Codecs, close_codecs, open_codecs

Outcome = struct(row=i64, fault=i64, seconds=double)
Entry = struct(
    job=Job,
    scratch_bytes=i64,
    calls_python=bint,
    seats=i64,  # for further threads; it is in the queue while it has any
    threads=i64,  # that have joined it and not left
    has_ended=i64,
    outcome=Outcome,
    later=p_void,  # the next entry
)


@cfunc
@nogil
def _seconds() -> double:
    now = declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, ref(now))
    return now.tv_sec + 1e-9 * now.tv_nsec


@final
@cclass
class QueuedJob:
    """An entry of the queue. Its maker keeps it, and all it points to, until it has ended."""

    entry: Entry
    address = declare(i64, visibility="readonly")

    def __init__(self, job, threads: i64, shares: i64, scratch_bytes: i64, calls_python: bint):
        spans: Ints2 = job.crc32c_spans
        its = ref(self.entry.job)
        its.work, its.shares, its.slot = view_work(job.work), shares, job.slot
        its.first, its.stop = job.sources.start, job.sources.stop
        its.crc32c_spans = ref(spans[0, 0]) if len(spans) else NULL
        decode = job.decode
        its.decode = cast(p_void, decode)
        self.entry.seats, self.entry.scratch_bytes = threads, scratch_bytes
        self.entry.calls_python = calls_python
        self.address = cast(i64, ref(self.entry))

    def has_ended(self):
        return fetch_and_add(ref(self.entry.has_ended), 0) != 0

    def outcome(self):
        """The first damaged chunk and its Fault or 0, and the longest thread's time."""
        its = ref(self.entry.outcome)
        return its.row, its.fault, its.seconds


@final
@cclass
class ChunkQueue:
    """Zeroed, a mutex or condition is ready for use."""

    mutex: pthread_mutex_t
    has_work: pthread_cond_t
    job_ended: pthread_cond_t
    head: pointer[Entry]
    tail: pointer[Entry]
    stopped: i64

    def put(self, job: QueuedJob):
        entry = ref(job.entry)
        entry.job.stopped = ref(self.stopped)
        pthread_mutex_lock(ref(self.mutex))
        if not self.stopped:  # after that, the entries may be gone
            if self.head:
                self.tail.later = entry
            else:
                self.head = entry
            self.tail = entry
        pthread_mutex_unlock(ref(self.mutex))
        pthread_cond_signal(ref(self.has_work))

    def wait(self, job: QueuedJob):
        """Until it has ended, or the queue has stopped. No job ends after that."""
        if job.has_ended():
            return
        with nogil:
            pthread_mutex_lock(ref(self.mutex))
            while not (job.entry.has_ended or self.stopped):
                pthread_cond_wait(ref(self.job_ended), ref(self.mutex))
            pthread_mutex_unlock(ref(self.mutex))

    def stop(self):
        pthread_mutex_lock(ref(self.mutex))
        fetch_and_add(ref(self.stopped), 1)
        pthread_mutex_unlock(ref(self.mutex))
        pthread_cond_broadcast(ref(self.has_work))
        pthread_cond_broadcast(ref(self.job_ended))

    @cfunc
    @nogil
    def join_next(self) -> pointer[Entry]:
        """Wait for a job. NULL once the queue has stopped."""
        pthread_mutex_lock(ref(self.mutex))
        while not (self.head or self.stopped):
            pthread_cond_wait(ref(self.has_work), ref(self.mutex))
        entry: pointer[Entry] = NULL if self.stopped else self.head
        if entry:
            entry.threads += 1
            entry.seats -= 1
            if not entry.seats:
                self.head = cast(pointer[Entry], entry.later)
        wanted: i64 = self.head.seats if self.head else 0
        pthread_mutex_unlock(ref(self.mutex))
        for _ in range(min(wanted, 2)):  # so `put`, which holds the GIL, wakes only one
            pthread_cond_signal(ref(self.has_work))
        return entry

    @cfunc
    @nogil
    def leave(self, entry: pointer[Entry], mine: Outcome) -> void:
        """No chunk is left that would change the outcome. The entry may be gone afterwards."""
        pthread_mutex_lock(ref(self.mutex))
        if entry.seats:
            entry.seats, self.head = 0, cast(pointer[Entry], entry.later)
        total = ref(entry.outcome)
        if mine.fault and (not total.fault or mine.row < total.row):
            total.row, total.fault = mine.row, mine.fault
        total.seconds = max(total.seconds, mine.seconds)
        entry.threads -= 1
        if not (entry.threads or self.stopped):
            fetch_and_add(ref(entry.has_ended), 1)
            pthread_cond_broadcast(ref(self.job_ended))
        pthread_mutex_unlock(ref(self.mutex))


@final
@cclass
class ChunkServer:
    """One thread's side of a queue, with the states of its codecs."""

    queue: ChunkQueue
    codecs: Codecs
    has_codecs: bint
    room: Ints
    joined: pointer[Entry]
    mine: Outcome

    def __init__(self, queue: ChunkQueue, codec_library):
        self.queue, self.room = queue, np.empty(PLACING_WORDS + 8, np.int64)
        self.codecs.library = codec_library._asdict()

    def __dealloc__(self):
        close_codecs(ref(self.codecs))

    def serve(self, scratch: i64, scratch_bytes: i64):
        """Work on jobs, up to one that needs Python or more scratch. Returns that one's address.

        It has then been joined, and wants `work` and `leave`. 0 says that the queue has stopped.
        """
        with nogil:
            while True:
                self.joined, self.mine = self.queue.join_next(), Outcome(0, 0, 0, 0, 0)
                if not (self.joined and self.has_codecs):
                    break
                if self.joined.calls_python or self.joined.scratch_bytes > scratch_bytes:
                    break
                self._work(scratch)
                self.queue.leave(self.joined, self.mine)
        return cast(i64, self.joined)

    def work(self, scratch: i64):
        if not self.has_codecs:
            close_codecs(ref(self.codecs))  # what an earlier try has left
            self.has_codecs = open_codecs(ref(self.codecs))
        if not self.has_codecs:
            raise MemoryError
        with nogil:
            self._work(scratch)

    def leave(self):
        self.queue.leave(self.joined, self.mine)

    @cfunc
    @nogil
    @cython.exceptval(-1)
    def _work(self, scratch: i64) -> i64:
        spare = round_up(cast(i64, ref(self.room[0])), 64)
        started = _seconds()
        self.mine.fault = take_chunks(
            ref(self.joined.job), ref(self.codecs), scratch, spare, ref(self.mine.row)
        )
        self.mine.seconds = _seconds() - started
        return 0
