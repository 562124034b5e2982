"""The jobs that wait for a reader, and the loop that serves them.

A job is a table of ranges. Readers take it in pieces, so that all of them end it together. They
open a piece's files and close them again: no descriptor is cached, so their number is bounded.

Copying from the page cache takes a core for each reader, while storage wants many requests at
once. So each piece that had to wait allows one more reader, and each that did not, one fewer.
Those that have not been allowed for a while end.

Whoever holds the GIL runs more slowly beside many readers, and all others wait for it. So readers
take the last cores only while jobs pile up.
"""

import cython
from cython import (
    NULL,
    bint,
    cast,
    ccall,
    cclass,
    cfunc,
    declare,
    final,
    nogil,
    p_char,
    pointer,
    struct,
    void,
)
from cython import address as ref
from cython.cimports.damacy.agent.arrays import (
    Ints,
    bytes_at,
    fetch_and_add,
    i64,
    ints_at,
    new_ints,
)
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.plugins.disk.tables import DiskCheck
from cython.cimports.damacy.plugins.files.capi import NixlHandles
from cython.cimports.damacy.plugins.files.jobs import MAX_PIECE_ROWS, REQUEST_BYTES, FileReads
from cython.cimports.damacy.plugins.system import (
    RUSAGE_THREAD,
    SYS_futex,
    pthread_cond_broadcast,
    pthread_cond_signal,
    pthread_cond_t,
    pthread_cond_wait,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    syscall,
)
from cython.cimports.libc.limits import INT_MAX
from cython.cimports.libc.time import time
from cython.cimports.posix.fcntl import open as open_file
from cython.cimports.posix.resource import getrusage, rusage
from cython.cimports.posix.time import timespec
from cython.cimports.posix.unistd import close

if not cython.compiled:
    from .disk_sums import is_sound
    from .file_status import Identity, identity_of_open
    from .nixl_read import deregister_files, read_rows, register_files

Piece = struct(job=i64, first=i64, last=i64)  # rows of the job at an address, which is 0 for none
_SURPLUS_S = declare(i64, 10)
_BACKLOG = declare(i64, 4)  # jobs
_CHECKED_BYTES = declare(i64, 256 << 10)  # stay in a core's own cache, beside their source
_FUTEX_WAIT = declare(i64, 128)
_FUTEX_WAKE = declare(i64, 129)


@cfunc
@nogil
def _job_at(address: i64) -> pointer[FileReads]:
    return cast(pointer[FileReads], address)


def rows_pending(job: i64):
    return fetch_and_add(ref(_job_at(job).pending), 0)


def wait_for_change(job: i64, pending: i64, seconds: cython.double):
    """Ends early if the job's `pending` is another number, or at a signal."""
    timeout = declare(timespec)
    timeout.tv_sec, timeout.tv_nsec = divmod(int(seconds * 1e9), 10**9)
    with nogil:
        syscall(SYS_futex, ref(_job_at(job).pending), _FUTEX_WAIT, pending, ref(timeout))


@ccall
@nogil
def wake(job: i64) -> void:
    syscall(SYS_futex, ref(_job_at(job).pending), _FUTEX_WAKE, INT_MAX)


@ccall
@nogil
def end_rows(job: i64, count: i64) -> void:
    """The job's memory may be gone after its last row."""
    if fetch_and_add(ref(_job_at(job).pending), -count) == count:
        wake(job)


@final
@cclass
class JobQueue:
    """Two lines of jobs, the urgent one first. Zeroed, a mutex or condition is ready for use."""

    mutex: pthread_mutex_t
    condition: pthread_cond_t
    stopped: bint
    heads: i64[2]
    tails: i64[2]
    # Numbers of readers. Those up to `fewest` start on demand, and `started` counts them anyway.
    active: i64
    allowed: i64
    started: i64
    fewest: i64
    most: i64
    step: i64  # so many fewer are active for each job that the line lacks of a backlog
    queued: i64  # jobs in both lines
    all_needed_at = declare(i64, visibility="public")  # when all that are started were last allowed

    def __init__(self, fewest: i64, most: i64, step: i64):
        self.allowed = self.started = self.fewest = fewest
        self.most, self.step = most, step

    def put(self, job: i64, urgent: bint):
        line: i64 = 0 if urgent else 1
        pthread_mutex_lock(ref(self.mutex))
        if self.heads[line]:
            _job_at(self.tails[line]).next_job = job
        else:
            self.heads[line] = job
        self.tails[line] = job
        self.queued += 1
        pthread_mutex_unlock(ref(self.mutex))
        pthread_cond_signal(ref(self.condition))

    def stop(self):
        pthread_mutex_lock(ref(self.mutex))
        self.stopped = True
        pthread_mutex_unlock(ref(self.mutex))
        pthread_cond_broadcast(ref(self.condition))

    def claim_readers(self):
        """How many more are allowed than are started. The caller starts them."""
        pthread_mutex_lock(ref(self.mutex))
        more: i64 = max(self.allowed - self.started, 0)
        self.started += more
        pthread_mutex_unlock(ref(self.mutex))
        return more

    def keep_all_readers(self):
        self.fewest = self.most

    def take_piece(self, max_files: i64, had_one: bint):
        """Wait for rows of a job. The job is 0 if this reader is to end."""
        with nogil:
            piece = self._take_piece(max_files, had_one, False)
        return piece.job, piece.first, piece.last

    def serve(self, session, region_changes: i64, flags: i64, max_files: i64, taken):
        """Read this piece and further ones. Returns the one at which it stops, and if it failed.

        It also stops for a change of the regions that the agent has missed, and when more readers
        must be started. Once the queue is stopped, none will be.
        """
        nixl: NixlHandles = session._asdict()
        files: Ints = new_ints(max_files)
        blobs: Ints = new_ints(max_files)
        piece = declare(Piece)
        piece.job, piece.first, piece.last = taken
        failed: bint = False
        with nogil:
            while piece.job and (self.allowed <= self.started or self.stopped):
                if _job_at(piece.job).region_changes > region_changes:
                    break
                waits = _waits_so_far()
                if not _read_piece(ref(nixl), piece, flags, files, blobs):
                    failed = True
                    break
                waited: bint = _waits_so_far() > waits
                end_rows(piece.job, piece.last - piece.first)
                piece = self._take_piece(max_files, True, waited)
        return (piece.job, piece.first, piece.last), failed

    @cfunc
    @nogil
    def _wants_reader(self) -> bint:
        wanted: i64 = self.allowed - self.step * max(_BACKLOG - self.queued, 0)
        return self.queued > 0 and self.active < wanted

    @cfunc
    @nogil
    def _take_piece(self, max_files: i64, had_one: bint, waited: bint) -> Piece:
        pthread_mutex_lock(ref(self.mutex))
        is_surplus: bint = False
        if had_one:
            self.active -= 1
            self.allowed = min(max(self.allowed + (1 if waited else -1), self.fewest), self.most)
            now: i64 = time(NULL)
            if self.allowed >= self.started:
                self.all_needed_at = now
            is_surplus = now - self.all_needed_at > _SURPLUS_S
            self.started -= is_surplus
        while not (is_surplus or self.stopped or self._wants_reader()):
            pthread_cond_wait(ref(self.condition), ref(self.mutex))
        piece = Piece(0, 0, 0)
        if not (is_surplus or self.stopped):
            line: i64 = 0 if self.heads[0] else 1
            job = _job_at(self.heads[line])
            self.active += 1
            piece = Piece(self.heads[line], job.next_row, _end_of_piece(job, max_files))
            job.next_row = piece.last
            if piece.last == job.rows:
                self.heads[line] = job.next_job
                self.queued -= 1
        more = self._wants_reader()
        pthread_mutex_unlock(ref(self.mutex))
        if more:  # each reader wakes the next, which spares the submitter, who holds the GIL
            pthread_cond_signal(ref(self.condition))
        return piece


@cfunc
@nogil
def _range_of(job: pointer[FileReads], row: i64) -> pointer[i64]:
    return ref(ints_at(job.ranges)[4 * row])


@cfunc
@nogil
def _end_of_piece(job: pointer[FileReads], max_files: i64) -> i64:
    first, left = job.next_row, job.piece_bytes
    last: i64 = min(job.rows, first + MAX_PIECE_ROWS)
    for row in range(first, last):
        if row == first or _range_of(job, row)[BLOB] != _range_of(job, row - 1)[BLOB]:
            max_files -= 1
        if left <= 0 or max_files < 0:
            return row
        left -= _range_of(job, row)[LENGTH] + REQUEST_BYTES
    return last


@cfunc
@nogil
def _waits_so_far() -> i64:
    usage = declare(rusage)
    getrusage(RUSAGE_THREAD, ref(usage))
    return usage.ru_nvcsw


@cfunc
@nogil
def _read_piece(
    nixl: pointer[NixlHandles], piece: Piece, flags: i64, files: Ints, blobs: Ints
) -> bint:
    """False also if a file is for certain not the one that the ranges were planned for."""
    job = _job_at(piece.job)
    count: i64 = 0
    sound: bint = True
    for row in range(piece.first, piece.last):
        blob = _range_of(job, row)[BLOB]
        if count == 0 or blob != blobs[count - 1]:
            blobs[count] = blob
            files[count] = open_file(cast(p_char, ints_at(job.paths)[blob]), flags)
            if files[count] < 0:
                sound = False
                break
            count += 1
    ranges, rows = _range_of(job, piece.first), piece.last - piece.first
    sound = sound and register_files(nixl, ranges, rows, ref(files[0]))
    if sound:
        if job.checks:
            sound = _read_and_check(nixl, piece, ref(files[0]))
        else:
            sound = read_rows(nixl, ranges, rows, ref(files[0]), job.base, job.device)
        sound &= deregister_files(nixl)
    for number in range(count):
        if not job.checks:
            sound &= _may_be_unchanged(job, blobs[number], files[number])
        close(files[number])
    return sound


@cfunc
@nogil
def _may_be_unchanged(job: pointer[FileReads], blob: i64, file: i64) -> bint:
    found, known = identity_of_open(file), cast(pointer[Identity], job.identities)[blob]
    if found.touched != known.touched or found.inode != known.inode or known.is_weak:
        bytes_at(job.doubted)[blob] = 1
    return found.size == known.size and found.written == known.written


@cfunc
@nogil
def _read_and_check(nixl: pointer[NixlHandles], piece: Piece, file: pointer[i64]) -> bint:
    """Read a few rows of one file at a time, and check them before they leave this core's cache."""
    job, first = _job_at(piece.job), piece.first
    nbytes: i64 = 0
    for stop in range(piece.first + 1, piece.last + 1):
        latest = _range_of(job, stop - 1)
        nbytes += latest[LENGTH]
        ends_file: bint = stop == piece.last or _range_of(job, stop)[BLOB] != latest[BLOB]
        if nbytes < _CHECKED_BYTES and not ends_file:
            continue
        if not read_rows(nixl, _range_of(job, first), stop - first, file, job.base, job.device):
            return False
        for number in range(first, stop):
            row, check = _range_of(job, number), ref(cast(pointer[DiskCheck], job.checks)[number])
            address = job.base + row[TARGET]
            check.is_sound = is_sound(file[0], check, row[OFFSET], row[LENGTH], address, job.crc32)
        first, nbytes = stop, 0
        file += ends_file
    return True
