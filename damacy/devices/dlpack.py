"""DLPack capsules for memory of ours, on any device, and NumPy's views of it on the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.devices.compiled import new_capsule
from damacy.dtype import ITEMSIZES, NUMPY_DTYPES, Dtype

CPU, CUDA = 1, 2
NO_STREAM, LEGACY_STREAM, PER_THREAD_STREAM = -1, 1, 2
_BFLOAT = 4
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}  # by NumPy's kind
_ELEMENTS = {
    dtype: (_BFLOAT if dtype is Dtype.BF16 else _TYPE_CODES[NUMPY_DTYPES[dtype].kind], 8 * size)
    for dtype, size in ITEMSIZES.items()
}


class _HostMemory:
    """An array that is made of this keeps `owner` alive."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        data = address, False
        self.__array_interface__ = {
            "version": 3,
            "data": data,
            "shape": (nbytes,),
            "typestr": "|u1",
        }
        self.owner = owner


def host_view(
    address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object
) -> NDArray[Any]:
    memory = _HostMemory(address, math.prod(shape) * dtype.itemsize, owner)
    return np.asarray(memory).view(dtype).reshape(shape)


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
    return new_capsule(address, shape, _ELEMENTS[dtype], device, owner, versioned, is_copy)
