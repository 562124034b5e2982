"""The GPU memory that GPUDirect Storage fills, and the host's glimpses of it."""

from __future__ import annotations

from collections.abc import Callable

from damacy.agent import MemoryKind, Region
from damacy.agent.arrays import Ints2
from damacy.agent.chunks.pieces import DIRECT_ALIGNMENT
from damacy.devices.cuda import driver
from damacy.devices.cuda.kernels import Kernels
from damacy.devices.interface import DirectStaging

_TABLE_BYTES = 1 << 20
_THREADS = 64


class GpuStaging(DirectStaging):
    def __init__(
        self,
        context: driver.Context,
        kernels: Kernels,
        nbytes: int,
        allocate_pinned: Callable[[int], Region],
    ) -> None:
        memory = driver.DeviceMemory(context, nbytes + DIRECT_ALIGNMENT)
        address = -(-memory.address // DIRECT_ALIGNMENT) * DIRECT_ALIGNMENT
        self.region = Region(address, nbytes, MemoryKind.GPU, memory, context.index)
        self.host, self._table = allocate_pinned(nbytes), allocate_pinned(_TABLE_BYTES)
        self._context = context
        self._kernel = kernels.reveal_framing
        self._table_on_device = driver.device_address(self._table)
        # What turns an address in the host's twin into the kernel's address in each twin.
        starts = address, driver.device_address(self.host)
        self._shifts = [start - self.host.address for start in starts]
        self._stream = driver.Stream(context, urgent=True)

    def reveal_framing(self, ranges: Ints2) -> None:
        most = _TABLE_BYTES // (ranges.shape[1] * ranges.itemsize)
        for first in range(0, len(ranges), most):
            rows = ranges[first : first + most]
            self._table.bytes(0, rows.nbytes).data[:] = rows.data.cast("B")
            grid, table = (-(-len(rows) // _THREADS), 1), self._table_on_device
            with self._context.stage("framing"):
                self._stream.launch(self._kernel, grid, _THREADS, table, len(rows), *self._shifts)
                self._stream.synchronize()

    def reveal(self, address: int, nbytes: int) -> None:
        with self._context:
            self._stream.download(address, address + self._shifts[0], nbytes)
            self._stream.synchronize()
