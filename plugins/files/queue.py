"""The jobs that wait for a reader, and the loop that serves them. All of it is plain memory.

A job is a table of ranges. Readers take it in pieces, so that all of them end it together. They
open a piece's files and close them again: no descriptor is cached, so their number is bounded.

Copying from the page cache takes a core for each reader, while storage wants many requests at
once. So each piece that had to wait allows one more reader, and each that did not, one fewer.
Those that have not been allowed for a while end.
"""

from __future__ import annotations

import ctypes
import platform

import numba
import numpy as np

from damacy.agent.backend import BLOB, LENGTH
from damacy.agent.compiled import (
    Ints,
    Ints2,
    as_int,
    brief,
    c_int,
    call_named,
    compiled,
    fetch_and_add,
    helper,
    inlined,
    pointer,
)
from damacy.plugins.files.capi import Session, read_ranges
from damacy.plugins.files.status import STATX_WORDS, identity_of_open

# The words of a queue. A zeroed pthread mutex or condition is ready for use.
_MUTEX, _CONDITION, STOPPED, _HEADS, _TAILS = 0, 8, 16, 17, 19
# Numbers of readers. Those up to FEWEST start on demand, and STARTED counts them all the same.
_ACTIVE, ALLOWED, FEWEST, MOST, STARTED = range(21, 26)
ALL_NEEDED_AT, QUEUE_WORDS = 26, 27  # the time at which all that are started were last allowed
# The words of a job. PENDING counts the rows that have not ended, and is waited on as a futex.
PENDING, _NEXT_JOB, _NEXT_ROW, ROWS, RANGES, PATHS, SIZES, VERSIONS = range(8)
PIECE_BYTES, BASE, DEVICE, DOUBTED = range(8, 12)
REGION_CHANGES, JOB_WORDS = 12, 13  # how often the registered regions had changed at its start
MAX_PIECE_ROWS = 1024
REQUEST_BYTES = 16 << 10  # a range costs about as much as this many bytes more
_SURPLUS_S = 10
_TAG, _TOUCHED, _INODE, _IS_WEAK = range(4)  # the words of a Version
_VERSION_BYTES = 4 * 8

_FUTEX = {"x86_64": 202}.get(platform.machine(), 98)
_FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 128, 129, 2**31 - 1
_THIS_THREAD, _USAGE_WORDS, _VOLUNTARY_SWITCHES = 1, 18, 16  # for getrusage
_libc = ctypes.CDLL(None)


def wait_for_change(job: int, pending: int, seconds: float) -> None:
    """Ends early if the job's PENDING is no longer `pending`, or at a signal."""
    timeout = (ctypes.c_long * 2)(*divmod(int(seconds * 1e9), 10**9))
    _libc.syscall(_FUTEX, ctypes.c_void_p(job), _FUTEX_WAIT, ctypes.c_int(pending), timeout)


@brief
def wake(job: int) -> None:
    call_named("syscall", (_FUTEX, job, _FUTEX_WAKE, _EVERYONE))


@brief
def end_rows(job: int, count: int) -> None:
    """The job's memory may be gone after its last row."""
    if fetch_and_add(job, -count) == count:
        wake(job)


@brief
def rows_pending(job: int) -> int:
    return as_int(fetch_and_add(job, 0))


@brief
def put(queue: int, job: int, urgent: bool) -> None:
    words, line = pointer(queue, np.int64), 0 if urgent else 1
    call_named("pthread_mutex_lock", (queue + 8 * _MUTEX,))
    if words[_HEADS + line]:
        pointer(words[_TAILS + line], np.int64)[_NEXT_JOB] = job
    else:
        words[_HEADS + line] = job
    words[_TAILS + line] = job
    call_named("pthread_mutex_unlock", (queue + 8 * _MUTEX,))
    call_named("pthread_cond_signal", (queue + 8 * _CONDITION,))


@brief
def stop(queue: int) -> None:
    call_named("pthread_mutex_lock", (queue + 8 * _MUTEX,))
    pointer(queue, np.int64)[STOPPED] = 1
    call_named("pthread_mutex_unlock", (queue + 8 * _MUTEX,))
    call_named("pthread_cond_broadcast", (queue + 8 * _CONDITION,))


@brief
def claim_readers(queue: int) -> int:
    """How many more are allowed than are started. The caller starts them."""
    words = pointer(queue, np.int64)
    call_named("pthread_mutex_lock", (queue + 8 * _MUTEX,))
    more = max(words[ALLOWED] - words[STARTED], 0)
    words[STARTED] += more
    call_named("pthread_mutex_unlock", (queue + 8 * _MUTEX,))
    return as_int(more)


@inlined
def _ranges_of(job: int) -> Ints2:
    words = pointer(job, np.int64)
    ranges: Ints2 = numba.carray(pointer(words[RANGES], np.int64), (words[ROWS], 4))
    return ranges


@inlined
def _end_of_piece(job: int, first: int, max_files: int) -> int:
    ranges, left = _ranges_of(job), pointer(job, np.int64)[PIECE_BYTES]
    last = min(len(ranges), first + MAX_PIECE_ROWS)
    for row in range(first, last):
        max_files -= row == first or ranges[row, BLOB] != ranges[row - 1, BLOB]
        if left <= 0 or max_files < 0:
            return row
        left -= ranges[row, LENGTH] + REQUEST_BYTES
    return last


@inlined
def _wants_reader(queue: int) -> bool:
    words = pointer(queue, np.int64)
    return bool((words[_HEADS] or words[_HEADS + 1]) and words[_ACTIVE] < words[ALLOWED])


@inlined
def _waits_so_far(usage: Ints) -> int:
    call_named("getrusage", (_THIS_THREAD, as_int(usage.ctypes.data)))
    return as_int(usage[_VOLUNTARY_SWITCHES])


@compiled
def take_piece(queue: int, max_files: int, had_one: bool, waited: bool) -> tuple[int, int, int]:
    """Wait for rows of a job. The job is 0 if this reader is to end."""
    words, mutex, condition = pointer(queue, np.int64), queue + 8 * _MUTEX, queue + 8 * _CONDITION
    call_named("pthread_mutex_lock", (mutex,))
    is_surplus = False
    if had_one:
        words[_ACTIVE] -= 1
        allowed = words[ALLOWED] + (1 if waited else -1)
        words[ALLOWED] = min(max(allowed, words[FEWEST]), words[MOST])
        now = call_named("time", (0,))
        if words[ALLOWED] >= words[STARTED]:
            words[ALL_NEEDED_AT] = now
        is_surplus = now - words[ALL_NEEDED_AT] > _SURPLUS_S
        words[STARTED] -= is_surplus
    while not (is_surplus or words[STOPPED] or _wants_reader(queue)):
        call_named("pthread_cond_wait", (condition, mutex))
    job = first = last = 0
    if not (is_surplus or words[STOPPED]):
        head = _HEADS if words[_HEADS] else _HEADS + 1
        job = words[head]
        words[_ACTIVE] += 1
        fields = pointer(job, np.int64)
        first = fields[_NEXT_ROW]
        last = fields[_NEXT_ROW] = _end_of_piece(job, first, max_files)
        if last == fields[ROWS]:
            words[head] = fields[_NEXT_JOB]
    more = _wants_reader(queue)
    call_named("pthread_mutex_unlock", (mutex,))
    if more:  # each reader wakes the next, which spares the submitter, who holds the GIL
        call_named("pthread_cond_signal", (condition,))
    return job, first, last


@helper
def _read_piece(nixl: Session, job: int, first: int, last: int, flags: int, files: Ints) -> bool:
    """False also if a file is for certain not the one that the ranges were planned for."""
    fields, ranges = pointer(job, np.int64), _ranges_of(job)[first:last]
    paths, sizes = pointer(fields[PATHS], np.int64), pointer(fields[SIZES], np.int64)
    doubted = pointer(fields[DOUBTED], np.uint8)
    blobs, room = np.empty(len(files), np.int64), np.empty(STATX_WORDS + 1, np.int64)
    count, sound = 0, True
    for number in range(len(ranges)):
        blob = ranges[number, BLOB]
        if sound and (number == 0 or blob != blobs[count - 1]):
            blobs[count], files[count] = blob, c_int(call_named("open", (paths[blob], flags)))
            sound = files[count] >= 0
            count += sound
    sound = sound and read_ranges(nixl, ranges, files, fields[BASE], fields[DEVICE])
    for number in range(count):
        size, written, touched, inode, _ = identity_of_open(files[number], room)
        known = pointer(fields[VERSIONS] + _VERSION_BYTES * blobs[number], np.int64)
        sound &= size == sizes[blobs[number]] and written == known[_TAG]
        if touched != known[_TOUCHED] or inode != known[_INODE] or known[_IS_WEAK]:
            doubted[blobs[number]] = 1
        call_named("close", (files[number],))
    return sound


@compiled
def serve(
    queue: int,
    nixl: Session,
    region_changes: int,
    flags: int,
    files: Ints,
    job: int,
    first: int,
    last: int,
) -> tuple[int, int, int, bool]:
    """Read this piece and further ones. Returns the one at which it stops, and whether it failed.

    It also stops for a change of the regions that the agent has missed, and when more readers must
    be started.
    """
    words, usage = pointer(queue, np.int64), np.zeros(_USAGE_WORDS, np.int64)
    while job and words[ALLOWED] <= words[STARTED]:
        if pointer(job, np.int64)[REGION_CHANGES] > region_changes:
            break
        waits = _waits_so_far(usage)
        if not _read_piece(nixl, job, first, last, flags, files):
            return job, first, last, True
        waited = _waits_so_far(usage) > waits
        end_rows(job, last - first)
        job, first, last = take_piece(queue, len(files), True, waited)
    return job, first, last, False
