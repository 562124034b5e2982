"""Verifies the crc32c codec of fetched chunks."""

import cython
from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil
from cython.cimports.damacy.agent.arrays import call_c, i64, u32, uint32_at
from cython.cimports.damacy.plan.tables import Route

if not cython.compiled:
    from .views import PlanView

CRC32C_BYTES = declare(i64, 4)


def first_bad_crc32c(tables, first: i64, stop: i64, step: i64, extend: i64):
    """Among every `step`-th chunk; -1 if all are sound. The host stage checks its own."""
    plan = PlanView(*tables)
    row: i64 = first
    with nogil:
        while row < stop and _matches_crc32c(plan, row, extend):
            row += step
    return row if row < stop else -1


@cfunc
@nogil
def _matches_crc32c(plan: PlanView, row: i64, extend: i64) -> bint:
    chunk = ref(plan.chunks[row])
    if chunk.route != Route.WHOLE or chunk.host_bytes or not plan.arrays[chunk.array].crc32c:
        return True
    span = ref(plan.ranges[chunk.first_range])
    start, nbytes = span.address, chunk.nbytes - CRC32C_BYTES
    return nbytes >= 0 and cast(u32, call_c(extend, 0, start, nbytes)) == uint32_at(start + nbytes)
