"""A batch in the user's hands. It, and each tensor made from it, keeps its slot out of use."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from damacy.devices import dlpack
from damacy.devices.cuda import dead_context
from damacy.devices.interface import Mark, Slot
from damacy.dtype import ITEMSIZES, Dtype
from damacy.errors import NativeCudaError

_HOST = (dlpack.CPU, 0)


@dataclass(frozen=True)
class BatchInfo:
    """Where a batch lies, and what it holds.

    Attributes:
        device_ptr: Its address, in GPU memory or, on the CPU, in host memory.
        shape: The number of samples, then `sample_shape`. The batch is contiguous.
        dtype: The type of its voxels.
        ready_stream: The handle of a CUDA stream on which it is ready; 0 on the CPU.
        batch_id: Its number among the pipeline's batches, from 0.
    """

    device_ptr: int
    shape: tuple[int, ...]
    dtype: Dtype
    ready_stream: int
    batch_id: int


class Batch:
    """Samples in a slot of the pipeline. `torch.from_dlpack(batch)` views them without a copy."""

    def __init__(self, info: BatchInfo, slot: Slot) -> None:
        self._info = info
        self._slot: Slot | None = slot

    @property
    def info(self) -> BatchInfo:
        """The batch's address, shape, type and number. Raises RuntimeError after `release`."""
        self._held()
        return self._info

    def release(self, event: object = None) -> None:
        """Give the slot back, once the tensors made from this batch are gone too.

        Leaving a `with` block, or dropping the batch, does the same.

        Args:
            event: A CUDA event handle, or a torch or CuPy event or stream. The slot is not written
                before it fires. By default, not before the work queued by then is done.

        Raises:
            TypeError: `event` is none of these.
        """
        mark = None if event is None else _as_mark(event)
        slot = self._slot
        if slot and mark:
            try:
                slot.wait_for(self._info.device_ptr, mark)
            except NativeCudaError:
                if not dead_context.sightings:  # else the next pop reports it, and only that
                    raise
        self._slot = None

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the batch by the DLPack protocol. It is a view, unless a copy is asked for."""
        slot, info = self._held(), self._info
        device = slot.dlpack_device if dl_device is None else (dl_device[0], dl_device[1])
        moves = device != slot.dlpack_device
        if moves and (device != _HOST or copy is False):
            raise BufferError(f"the batch is on DLPack device {slot.dlpack_device}, not {device}")
        if stream is not None and (isinstance(stream, bool) or not isinstance(stream, int)):
            raise TypeError(f"stream must be an int or None, not {type(stream).__name__}")
        if stream is not None and stream < dlpack.NO_STREAM:
            raise ValueError(f"stream must be -1 or more, not {stream}")
        versioned = max_version is not None and max_version[0] >= 1
        # A batch is complete when it is handed out, so its reader has nothing to wait for.
        if copy or moves:
            nbytes = math.prod(info.shape) * ITEMSIZES[info.dtype]
            copied = slot.copy(info.device_ptr, nbytes, to_host=device == _HOST)
            return dlpack.export(
                copied.address, info.shape, info.dtype, device, copied, versioned, is_copy=True
            )
        if stream != dlpack.NO_STREAM:
            slot.note_export(info.device_ptr, stream or dlpack.LEGACY_STREAM)
        return dlpack.export(info.device_ptr, info.shape, info.dtype, device, slot, versioned)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._held().dlpack_device

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        """Refuse, since NumPy would else wrap the Batch itself in an array of objects."""
        raise TypeError("a Batch is a DLPack producer; use np.from_dlpack or torch.from_dlpack")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        info = self._info
        state = f"shape={info.shape}, dtype={info.dtype.name}" if self._slot else "released"
        return f"Batch(batch_id={info.batch_id}, {state})"

    def _held(self) -> Slot:
        if slot := self._slot:
            return slot
        raise RuntimeError(f"batch {self._info.batch_id} has been released")


def _as_mark(event: Any) -> Mark | None:
    """Turn the user's event or stream into a Mark; None if it was never recorded."""
    if isinstance(event, int) and not isinstance(event, bool) and event >= 0:
        return Mark("event", event) if event else None
    if hasattr(event, "cuda_stream"):  # torch
        return Mark("stream", event.cuda_stream, event)
    if hasattr(event, "cuda_event"):
        return Mark("event", event.cuda_event, event) if event.cuda_event else None
    if hasattr(event, "ptr") and hasattr(event, "synchronize"):  # CuPy
        return Mark("stream" if hasattr(event, "wait_event") else "event", event.ptr, event)
    raise TypeError(
        "event must be a CUDA event handle, or a torch.cuda or CuPy event or stream,"
        f" not {type(event).__name__}"
    )
