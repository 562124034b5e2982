"""Maps a file that the ranks share, and keeps it from the processes that they fork."""

from __future__ import annotations

import ctypes
import mmap
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from damacy.agent.fair_share import core_share
from damacy.agent.memory import Region, allocate_host

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25  # ignored before Linux 5.14 and 6.1
_HUGE_PAGE = 2 << 20
_STRIDE_BYTES = 16 * _HUGE_PAGE
_libc = ctypes.CDLL(None, use_errno=True)


def map_shared(descriptor: int, nbytes: int) -> Region:
    """It is laid over private memory, so that it is unmapped with that and holds no descriptor."""
    nbytes = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    reserved = allocate_host(nbytes + _HUGE_PAGE)
    start = -reserved.address % _HUGE_PAGE
    region = Region.of(reserved.bytes(start, start + nbytes).data)
    _map_over(region.address, nbytes, mmap.MAP_SHARED, descriptor)
    _mapped[region.address] = region.owner
    return region


def fault_in(region: Region) -> None:
    """Give it its pages on several cores, and leave their content alone. Pinning would use one.

    The order is random, so that ranks which do this at once share the work. Shared memory gets huge
    pages only by a collapse, which needs one small page in each.
    """

    def advise(start: int, stop: int, advice: int) -> None:
        nbytes = ctypes.c_size_t(min(stop, region.nbytes) - start)
        _libc.madvise(ctypes.c_void_p(region.address + start), nbytes, advice)

    def populate(start: int) -> None:
        stop = start + _STRIDE_BYTES
        for first in range(start, min(stop, region.nbytes), _HUGE_PAGE):
            advise(first, first + mmap.PAGESIZE, _MADV_POPULATE_WRITE)
        advise(start, stop, _MADV_COLLAPSE)
        advise(start, stop, _MADV_POPULATE_WRITE)

    starts = list(range(0, region.nbytes, _STRIDE_BYTES))
    random.Random().shuffle(starts)
    with ThreadPoolExecutor(core_share(), "damacy-touch") as pool:
        list(pool.map(populate, starts))


def _map_over(address: int, nbytes: int, flags: int, descriptor: int) -> None:
    place = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
    access, offset = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_int64(0)
    if _libc.mmap(*place, access, flags | _MAP_FIXED, descriptor, offset) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _hide_in_fork() -> None:
    """Else a data loader's worker that outlives the ranks would keep all of the memory."""
    for address, array in list(_mapped.items()):
        _map_over(address, len(array), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE, -1)
    _mapped.clear()


_mapped = weakref.WeakValueDictionary[int, Any]()
os.register_at_fork(after_in_child=_hide_in_fork)
