"""Makes a stream of ours wait for streams of the program's, without harm to a graph capture."""

from __future__ import annotations

from collections.abc import Iterable

from damacy.agent.arrays import ints
from damacy.devices.cuda import driver
from damacy.devices.cuda.compiled import queue_waits

_UNTIMED_EVENT = 2
_CALLS = "cuStreamIsCapturing", "cuEventRecord", "cuStreamWaitEvent"


def wait_for_streams(waiter: driver.Stream, streams: Iterable[int]) -> bool:
    """Queue a wait for the work that they have now. False if that failed.

    It fails for a stream that is being captured, whose event would draw `waiter` into the graph.
    """
    event = driver.result_of("cuEventCreate", _UNTIMED_EVENT)
    try:
        return queue_waits(
            list(map(driver.address_of, _CALLS)), waiter.handle, event, ints(streams)
        )
    finally:
        driver.call("cuEventDestroy_v2", event)
