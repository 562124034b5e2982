"""A slot's fields, as tensors that belong to the user.

They are views of the slot, which goes back to the engine when they are gone. But the last free
slot is never lent: its fields are copied, so no number of kept batches can starve the loader.
"""

from __future__ import annotations

import importlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from damacy.batch import Batch, BatchInfo
from damacy.devices.cuda.copies import copy_cupy, copy_torch
from damacy.devices.dlpack import LEGACY_STREAM, NO_STREAM, host_view
from damacy.devices.interface import Slot
from damacy.dtype import ITEMSIZES, NUMPY_DTYPES
from damacy.errors import DtypeMismatch, InvalidArgument
from damacy.training.fields.layout import Output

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
    """Makes the framework's tensors out of slots."""

    def __init__(self, output: str, device: int | str, slots: int) -> None:
        if output == "cupy" and device == "cpu":
            raise InvalidArgument('output="cupy" needs a GPU; use "numpy" on the CPU', "create")
        self._output, self._framework, self._slots = output, load_framework(output), slots
        self._device, self._on_gpu = device, device != "cpu"
        self._lent: list[weakref.ref[Slot]] = []

    def early_views(
        self, slot: Slot, fields: Sequence[Output], count: int
    ) -> dict[str, Any] | None:
        """Make views for `tensors` on any thread, if the framework ties none to a stream."""
        if self._output != "torch":
            return None
        capsules = (
            Batch(_info(slot, field, count), slot).__dlpack__(stream=NO_STREAM) for field in fields
        )
        views = map(self._framework.from_dlpack, capsules)
        return {field.name: view for field, view in zip(fields, views, strict=True)}

    def tensors(
        self, slot: Slot, fields: Sequence[Output], count: int, views: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        self._lent = [each for each in self._lent if each()] + [weakref.ref(slot)]
        copy = len(self._lent) >= self._slots
        if views and not copy:
            if self._on_gpu:
                # As Triton does. The public call takes a fifth of the time between two steps.
                stream = self._framework._C._cuda_getCurrentRawStream(self._device)
                slot.note_export(slot.address, stream or LEGACY_STREAM)
            return views
        tensors = {}
        for field in fields:
            info = _info(slot, field, count)
            if self._output == "numpy":
                tensors[field.name] = _on_host(info, slot, copy or self._on_gpu)
            else:
                tensors[field.name] = self._tensor(Batch(info, slot), copy)
        return tensors

    def _tensor(self, view: Batch, copy: bool) -> Any:
        framework = self._framework
        if self._output == "jax":
            tensor = framework.dlpack.from_dlpack(view)
            return framework.numpy.array(tensor, copy=True).block_until_ready() if copy else tensor
        tensor = framework.from_dlpack(view)
        if not copy:
            return tensor
        if not self._on_gpu:
            return tensor.clone()
        return (copy_torch if self._output == "torch" else copy_cupy)(framework, tensor)


def _info(slot: Slot, field: Output, count: int) -> BatchInfo:
    return BatchInfo(slot.address + field.start, (count, *field.shape), field.dtype, 0, 0)


def _on_host(info: BatchInfo, slot: Slot, copy: bool) -> NDArray[Any]:
    dtype = NUMPY_DTYPES[info.dtype]
    if not copy:
        return host_view(info.device_ptr, info.shape, dtype, slot)
    region = slot.copy(info.device_ptr, math.prod(info.shape) * dtype.itemsize, to_host=True)
    return region.bytes(0, region.nbytes).view(dtype).reshape(info.shape)
