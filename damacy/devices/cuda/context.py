"""Finds the GPU that a pipeline is to use."""

from __future__ import annotations

import ctypes

from damacy.devices.cuda.driver import Context, call, result_of
from damacy.errors import DamacyError, InvalidArgument

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def gpu_count() -> int:
    try:
        call("cuInit", 0, waits=True)
        return result_of("cuDeviceGetCount")
    except DamacyError:
        return 0


def current_index() -> int | None:
    """Return the GPU of the calling thread's context, if it has one."""
    has_context = gpu_count() and result_of("cuCtxGetCurrent")
    return result_of("cuCtxGetDevice") if has_context else None


def current() -> Context:
    index = current_index()
    if index is None:
        raise InvalidArgument(
            "device=None takes the calling thread's CUDA context, and none is current; pass"
            ' device=0 (or the local rank), device="auto" or device="cpu", or first create a'
            ' context, as torch.zeros(1, device="cuda") does'
        )
    return Context(result_of("cuCtxGetCurrent"), index)


def primary(index: int) -> Context:
    """Return a GPU's primary context.

    Retained for good: tensors outlive the pipeline, and the frameworks share this context.
    """
    count = gpu_count()
    if index >= count:
        raise InvalidArgument(
            f"device={index}, but {count} GPUs are visible; check nvidia-smi and"
            ' CUDA_VISIBLE_DEVICES, or pass device="cpu" or device="auto"'
        )
    if (other := current_index()) not in (None, index):
        raise InvalidArgument(
            f"device={index}, but this thread's CUDA context is on GPU {other};"
            f" call torch.cuda.set_device({index}) first, or pass device={other}"
        )
    return Context(result_of("cuDevicePrimaryCtxRetain", index, waits=True), index)


def architecture(context: Context) -> int:
    return _architecture_of(context.index)


def architectures() -> set[int]:
    """Return the architectures of all visible GPUs."""
    return set(map(_architecture_of, range(gpu_count())))


def _architecture_of(index: int) -> int:
    major = result_of("cuDeviceGetAttribute", _CAPABILITY_MAJOR, index)
    return 10 * major + result_of("cuDeviceGetAttribute", _CAPABILITY_MINOR, index)


def pci_address(context: Context) -> str:
    text = ctypes.create_string_buffer(32)
    call("cuDeviceGetPCIBusId", text, len(text), context.index)
    return text.value.decode()
