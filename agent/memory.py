"""Memory that transfers can fill, and a pool that lends out parts of it."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from damacy.agent.errors import AgentClosed
from damacy.agent.fair_share import core_share

ALIGNMENT = 4096
_ANY_LENGTH = ctypes.c_char * (1 << 48)  # since each other length would make a class
_BYTES_PER_TOUCHER = 128 << 20


class MemoryKind(Enum):
    """Says where a Region lies."""

    HOST = "host"
    GPU = "gpu"


@dataclass(frozen=True, eq=False)
class Region:
    """Names a span of memory that reads can fill.

    Args:
        address, nbytes: Its start and length.
        kind: Host or GPU memory.
        owner: What holds the memory. It is kept alive, so a late write never hits freed memory.
        device: The GPU's index. Default: 0.
    """

    address: int
    nbytes: int
    kind: MemoryKind
    owner: object = field(repr=False)
    device: int = 0

    @classmethod
    def of(cls, buffer: object) -> Region:
        """The memory of a contiguous, writable host buffer, such as a NumPy array."""
        view = memoryview(buffer)  # type: ignore[arg-type]
        if view.readonly or not view.c_contiguous:
            raise ValueError("a buffer must be writable and C-contiguous to be registered")
        array = np.frombuffer(view, np.uint8)
        return cls(array.ctypes.data, array.nbytes, MemoryKind.HOST, array)

    def bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        """A view of part of a host region."""
        if not isinstance(self.owner, np.ndarray):
            raise TypeError("only the bytes of a host region can be viewed")
        return self.owner[start:stop]


def allocate_host(nbytes: int) -> Region:
    """Page-aligned host memory, which costs nothing until it is touched."""
    pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # huge pages make pinning and copying faster, if offered
        pages.madvise(mmap.MADV_HUGEPAGE)
    return Region.of(pages)


def host_bytes(address: int, nbytes: int) -> NDArray[np.uint8]:
    """A view of host memory that something else keeps allocated."""
    return np.frombuffer(memoryview(_ANY_LENGTH.from_address(address)), np.uint8, nbytes)


def touch_pages(region: Region) -> None:
    """Of fresh host memory, on several cores. Pinning would have the kernel clear them on one."""
    parts = min(region.nbytes // _BYTES_PER_TOUCHER, core_share())
    if parts > 1:
        # At a limit on threads, the pinning touches what is left.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(parts, "damacy-touch") as pool:
            firsts = region.bytes(0, region.nbytes)[:: mmap.PAGESIZE]
            list(pool.map(lambda part: part.fill(0), np.array_split(firsts, parts)))


@dataclass(frozen=True, eq=False)
class Lease:
    """The sole right to write part of a pool's region."""

    pool: Pool
    start: int
    stop: int

    @property
    def address(self) -> int:
        return self.pool.region.address + self.start

    @property
    def bytes(self) -> NDArray[np.uint8]:
        return self.pool.region.bytes(self.start, self.stop)

    def release(self) -> None:
        """Call only when every transfer into the lease is known to have ended."""
        self.pool._take_back(self)


class Pool:
    """Lends out aligned parts of one region, lowest address first, to `max_leases` at a time.

    Pools that share `changed` can be waited for together.
    """

    def __init__(
        self, region: Region, max_leases: int, changed: threading.Condition | None = None
    ) -> None:
        self.region = region
        self._max_leases = max_leases
        self._lent: dict[int, int] = {}  # start -> stop
        self._changed = changed or threading.Condition()
        self._closed = False

    def lease(self, nbytes: int) -> Lease:
        """Wait until `nbytes` contiguous bytes are free."""
        if not 0 < nbytes <= self.region.nbytes:
            raise ValueError(f"cannot lease {nbytes} bytes of a pool of {self.region.nbytes}")
        with self._changed:
            while not self._closed:
                if lease := self._lend(nbytes):
                    return lease
                self._changed.wait()
        raise AgentClosed("the pool is closed")

    def try_lease(self, nbytes: int) -> Lease | None:
        with self._changed:
            return self._lend(nbytes)

    @property
    def lent(self) -> int:
        return len(self._lent)

    def close(self) -> None:
        """Wake every waiter with AgentClosed."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _lend(self, nbytes: int) -> Lease | None:
        start = self._first_gap(nbytes)
        if start + nbytes > self.region.nbytes or len(self._lent) >= self._max_leases:
            return None
        self._lent[start] = start + nbytes
        return Lease(self, start, start + nbytes)

    def _first_gap(self, nbytes: int) -> int:
        candidate = 0
        for start, stop in sorted(self._lent.items()):
            if candidate + nbytes <= start:
                break
            candidate = -(-stop // ALIGNMENT) * ALIGNMENT
        return candidate

    def _take_back(self, lease: Lease) -> None:
        with self._changed:
            del self._lent[lease.start]
            self._changed.notify_all()
