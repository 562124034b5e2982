"""One step of a codec chain, and the data on either side of it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.errors import DecodeError
from damacy.formats.fields import quote
from damacy.formats.limits import MAX_INTERMEDIATE_BYTES
from damacy.formats.metadata import Bytes, Shape


class CodecKind(IntEnum):
    """In the order that version 3 demands of a chain."""

    ARRAY_TO_ARRAY = 0
    ARRAY_TO_BYTES = 1
    BYTES_TO_BYTES = 2


@dataclass(frozen=True)
class ChunkSpec:
    """A chunk between two codecs. An array is held in C order and native byte order.

    Once the chunk has become bytes, `shape` and `fill_value` describe the array that it last was.
    """

    shape: Shape
    fill_value: np.generic
    nbytes: int
    exact: bool  # else `nbytes` is an upper bound

    @classmethod
    def of(cls, shape: Shape, fill_value: np.generic) -> ChunkSpec:
        return cls(shape, fill_value, math.prod(shape) * fill_value.dtype.itemsize, exact=True)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.fill_value.dtype

    def resized(self, nbytes: int) -> ChunkSpec:
        return replace(self, nbytes=nbytes) if self.exact else self.at_most(nbytes)

    def at_most(self, nbytes: int) -> ChunkSpec:
        return replace(self, nbytes=min(nbytes, MAX_INTERMEDIATE_BYTES), exact=False)

    def as_array(self, data: Bytes) -> NDArray[Any]:
        return data.view(self.dtype).reshape(self.shape)

    def check(self, nbytes: int, subject: str) -> None:
        if nbytes > self.nbytes or (self.exact and nbytes != self.nbytes):
            expected = self.nbytes if self.exact else f"at most {self.nbytes}"
            raise DecodeError(f"{subject} {nbytes} bytes where the metadata implies {expected}")


class HostCodec(ABC):
    """One codec of a chain. Immutable once built, so that threads can share it.

    resolve.py builds it from the name and configuration in the metadata, and the chunk that it
    decodes to. A codec that changes the chunk's size or type then sets `encoded`.
    """

    kind = CodecKind.BYTES_TO_BYTES
    is_identity = False  # decoding changes nothing

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        self.name = name
        self.decoded = self.encoded = decoded

    @property
    def description(self) -> str:
        return self.name

    def claimed_size(self) -> int | None:
        """The encoded size, if a codec from another package says that it is fixed.

        Many say so wrongly, so only a shard index, which cannot be found otherwise, relies on it.
        """
        return None

    @abstractmethod
    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        """Return the decoded bytes: in `out`, where that is given and saves a copy.

        The chain checks the sizes of `data` and of the result, and makes any error a typed one.
        """


class IdentityCodec(HostCodec):
    """A lossy filter, such as bitround, whose work is all done when it encodes."""

    kind = CodecKind.ARRAY_TO_ARRAY
    is_identity = True

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        return data


def as_bytes(result: Any) -> Bytes:
    """What a library's decoder returned, as flat bytes in the order of its memory."""
    if not isinstance(result, np.ndarray):
        return np.frombuffer(result, np.uint8)
    if result.dtype.hasobject:
        raise ValueError("it yields Python objects, not numbers")
    return result.ravel(order="A").view(np.uint8)


def missing_package(codec: str, package: str) -> DecodeError:
    return DecodeError(f"codec {quote(codec)} needs a missing package: pip install {package}")
