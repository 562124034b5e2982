"""The memory that is read ahead into. It is lent in turn, and grows only when it is full."""

from __future__ import annotations

import threading
from collections.abc import Callable

from damacy.agent.errors import AgentClosed
from damacy.agent.memory import ALIGNMENT, Lease, Pool, Region

_MIN_BLOCK_BYTES = 16 << 20
_LEAST_LEASES = 3  # that it grows to hold: one in use, one that is read, and one queued
_MAX_LEASES = 256  # of a block, whose free spans are found by a search


class Ring:
    """Blocks of host memory. Pinning takes time, so a block is added only when reads wait for it.

    `allocate` gives a block, or raises MemoryError. One thread at a time takes leases.
    """

    def __init__(self, first: Region, allocate: Callable[[int], Region], most_bytes: int) -> None:
        self.nbytes = self.longest = first.nbytes  # of all blocks, and of one
        self.wanted_bytes = 0  # it grows to this, within `most_bytes`
        self.most_bytes = most_bytes
        self._allocate = allocate
        self._changed = threading.Condition()
        self._blocks = [Pool(first, _MAX_LEASES, self._changed)]
        self._closed = False

    def lease(self, nbytes: int, in_first_block: bool = False) -> Lease:
        """Wait for `nbytes` in one block. More than any block holds get one, whatever the bound."""
        if nbytes > self.longest:
            self._grow(nbytes + nbytes // 4)  # the next may be a little longer
        while True:
            with self._changed:
                if self._closed:
                    raise AgentClosed("the chunk store is closed")
                for block in self._blocks[: 1 if in_first_block else None]:
                    if lease := block.try_lease(nbytes):
                        return lease
                # Doubling keeps the blocks few, and a sliver is not worth one.
                wanted = max(self.wanted_bytes, _LEAST_LEASES * nbytes)
                allowed = min(wanted, self.most_bytes) - self.nbytes
                more = min(max(self.nbytes, _MIN_BLOCK_BYTES), allowed)
                if in_first_block or more < max(nbytes, self.nbytes // 4):
                    self._changed.wait()
                    continue
            try:
                self._grow(more)
            except MemoryError:
                self.most_bytes = self.nbytes

    def close(self) -> None:
        """Wake the waiter with AgentClosed."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _grow(self, nbytes: int) -> None:
        region = self._allocate(-(-nbytes // ALIGNMENT) * ALIGNMENT)
        self._blocks.append(Pool(region, _MAX_LEASES, self._changed))
        self.nbytes += region.nbytes
        self.longest = max(self.longest, region.nbytes)
