"""A batch's memory on the GPU, and the work that its next writer must wait for."""

from __future__ import annotations

import numpy as np

from damacy.agent import MemoryKind, Region
from damacy.devices.cuda import driver
from damacy.devices.cuda.readers import UNKNOWN, StreamExport, StreamReaders
from damacy.devices.cuda.stream_waits import wait_for_streams
from damacy.devices.dlpack import CUDA
from damacy.devices.interface import Mark, Slot


class CudaSlot(Slot):
    """An output slot in GPU memory."""

    def __init__(self, context: driver.Context, readers: StreamReaders, nbytes: int) -> None:
        self._context, self._readers = context, readers
        self._memory = driver.DeviceMemory(context, nbytes)
        self._exports: dict[
            int, dict[int, StreamExport]
        ] = {}  # by the batch's address, and by stream
        # Idle while the batch is held. Afterwards it waits for what `release` has named.
        self._fence = driver.Stream(context)
        self.address = self._memory.address
        self.ready_stream = self._fence.handle
        self.dlpack_device = (CUDA, context.index)

    def note_export(self, address: int, stream: int) -> None:
        self._exports.setdefault(address, {})[stream] = self._readers.identify(stream)

    def wait_for(self, address: int, mark: Mark) -> None:
        self._readers.follows_program = False
        with self._context:
            if mark.kind == "event":
                self._fence.wait(mark.handle)
            elif not wait_for_streams(self._fence, [mark.handle]):
                self._exports[address] = {mark.handle: UNKNOWN}
                return
        self._exports.pop(address, None)

    def hold_back(self, writer: driver.Stream) -> None:
        """Make it wait for the readers of the last batches. The context must be current.

        This is not done when a batch is dropped: that happens on any thread, in a finalizer.
        """
        released = self._fence.record()
        writer.wait(released.handle)
        batches, self._exports = self._exports.values(), {}
        if exports := [export for batch in batches for export in batch.values()]:
            self._readers.hold_back(writer, exports)

    def copy(self, address: int, nbytes: int, to_host: bool) -> Region:
        with self._context:
            stream = driver.Stream(self._context, urgent=True)
            if to_host:
                region = Region.of(np.empty(nbytes, np.uint8))
                stream.download(region.address, address, nbytes)
            else:
                memory = driver.DeviceMemory(self._context, nbytes)
                region = Region(memory.address, nbytes, MemoryKind.GPU, memory, self._context.index)
                stream.copy(region.address, address, nbytes)
            stream.synchronize()
        return region
