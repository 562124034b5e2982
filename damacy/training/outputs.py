"""A slot's fields, as tensors that belong to the user.

They are views of the slot, which goes back to the engine when they are gone. But the last free
slot is never lent: its fields are copied, so no number of kept batches can starve the loader.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from damacy.batch import BatchInfo, share_slot
from damacy.cuda import context, driver
from damacy.device import Slot
from damacy.dlpack import host_view
from damacy.dtype import ITEMSIZES, NUMPY_DTYPES
from damacy.errors import DtypeMismatch, InvalidArgument

if TYPE_CHECKING:
    from damacy.training.layout import Output

OUTPUTS = ("torch", "cupy", "jax", "numpy")


def load_framework(output: str) -> Any:
    if output not in OUTPUTS:
        raise ValueError(f"output must be one of {OUTPUTS}, not {output!r}")
    try:
        return importlib.import_module(output)
    except ImportError as error:
        raise InvalidArgument(
            f'output="{output}" needs that package ({error}); install it, or pass output="numpy"',
            "create",
        ) from error


def can_use_gpu(output: str) -> bool:
    if output == "torch":
        return bool(load_framework(output).cuda.is_available())
    if output == "jax":
        return bool(load_framework(output).default_backend() == "gpu")
    return output == "cupy"


def check_dtypes(output: str, fields: Sequence[Output]) -> None:
    if output == "jax" and not load_framework(output).config.jax_enable_x64:
        for field in fields:
            if ITEMSIZES[field.dtype] == 8:
                raise DtypeMismatch(
                    f"JAX would cut the field {field.name!r} from {NUMPY_DTYPES[field.dtype]} to"
                    ' 32 bits; set jax_enable_x64, or give its Field dtype="f32"',
                    "create",
                )


class Lender:
    def __init__(
        self, output: str, device: int | str, slots: int, give_back: Callable[[Slot], None]
    ) -> None:
        if output == "cupy" and device == "cpu":
            raise InvalidArgument('output="cupy" needs a GPU; use "numpy" on the CPU', "create")
        self._output, self._framework, self._slots = output, load_framework(output), slots
        self._gpu = None
        if output == "numpy" and isinstance(device, int):
            self._gpu = context.primary(device)
        lent: set[int] = set()
        self._lent = lent

        def take_back(slot: Slot) -> None:  # tensors hold this, so it does not refer to self
            lent.discard(slot.address)
            give_back(slot)

        self._take_back = take_back

    def tensors(self, slot: Slot, fields: Sequence[Output], count: int) -> dict[str, Any]:
        self._lent.add(slot.address)
        copy = len(self._lent) >= self._slots
        infos = [
            BatchInfo(slot.address + each.start, (count, *each.shape), each.dtype, 0, 0)
            for each in fields
        ]
        views = share_slot(infos, slot, self._take_back)
        return {
            each.name: self._tensor(view, copy) for each, view in zip(fields, views, strict=True)
        }

    def _tensor(self, view: Any, copy: bool) -> Any:
        framework = self._framework
        if self._output == "numpy":
            return self._on_host(view, copy)
        if self._output == "jax":
            tensor = framework.dlpack.from_dlpack(view)
            return framework.numpy.array(tensor, copy=True).block_until_ready() if copy else tensor
        tensor = framework.from_dlpack(view)
        if not copy:
            return tensor
        return tensor.clone() if self._output == "torch" else tensor.copy()

    def _on_host(self, view: Any, copy: bool) -> NDArray[Any]:
        info = view.info
        dtype = NUMPY_DTYPES[info.dtype]
        if not self._gpu:
            array = host_view(info.device_ptr, info.shape, dtype, view)
            return array.copy() if copy else array
        array = np.empty(info.shape, dtype)
        with self._gpu:
            stream = driver.Stream(self._gpu)
            stream.download(array.ctypes.data, info.device_ptr, array.nbytes)
            stream.synchronize()
        return array
