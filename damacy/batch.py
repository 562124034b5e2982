"""A batch in the user's hands, and the rules for when its slot is written again."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from damacy import dlpack
from damacy.cuda import dead_context
from damacy.device import Mark, Slot
from damacy.dtype import Dtype
from damacy.errors import NativeCudaError

_LEGACY_DEFAULT_STREAM = 1
_PER_THREAD_STREAM = 2
_NO_STREAM = -1


@dataclass(frozen=True)
class BatchInfo:
    device_ptr: int
    shape: tuple[int, ...]
    dtype: Dtype
    ready_stream: int
    batch_id: int


class _Loan:
    """Held by a Batch and by each tensor made from it. The slot goes back with the last of them."""

    def __init__(self, slot: Slot, give_back: Callable[[Slot], None]) -> None:
        self.slot = slot
        self.streams: set[int] = set()
        self._give_back = give_back
        self._pid = os.getpid()

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        # This runs wherever the garbage collector does, so it takes no lock.
        try:
            if getpid() != self._pid:
                return
            if self.streams:
                with contextlib.suppress(NativeCudaError):  # the next pop reports a dead context
                    self.slot.wait_for_readers(self.streams)
            self._give_back(self.slot)
        except KeyboardInterrupt:
            # Python ignores what a finalizer raises. Another thread sends it again, after this.
            _thread.start_new_thread(os.kill, (self._pid, signal.SIGINT))


class Batch:
    """Samples in a slot of the pipeline. `torch.from_dlpack(batch)` views them without a copy."""

    def __init__(self, info: BatchInfo, slot: Slot, give_back: Callable[[Slot], None]) -> None:
        self._info = info
        self._loan: _Loan | None = _Loan(slot, give_back)

    @property
    def info(self) -> BatchInfo:
        self._held()
        return self._info

    def release(self, event: object = None) -> None:
        """Give the slot back, once the tensors made from this batch are gone too.

        It is not written before `event` (a CUDA event handle, or a torch or CuPy event or stream)
        fires; without one, before the work queued on the streams that it was exported to ends.
        """
        mark = None if event is None else _as_mark(event)
        loan = self._loan
        if loan and mark:
            try:
                loan.slot.wait_for(mark)
            except NativeCudaError:
                if not dead_context.sightings:  # else the next pop reports it, and only that
                    raise
            loan.streams.clear()
        self._loan = None

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        loan, info = self._held(), self._info
        device = loan.slot.dlpack_device
        if copy:
            raise BufferError("a batch is not copied on export; copy the tensor instead")
        if dl_device is not None and tuple(dl_device) != device:
            raise BufferError(f"the batch is on DLPack device {device}, not on {tuple(dl_device)}")
        if stream is not None and (isinstance(stream, bool) or not isinstance(stream, int)):
            raise TypeError(f"stream must be an int or None, not {type(stream).__name__}")
        if stream is not None and stream < _NO_STREAM:
            raise ValueError(f"stream must be -1 or more, not {stream}")
        # The batch is complete before it is handed out, so its reader has nothing to wait for.
        if stream != _NO_STREAM:
            loan.streams.add(stream or _LEGACY_DEFAULT_STREAM)
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.export(info.device_ptr, info.shape, info.dtype, device, loan, versioned)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._held().slot.dlpack_device

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        """Else NumPy would wrap the Batch itself in an array of objects."""
        raise TypeError("a Batch is a DLPack producer; use np.from_dlpack or torch.from_dlpack")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        info = self._info
        state = f"shape={info.shape}, dtype={info.dtype.name}" if self._loan else "released"
        return f"Batch(batch_id={info.batch_id}, {state})"

    def _held(self) -> _Loan:
        if loan := self._loan:
            return loan
        raise RuntimeError(f"batch {self._info.batch_id} has been released")


def share_slot(
    infos: Sequence[BatchInfo], slot: Slot, give_back: Callable[[Slot], None]
) -> list[Batch]:
    """Parts of one slot, for tensors that may be used on any stream."""
    loan = _Loan(slot, give_back)
    loan.streams.add(_PER_THREAD_STREAM)  # a slot cannot know whose it is, and so waits for all
    parts = [Batch.__new__(Batch) for _ in infos]
    for part, info in zip(parts, infos, strict=True):
        part._info, part._loan = info, loan
    return parts


def _as_mark(event: Any) -> Mark | None:
    """None for an event that was never recorded."""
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
