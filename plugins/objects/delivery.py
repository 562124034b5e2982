"""Copies the ranges of one job into the caller's region. Nothing else writes there.

A request to a server cannot be called off, and may write long after it was given up. So each one
fills a buffer of its own, and only bytes known to be right are copied on.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from damacy.agent import AgentClosed, Blob, Region, TransferError
from damacy.agent.backend import Failures, Version
from damacy.agent.errors import Refusal

OBSTORE = "obstore"  # the mover that checks versions as it reads
_WORTH_GIVING_UP_THE_GIL = 1 << 20  # bytes to copy


class ObjectRead(NamedTuple):
    delivery: Delivery
    row: int
    key: str
    number: int  # of its blob, among the job's
    blob: Blob
    offset: int
    length: int
    target: int
    refusal: Refusal | None = None  # if NIXL has failed it


class Delivery:
    """If NIXL has read any of it, `confirm` gets it after the last read, and must `end` it."""

    def __init__(
        self,
        region: Region,
        count: int,
        mover: str,
        doubted: bytearray,
        confirm: Callable[[Delivery], None],
    ) -> None:
        self.outcome: Future[Failures] = Future()
        self.mover = mover
        self.rerouted = Counter[str]()  # bytes that others moved
        self.outage: TransferError | None = None  # why the ranges that are left need no try
        self.unconfirmed: list[ObjectRead] = []
        self._doubted = doubted
        self._confirm = confirm
        self._memory: memoryview | None = region.bytes(0, region.nbytes).data
        self.left = count
        self._failures: Failures = {}
        self._lock = threading.RLock()

    def deliver(self, read: ObjectRead, content: memoryview, mover: str) -> None:
        with self._lock:
            if self._memory is None:
                return
            target = self._memory[read.target : read.target + read.length]
            if read.length < _WORTH_GIVING_UP_THE_GIL:
                target[:] = content
            else:
                np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(content, np.uint8))
            if mover != self.mover:
                self.rerouted[mover] += read.length
            if mover != OBSTORE:
                self.unconfirmed.append(read)
            self._count_one()

    def fail(self, read: ObjectRead, error: TransferError) -> None:
        with self._lock:
            if self._memory is not None:
                refusal = read.refusal
                self._failures[read.row] = refusal.explained_by(error) if refusal else error
                self._count_one()

    def note_version(self, read: ObjectRead, version: Version) -> None:
        """The one that the server gave with the read, or after it."""
        if read.blob.may_have_changed(version):
            self._doubted[read.number] = 1

    def revoke(self, read: ObjectRead, error: TransferError) -> None:
        """What was delivered may be of another version."""
        self._failures[read.row] = error

    def end(self) -> None:
        with self._lock:
            self.unconfirmed = []  # they point back here
            if not self.outcome.done():
                self.outcome.set_result(self._failures)

    def abort(self) -> None:
        with self._lock:
            self._memory = None
            if not self.outcome.done():
                self.outcome.set_exception(AgentClosed("the agent is closed"))

    def _count_one(self) -> None:
        self.left -= 1
        if not self.left:
            self._memory = None
            if self.unconfirmed:
                self._confirm(self)
            else:
                self.end()
