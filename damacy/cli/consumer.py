"""Takes batches as a training loop would, but with NumPy or CuPy, since torch may be absent."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Device = int | Literal["cpu"]


class HostConsumer:
    name = "the CPU"

    def view(self, batch: Any) -> Any:
        return np.from_dlpack(batch)

    def wait(self) -> None:
        """A batch in host memory is complete when it is handed over."""

    def copy_to_host(self, array: Any) -> NDArray[Any]:
        return np.array(array)

    def gpu_bytes_in_use(self) -> int:
        return 0

    def staging_buffer(self, shape: tuple[int, ...], stored: np.dtype[Any]) -> NDArray[Any]:
        """Where a loader that decodes on the CPU puts a batch on its way to float32."""
        return np.empty(shape, np.float32)

    def upload(self, staged: NDArray[Any]) -> Any:
        return staged


class GpuConsumer:
    def __init__(self, index: int) -> None:
        import cupy

        self._cupy = cupy
        cupy.cuda.Device(index).use()
        model = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.name = f"GPU {index} ({model})"

    def view(self, batch: Any) -> Any:
        return self._cupy.from_dlpack(batch)

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()

    def copy_to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def gpu_bytes_in_use(self) -> int:
        """On the whole card, so that no allocator is missed."""
        free, total = self._cupy.cuda.runtime.memGetInfo()
        return int(total - free)

    def staging_buffer(self, shape: tuple[int, ...], stored: np.dtype[Any]) -> NDArray[Any]:
        """Pinned, and in the stored type: the cast is cheaper after the copy."""
        import cupyx

        return np.asarray(cupyx.empty_pinned(shape, stored))

    def upload(self, staged: NDArray[Any]) -> Any:
        stored = self._cupy.empty(staged.shape, staged.dtype)
        stored.set(staged)
        return stored.astype(np.float32)


Consumer = HostConsumer | GpuConsumer


def consumer_on(device: int | str) -> Consumer:
    return GpuConsumer(device) if isinstance(device, int) else HostConsumer()
