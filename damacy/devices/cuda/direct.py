"""The GPU memory that GPUDirect Storage fills, and the host's glimpses of it."""

from __future__ import annotations

from damacy.agent import MemoryKind, Region
from damacy.agent.arrays import Ints2
from damacy.devices.cuda import driver
from damacy.devices.cuda.kernels import Kernels
from damacy.devices.interface import DirectStaging
from damacy.plan.waves import DIRECT_ALIGNMENT

_TABLE_BYTES = 1 << 20
_THREADS = 64


class GpuStaging(DirectStaging):
    def __init__(
        self, context: driver.Context, kernels: Kernels, host: driver.PinnedMemory
    ) -> None:
        nbytes = host.region.nbytes
        memory = driver.DeviceMemory(context, nbytes + DIRECT_ALIGNMENT)
        address = -(-memory.address // DIRECT_ALIGNMENT) * DIRECT_ALIGNMENT
        self.region = Region(address, nbytes, MemoryKind.GPU, memory, context.index)
        self._context = context
        self._kernel = kernels.reveal_framing
        self._host = host
        self._table = driver.PinnedMemory(context, _TABLE_BYTES)
        self._stream = driver.Stream(context, urgent=True)

    def reveal_framing(self, wave_start: int, ranges: Ints2) -> None:
        most = _TABLE_BYTES // (ranges.shape[1] * ranges.itemsize)
        twins = self.region.address + wave_start, self._host.device_address + wave_start
        for first in range(0, len(ranges), most):
            rows = ranges[first : first + most]
            self._table.region.bytes(0, rows.nbytes).data[:] = rows.data.cast("B")
            grid, table = (-(-len(rows) // _THREADS), 1), self._table.device_address
            with self._context.stage("framing"):
                self._stream.launch(self._kernel, grid, _THREADS, table, len(rows), *twins)
                self._stream.synchronize()

    def reveal(self, start: int, nbytes: int) -> None:
        target = self._host.region.address + start
        with self._context:
            self._stream.download(target, self.region.address + start, nbytes)
            self._stream.synchronize()
