"""DLPack capsules for memory of ours, on any device.

NumPy makes the capsule, and we then correct its device and type. That way the deleter is NumPy's,
in C: consumers call it from any thread, while an exception is pending, and during interpreter
shutdown, none of which a ctypes callback survives.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.dtype import NUMPY_DTYPES, Dtype

CPU, CUDA = 1, 2
NO_STREAM, LEGACY_STREAM, PER_THREAD_STREAM = -1, 1, 2
_BFLOAT = 4
_FLAGS_OFFSET, _VERSIONED_HEADER_BYTES = 24, 32  # version, context, deleter, flags, and the tensor
_IS_COPIED = 2

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _ExportedMemory:
    """NumPy never reads through this address; it only passes it on."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def carrier(
    address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object
) -> NDArray[Any]:
    """Make an array at `address` that keeps `owner` alive."""
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}
    return np.asarray(_ExportedMemory(interface, owner))


def host_view(
    address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object
) -> NDArray[Any]:
    nbytes = math.prod(shape) * dtype.itemsize
    return carrier(address, (nbytes,), np.dtype(np.uint8), owner).view(dtype).reshape(shape)


def export(
    address: int,
    shape: tuple[int, ...],
    dtype: Dtype,
    device: tuple[int, int],
    owner: object,
    versioned: bool,
    is_copy: bool = False,
) -> object:
    """Make a capsule that keeps `owner` alive as long as it, or its tensor, lives."""
    array = carrier(
        address, shape, NUMPY_DTYPES[Dtype.U16 if dtype is Dtype.BF16 else dtype], owner
    )
    if versioned:
        capsule = array.__dlpack__(max_version=(1, 0))
        header = _capsule_pointer(capsule, b"dltensor_versioned")
        if is_copy:
            ctypes.c_uint64.from_address(header + _FLAGS_OFFSET).value |= _IS_COPIED
        at = header + _VERSIONED_HEADER_BYTES
    else:
        capsule = array.__dlpack__()
        at = _capsule_pointer(capsule, b"dltensor")
    tensor = _TensorHead.from_address(at)
    tensor.device_type, tensor.device_id = device
    if dtype is Dtype.BF16:
        tensor.type_code = _BFLOAT
    return capsule
