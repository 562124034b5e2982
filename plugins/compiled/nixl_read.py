"""Reads ranges of open files through NIXL's C API."""

from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil, pointer
from cython.cimports.damacy.agent.arrays import Ints, Ints2, call_c, call_c_int, i64, ints_at
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.agent.nixl.capi import IN_PROGRESS, READ
from cython.cimports.damacy.plugins.files.capi import NixlHandles
from cython.cimports.posix.unistd import usleep

_RANGES_PER_POLL = declare(i64, 64)  # that the POSIX backend submits


def read_ranges(session, ranges: Ints2, descriptors: Ints, base: i64, device: i64):
    """Read to `base`, and wait. Each run of rows of one blob takes the next of `descriptors`."""
    nixl: NixlHandles = session._asdict()
    rows, files = ref(ranges[0, 0]), ref(descriptors[0])
    done: bint = False
    with nogil:
        if register_files(ref(nixl), rows, len(ranges), files):
            done = read_rows(ref(nixl), rows, len(ranges), files, base, device)
            done &= deregister_files(ref(nixl))
    return done  # it takes the GIL to return


@cfunc
@nogil
def register_files(
    nixl: pointer[NixlHandles], ranges: pointer[i64], rows: i64, files: pointer[i64]
) -> bint:
    call_c(nixl.reg_dlist_clear, nixl.files)
    run: i64 = 0
    for number in range(rows):
        if number == 0 or ranges[4 * number + BLOB] != ranges[4 * (number - 1) + BLOB]:
            call_c(nixl.reg_dlist_add_desc, nixl.files, 0, 0, files[run], 0, 0)
            run += 1
    status = ints_at(nixl.status)
    status[0] = call_c_int(nixl.register_mem, nixl.agent, nixl.files, 0)
    return status[0] == 0


@cfunc
@nogil
def deregister_files(nixl: pointer[NixlHandles]) -> bint:
    """After a failure too: cuFile keeps descriptors by number, for the whole process."""
    status = ints_at(nixl.status)
    its_own = call_c_int(nixl.deregister_mem, nixl.agent, nixl.files, 0)
    status[0] = status[0] or its_own
    return its_own == 0


@cfunc
@nogil
def read_rows(
    nixl: pointer[NixlHandles],
    ranges: pointer[i64],
    rows: i64,
    files: pointer[i64],
    base: i64,
    device: i64,
) -> bint:
    """The files must be registered."""
    call_c(nixl.xfer_dlist_clear, nixl.local)
    call_c(nixl.xfer_dlist_clear, nixl.remote)
    run: i64 = -1
    blob: i64 = -1
    for number in range(rows):
        row = ref(ranges[4 * number])
        if row[BLOB] != blob:
            run, blob = run + 1, row[BLOB]
        call_c(nixl.xfer_dlist_add_desc, nixl.local, base + row[TARGET], row[LENGTH], device)
        call_c(nixl.xfer_dlist_add_desc, nixl.remote, row[OFFSET], row[LENGTH], files[run])
    request: i64 = 0
    status, answer = ints_at(nixl.status), cast(i64, ref(request))
    status[0] = call_c_int(
        nixl.create_xfer_req, nixl.agent, READ, nixl.local, nixl.remote, nixl.name, answer, 0
    )
    if not status[0]:
        status[0] = _complete(nixl, request, rows)
    if not status[0]:  # else it may be in flight, and releasing it then corrupts the agent
        call_c(nixl.release_xfer_req, nixl.agent, request)
        call_c(nixl.destroy_xfer_req, request)
    return status[0] == 0


@cfunc
@nogil
def _complete(nixl: pointer[NixlHandles], request: i64, n_ranges: i64) -> i64:
    """Nothing moves without polling, and NIXL has no call that waits."""
    status = call_c_int(nixl.post_xfer_req, nixl.agent, request, 0)
    eager_polls: i64 = n_ranges // _RANGES_PER_POLL + 4
    pause_us: i64 = 20
    while status == IN_PROGRESS:
        eager_polls -= 1
        if eager_polls < 0:
            usleep(pause_us)
            pause_us = min(pause_us + pause_us // 4, 500)
        status = call_c_int(nixl.get_xfer_status, nixl.agent, request)
    return status
