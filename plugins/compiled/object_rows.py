"""Ends the rows of an object store's job. Nothing else writes to the job's region.

Several requests may run for one row, and NIXL's cannot be called off. So each fills a buffer of
its own, and the first to claim the row copies that on. No lock is taken.
"""

from cython import address as ref
from cython import bint, cast, ccall, cfunc, declare, nogil, pointer
from cython.cimports.cpython.buffer import PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cython.cimports.damacy.agent.arrays import Ints, copy_bytes, fetch_and_add, i64, ints_at
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.plugins.objects.tables import ObjectReads
from cython.cimports.posix.unistd import usleep

_BYTES_WORTH_GIVING_UP_THE_GIL = declare(i64, 128 << 10)


@cfunc
@nogil
def reads_at(job: i64) -> pointer[ObjectReads]:
    return cast(pointer[ObjectReads], job)


@cfunc
@nogil
def object_range(job: i64, row: i64) -> pointer[i64]:
    return ref(ints_at(reads_at(job).ranges)[4 * row])


@ccall
@nogil
def is_claimed(job: i64, row: i64) -> bint:
    return fetch_and_add(ref(ints_at(reads_at(job).claims)[row]), 0) != 0


@ccall
@nogil
def claim_row(job: i64, row: i64) -> bint:
    """True for the first caller alone, who must then `end_row`."""
    return fetch_and_add(ref(ints_at(reads_at(job).claims)[row]), 1) == 0


@ccall
@nogil
def end_row(job: i64) -> bint:
    """Whether it was the last."""
    return fetch_and_add(ref(reads_at(job).pending), -1) == 1


@cfunc
@nogil
def claim_and_copy(job: i64, row: i64, source: i64) -> bint:
    reads, span = reads_at(job), object_range(job, row)
    fetch_and_add(ref(reads.copying), 1)
    is_first: bint = claim_row(job, row)
    if is_first:
        copy_bytes(reads.base + span[TARGET], source, span[LENGTH])
    fetch_and_add(ref(reads.copying), -1)
    return is_first


@ccall
def land_row(job: i64, row: i64, content):
    """Claim the row and copy `content` to it. False if it is claimed, or has another length."""
    view = declare(Py_buffer)  # noqa: F821
    PyObject_GetBuffer(content, ref(view), PyBUF_SIMPLE)
    has_landed: bint = False
    if view.len == object_range(job, row)[LENGTH]:
        if view.len < _BYTES_WORTH_GIVING_UP_THE_GIL:
            has_landed = claim_and_copy(job, row, cast(i64, view.buf))
        else:
            with nogil:
                has_landed = claim_and_copy(job, row, cast(i64, view.buf))
    PyBuffer_Release(ref(view))
    return has_landed


def claim_all_rows(job: i64):
    """Afterwards nothing writes to the region."""
    for row in range(reads_at(job).rows):
        claim_row(job, row)
    while fetch_and_add(ref(reads_at(job).copying), 0):
        with nogil:
            usleep(100)


def rows_past_end(job: i64, sizes: Ints):
    found = []
    for row in range(reads_at(job).rows):
        span = object_range(job, row)
        if span[LENGTH] > sizes[span[BLOB]] - span[OFFSET]:
            found.append(row)
    return found
