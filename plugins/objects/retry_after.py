"""Holds the requests to a server back for as long as its `Retry-After` asks."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from damacy.plugins.objects.faults import FaultKind, RequestFault

_FIRST_RETRY_PERIOD_S = 1.0


class RetryAfter:
    """obstore and NIXL do not show that header. So a throttled request is repeated by urllib3."""

    def __init__(self, stopped: threading.Event) -> None:
        self._stopped = stopped
        self._until = 0.0
        self._first_retry = threading.Lock()
        self._next_first_retry_at = 0.0

    @property
    def holds(self) -> bool:
        return time.monotonic() < self._until

    def hold(self, seconds: float) -> None:
        self._until = max(self._until, time.monotonic() + seconds)

    def wait(self, deadline: float) -> None:
        """Raises a Fault at once if the wait would end after `deadline`."""
        while (seconds := self._until - time.monotonic()) > 0:
            if self._until > deadline:
                raise too_long(seconds)
            if self._stopped.wait(seconds):
                return

    @contextlib.contextmanager
    def retrying(self) -> Iterator[None]:
        """Of requests that were throttled together, one goes first, and learns the wait for all."""
        with contextlib.ExitStack() as stack:
            if self._first_retry.acquire(timeout=_FIRST_RETRY_PERIOD_S):
                stack.callback(self._first_retry.release)
                if self.holds or time.monotonic() < self._next_first_retry_at:
                    stack.close()
                else:
                    stack.callback(self._end_first_retry)
            yield

    def _end_first_retry(self) -> None:
        self._next_first_retry_at = time.monotonic() + _FIRST_RETRY_PERIOD_S


def too_long(seconds: float) -> RequestFault:
    text = f"the server asks to wait {math.ceil(seconds)} s, past the deadline"
    fault = RequestFault(FaultKind.TRANSIENT, text)
    fault.retry_after_s = seconds
    return fault
