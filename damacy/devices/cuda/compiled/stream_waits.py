"""The loop of `wait_for_streams`."""

from cython import address as ref
from cython import bint, cast, cfunc, nogil
from cython.cimports.damacy.agent.arrays import Ints, call_c_int, i32, i64


def queue_waits(calls, waiter: i64, event: i64, streams: Ints):
    """Compiled, since torch has 128 streams, which take a few tenths of a millisecond."""
    ask: i64 = calls[0]
    record: i64 = calls[1]
    wait: i64 = calls[2]
    queued: bint = True
    with nogil:
        for number in range(len(streams)):
            stream = streams[number]
            queued = (
                not _may_be_capturing(ask, stream)
                and call_c_int(record, event, stream) == 0
                and not _may_be_capturing(ask, stream)  # another thread may have begun meanwhile
                and call_c_int(wait, waiter, event, 0) == 0
            )
            if not queued:
                break
    return queued


@cfunc
@nogil
def _may_be_capturing(ask: i64, stream: i64) -> bint:
    capturing: i32 = 0
    return call_c_int(ask, stream, cast(i64, ref(capturing))) != 0 or capturing != 0
