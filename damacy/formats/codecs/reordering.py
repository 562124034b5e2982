"""Codecs that only move bytes about."""

from __future__ import annotations

from typing import Any

import numpy as np

from damacy.errors import DecodeError
from damacy.formats.codecs.base import ChunkSpec, CodecKind, HostCodec
from damacy.formats.fields import optional, parse_choice, parse_integer, quote, required
from damacy.formats.metadata import Bytes

_MAX_PLANES = 16  # up to here, a copy per byte plane beats NumPy's transposing copy


class Transpose(HostCodec):
    kind = CodecKind.ARRAY_TO_ARRAY

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        axes = list(range(len(decoded.shape)))
        order = required(configuration, "order", "codec 'transpose'")
        if order in ("C", "F"):  # from a draft of the specification
            order = axes if order == "C" else axes[::-1]
        if (
            not isinstance(order, list | tuple)
            or any(type(axis) is not int for axis in order)
            or sorted(order) != axes
        ):
            raise DecodeError(
                f"the order of codec 'transpose' must be a permutation of {quote(axes)}, "
                f"not {quote(order)}"
            )
        self.order: tuple[int, ...] = tuple(order)
        self.is_identity = list(order) == axes
        shape = tuple(decoded.shape[axis] for axis in self.order)
        self.encoded = ChunkSpec.of(shape, decoded.fill_value)

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        out = np.empty_like(data) if out is None else out
        self.decoded.as_array(out).transpose(self.order)[...] = self.encoded.as_array(data)
        return out


class Endian(HostCodec):
    """The `bytes` codec. Hosts are little-endian."""

    kind = CodecKind.ARRAY_TO_BYTES

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__("big-endian", configuration, decoded)
        endian = parse_choice(
            optional(configuration, "endian") or "little",
            f"the endian of codec '{name}'",
            ("little", "big"),
        )
        self.is_identity = endian == "little" or decoded.dtype.itemsize == 1

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        out = np.empty_like(data) if out is None else out
        size = self.decoded.dtype.itemsize
        out.view(f"<u{size}")[:] = data.view(f">u{size}")
        return out


class ShuffleCodec(HostCodec):
    """In NumPy, because numcodecs' own holds the GIL."""

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        size = optional(configuration, "elementsize", 4)
        # netCDF writes the number as a string. Its 0 is settled in store/netcdf.py.
        if size in ("1", "2", "4", "8"):
            size = int(size)
        self.element_size = parse_integer(size, "the elementsize of codec 'shuffle'")
        self.is_identity = self.element_size <= 1
        if decoded.exact and not self.is_identity and decoded.nbytes % self.element_size:
            raise DecodeError(
                f"the elementsize {self.element_size} of codec 'shuffle' does not divide "
                f"a chunk's {quote(decoded.nbytes)} bytes"
            )

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        out = np.empty_like(data) if out is None else out
        planes = data.reshape(self.element_size, -1)
        elements = out.reshape(-1, self.element_size)
        if self.element_size > _MAX_PLANES:
            elements[...] = planes.T
        else:
            for byte, plane in enumerate(planes):
                elements[:, byte] = plane
        return out
