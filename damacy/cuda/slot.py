"""A batch's memory on the GPU, and the work that its next writer must wait for."""

from __future__ import annotations

from collections.abc import Iterable

from damacy.cuda import driver
from damacy.device import Mark, Slot
from damacy.dlpack import CUDA

_LEGACY_DEFAULT_STREAM = 1


class CudaSlot(Slot):
    def __init__(self, context: driver.Context, nbytes: int) -> None:
        self._context = context
        self._memory = driver.Memory(context, nbytes)
        # Idle while the batch is held. Afterwards it gathers the waits for the batch's readers.
        self.fence = driver.Stream(context)
        self.address = self._memory.address
        self.ready_stream = self.fence.handle
        self.dlpack_device = (CUDA, context.index)

    def wait_for(self, mark: Mark) -> None:
        with self._context:
            if mark.kind == "event":
                self.fence.wait(mark.handle)
            else:
                self._wait_for_stream(mark.handle)

    def wait_for_readers(self, streams: Iterable[int]) -> None:
        # Any other stream may have been destroyed since, or be another thread's default one.
        # Its handle is then unusable, so the whole context is waited for, where the driver can.
        others = set(streams) - {_LEGACY_DEFAULT_STREAM}
        with self._context:
            for stream in [None] if others and driver.has("cuCtxRecordEvent") else streams:
                self._wait_for_stream(stream)

    def _wait_for_stream(self, stream: int | None) -> None:
        event = driver.Event(self._context, stream)
        self.fence.wait(event.handle)
