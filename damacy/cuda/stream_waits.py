"""Makes a stream of ours wait for streams of the program's, without harm to a graph capture."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from damacy.agent.compiled import Ints, c_int, call_c, compiled, ints
from damacy.cuda import driver

_UNTIMED_EVENT = 2
_CALLS = "cuStreamIsCapturing", "cuEventRecord", "cuStreamWaitEvent"


def wait_for_streams(waiter: driver.Stream, streams: Iterable[int]) -> bool:
    """Queue a wait for the work that they have now. False if that failed.

    It fails for a stream that is being captured, whose event would draw `waiter` into the graph.
    """
    event = driver.result_of("cuEventCreate", _UNTIMED_EVENT)
    try:
        return _queue_waits(
            ints(map(driver.address_of, _CALLS)), waiter.handle, event, ints(streams)
        )
    finally:
        driver.call("cuEventDestroy_v2", event)


@compiled
def _queue_waits(calls: Ints, waiter: int, event: int, streams: Ints) -> bool:
    """Compiled, since torch has 128 streams, which take a few tenths of a millisecond."""
    ask, record, wait = calls
    capturing = np.zeros(1, np.int32)
    answer = np.int64(capturing.ctypes.data)
    for stream in streams:
        if c_int(call_c(ask, (stream, answer))) or capturing[0]:
            return False
        if c_int(call_c(record, (event, stream))):
            return False
        # Another thread may have begun a capture in between.
        if c_int(call_c(ask, (stream, answer))) or capturing[0]:
            return False
        if c_int(call_c(wait, (waiter, event, np.int64(0)))):
            return False
    return True
