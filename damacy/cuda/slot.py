"""A batch's memory on the GPU, and the work that its next writer must wait for."""

from __future__ import annotations

import numpy as np

from damacy.agent import MemoryKind, Region
from damacy.cuda import driver
from damacy.cuda.readers import UNKNOWN, Export, Readers
from damacy.device import Mark, Slot
from damacy.dlpack import CUDA


class CudaSlot(Slot):
    def __init__(self, context: driver.Context, readers: Readers, nbytes: int) -> None:
        self._context, self._readers = context, readers
        self._memory = driver.Memory(context, nbytes)
        self._exports: dict[int, dict[int, Export]] = {}  # by the batch's address, and by stream
        # Idle while the batch is held. Afterwards it gathers the waits for the batch's readers.
        self.fence = driver.Stream(context)
        self.address = self._memory.address
        self.ready_stream = self.fence.handle
        self.dlpack_device = (CUDA, context.index)

    def note_export(self, address: int, stream: int) -> None:
        self._exports.setdefault(address, {})[stream] = self._readers.identify(stream)

    def wait_for(self, address: int, mark: Mark) -> None:
        with self._context:
            if mark.kind == "event":
                self.fence.wait(mark.handle)
            elif not self.fence.wait_for_streams([mark.handle]):
                self._exports[address] = {mark.handle: UNKNOWN}
                return
        self._exports.pop(address, None)

    def wait_for_readers(self) -> None:
        exports, self._exports = self._exports, {}
        if exports:
            of_all = [export for batch in exports.values() for export in batch.values()]
            with self._context:
                self._readers.hold_back(self.fence, of_all)

    def copy(self, address: int, nbytes: int, to_host: bool) -> Region:
        with self._context:
            stream = driver.Stream(self._context, urgent=True)
            if to_host:
                region = Region.of(np.empty(nbytes, np.uint8))
                stream.download(region.address, address, nbytes)
            else:
                memory = driver.Memory(self._context, nbytes)
                region = Region(memory.address, nbytes, MemoryKind.GPU, memory, self._context.index)
                stream.copy(region.address, address, nbytes)
            stream.synchronize()
        return region
