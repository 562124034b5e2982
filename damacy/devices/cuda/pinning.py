"""The host memory that a device has pinned."""

from __future__ import annotations

import threading
import weakref

import numpy as np

from damacy.agent import Region
from damacy.agent.arrays import Ints2
from damacy.devices.cuda import driver

# The driver pins a page once in a process, and several devices may use a node's cache.
_in_use = weakref.WeakValueDictionary[int, driver.Pinning]()  # by address
_pinning = threading.Lock()


class PinnedRegions:
    """Keeps regions pinned until `clear`, or for as long as another device does."""

    def __init__(self, context: driver.Context) -> None:
        # For each: its start and its end, and its start as kernels see it.
        self.table: Ints2 = np.empty((0, 3), np.int64)
        self._context = context
        self._kept: list[driver.Pinning] = []

    def add(self, region: Region) -> None:
        with _pinning, self._context:
            pinning = _in_use.get(region.address) or driver.Pinning(self._context, region)
            _in_use[region.address] = pinning
            self._kept.append(pinning)
            row = region.address, region.address + region.nbytes, driver.device_address(region)
            self.table = np.array([*self.table, row], np.int64)

    def clear(self) -> None:
        """No copy or kernel may still read them."""
        with _pinning:
            self._kept.clear()
