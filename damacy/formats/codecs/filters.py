"""numcodecs' filters, whose encoded size follows from the metadata."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from damacy.errors import DecodeError
from damacy.formats.codecs.base import ChunkSpec, CodecKind, HostCodec, as_bytes
from damacy.formats.codecs.foreign import build_numcodec
from damacy.formats.fields import optional, quote, required
from damacy.formats.metadata import Bytes

# The fields that name each filter's decoded and encoded type.
TYPE_FIELDS = {
    "astype": ("decode_dtype", "encode_dtype"),
    "delta": ("dtype", "astype"),
    "fixedscaleoffset": ("dtype", "astype"),
    "quantize": ("dtype", "astype"),
}
_SIMPLE_TYPE = re.compile(r"[<>|=]?[\w?]{1,16}")


class Filter(HostCodec):
    kind = CodecKind.ARRAY_TO_ARRAY

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        self._codec = build_numcodec(name, configuration)

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        with np.errstate(all="ignore"):
            return as_bytes(self._codec.decode(data))


class ElementFilter(Filter):
    """Turns each element into one of another type, or of the same."""

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        decoded_field, encoded_field = TYPE_FIELDS[name]
        source = parse_filter_type(required(configuration, decoded_field, f"codec '{name}'"), name)
        target = parse_filter_type(optional(configuration, encoded_field) or source.str, name)
        count, remainder = divmod(decoded.nbytes, source.itemsize)
        if remainder and decoded.exact:
            raise DecodeError(f"a chunk is not a whole number of the {source} of codec '{name}'")
        for field in ("scale", "offset") if name == "fixedscaleoffset" else ():
            value = configuration.get(field)
            if not isinstance(value, int | float) or (field == "scale" and value == 0):
                raise DecodeError(f"the {field} of codec '{name}' cannot be {quote(value)}")
        with np.errstate(all="ignore"):
            fill_value = np.array([decoded.fill_value]).astype(target)[0]
        same_elements = source.itemsize == decoded.dtype.itemsize
        super().__init__(name, configuration, decoded)
        self.encoded = replace(
            decoded.resized(count * target.itemsize),
            shape=decoded.shape if same_elements else (count,),
            fill_value=fill_value,
        )
        self.is_identity = name in ("astype", "quantize") and source == target and same_elements


class PackBits(Filter):
    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        nbytes = 1 + -(-decoded.nbytes // 8)  # the first byte counts the padding bits
        self.encoded = replace(decoded.resized(nbytes), shape=(nbytes,), fill_value=np.uint8(0))


class Base64(Filter):
    kind = CodecKind.BYTES_TO_BYTES

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        self.encoded = decoded.resized(-(-decoded.nbytes // 3) * 4)


def parse_filter_type(value: object, codec: str) -> np.dtype[Any]:
    if isinstance(value, str) and _SIMPLE_TYPE.fullmatch(value):
        with suppress(TypeError, ValueError, SyntaxError, Warning):
            if (dtype := np.dtype(value)).kind in "biuf":
                return dtype
    raise DecodeError(f"codec '{codec}' must name a numeric type, not {quote(value)}")
