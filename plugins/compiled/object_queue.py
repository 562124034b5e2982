"""The rows that wait for a bucket's NIXL clients, and the buffers that their requests fill.

A client takes the mutex once a turn, for all the requests that it ends and starts in that turn.
"""

import cython
from cython import NULL, bint, cast, cclass, cfunc, declare, double, final, nogil, p_void, void
from cython import address as ref
from cython.cimports.damacy.agent.arrays import fetch_and_add, i64, ints_at
from cython.cimports.damacy.agent.backend import LENGTH
from cython.cimports.damacy.plugins.system import (
    pthread_cond_broadcast,
    pthread_cond_signal,
    pthread_cond_t,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)
from cython.cimports.posix.mman import (
    MADV_HUGEPAGE,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)

if not cython.compiled:
    from .object_rows import is_claimed, object_range, reads_at

_SMALLEST_BUFFER_LOG2 = declare(i64, 16)


@cfunc
@nogil
def _buffer_log2(nbytes: i64) -> i64:
    log2: i64 = _SMALLEST_BUFFER_LOG2
    while cast(i64, 1) << log2 < nbytes:
        log2 += 1
    return log2


@final
@cclass
class ObjectQueue:
    """Zeroed, a mutex or condition is ready for use."""

    mutex: pthread_mutex_t
    condition: pthread_cond_t
    head: i64
    tail: i64
    allowed: i64  # requests in flight
    max_bytes: i64  # in flight, and in idle buffers beside those
    bytes_in_flight: i64
    idle_buffers: i64[64]  # by the log2 of their size; each holds the address of the next
    idle_bytes: i64
    waiting = declare(i64, visibility="readonly")  # rows
    in_flight = declare(i64, visibility="readonly")
    given_up = declare(i64, visibility="readonly")  # no longer in flight, but NIXL still runs them
    successes = declare(i64, visibility="readonly")
    # The usual duration, and when a request is SLOW or given up.
    usual_s = declare(double, visibility="public")
    slow_s = declare(double, visibility="public")
    slow_s_per_byte = declare(double, visibility="public")
    stall_s: double
    deadline_s: double
    sums: double[5]  # as the fields of a `Tally`

    def __init__(self, max_bytes: i64, stall_s: double, deadline_s: double):
        self.max_bytes, self.stall_s, self.deadline_s = max_bytes, stall_s, deadline_s
        self.slow_s = deadline_s

    def put(self, job: i64):
        fetch_and_add(ref(reads_at(job).holders), 1)
        pthread_mutex_lock(ref(self.mutex))
        if self.head:
            reads_at(self.tail).next_job = job
        else:
            self.head = job
        self.tail = job
        self.waiting += reads_at(job).rows
        pthread_mutex_unlock(ref(self.mutex))
        pthread_cond_signal(ref(self.condition))

    def allow(self, requests: i64):
        if requests != self.allowed:
            pthread_mutex_lock(ref(self.mutex))
            self.allowed = requests
            pthread_mutex_unlock(ref(self.mutex))
            pthread_cond_signal(ref(self.condition))

    def wake_all(self):
        pthread_mutex_lock(ref(self.mutex))
        pthread_cond_broadcast(ref(self.condition))
        pthread_mutex_unlock(ref(self.mutex))

    def free_idle_buffers(self):
        with nogil:
            pthread_mutex_lock(ref(self.mutex))
            self._unmap_idle(0)
            pthread_mutex_unlock(ref(self.mutex))

    def take_back(self):
        """Empty the queue. Gives each job's number, and its first row that has not started."""
        pthread_mutex_lock(ref(self.mutex))
        job: i64 = self.head
        self.head = self.waiting = 0
        pthread_mutex_unlock(ref(self.mutex))
        taken = []
        while job:
            reads = reads_at(job)
            taken.append((reads.number, reads.next_row))
            job = reads.next_job
            fetch_and_add(ref(reads.holders), -1)
        return taken

    def take_sums(self):
        """Of the requests that have succeeded since the last call."""
        sums = declare(double[5])
        pthread_mutex_lock(ref(self.mutex))
        for i in range(5):
            sums[i], self.sums[i] = self.sums[i], 0
        pthread_mutex_unlock(ref(self.mutex))
        return sums[0], sums[1], sums[2], sums[3], sums[4]

    # The rest needs the mutex.

    @cfunc
    @nogil
    def can_start(self) -> bint:
        has_room: bint = self.in_flight < self.allowed and self.bytes_in_flight < self.max_bytes
        return self.head != 0 and has_room

    @cfunc
    @nogil
    def take_row(self) -> tuple[i64, i64]:
        """The next job and row, which then holds the job. The job is 0 if the row has ended."""
        job: i64 = self.head
        reads = reads_at(job)
        row: i64 = reads.next_row
        is_wanted: bint = not is_claimed(job, row)
        if is_wanted:
            fetch_and_add(ref(reads.holders), 1)
            self.in_flight += 1
            self.bytes_in_flight += object_range(job, row)[LENGTH]
        self.waiting -= 1
        reads.next_row += 1
        if reads.next_row == reads.rows:
            self.head = reads.next_job
            fetch_and_add(ref(reads.holders), -1)
        return job if is_wanted else 0, row

    @cfunc
    @nogil
    def count_success(self, nbytes: double, seconds: double) -> void:
        self.successes += 1
        self.sums[0] += 1
        self.sums[1] += seconds
        self.sums[2] += nbytes
        self.sums[3] += nbytes * nbytes
        self.sums[4] += nbytes * seconds

    @cfunc
    @nogil
    def take_buffer(self, nbytes: i64) -> i64:
        """0 if there is no memory."""
        log2 = _buffer_log2(nbytes)
        size: i64 = cast(i64, 1) << log2
        buffer: i64 = self.idle_buffers[log2]
        if buffer:
            self.idle_buffers[log2] = ints_at(buffer)[0]
            self.idle_bytes -= size
            return buffer
        self._unmap_idle(self.max_bytes - self.bytes_in_flight)
        pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if pages == MAP_FAILED:
            return 0
        madvise(pages, size, MADV_HUGEPAGE)
        return cast(i64, pages)

    @cfunc
    @nogil
    def return_buffer(self, buffer: i64, nbytes: i64) -> void:
        log2 = _buffer_log2(nbytes)
        ints_at(buffer)[0] = self.idle_buffers[log2]
        self.idle_buffers[log2] = buffer
        self.idle_bytes += cast(i64, 1) << log2

    @cfunc
    @nogil
    def _unmap_idle(self, kept_bytes: i64) -> void:
        for log2 in range(63, -1, -1):
            while self.idle_buffers[log2] and self.idle_bytes > kept_bytes:
                buffer: i64 = self.idle_buffers[log2]
                self.idle_buffers[log2] = ints_at(buffer)[0]
                self.idle_bytes -= cast(i64, 1) << log2
                munmap(cast(p_void, buffer), cast(i64, 1) << log2)
