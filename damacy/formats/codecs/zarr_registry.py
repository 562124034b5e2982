"""Version 3 codecs that are registered with zarr-python. Importing this module is slow.

Their results are checked, but only they can bound what they allocate on the way.
"""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from zarr.abc.codec import ArrayArrayCodec, ArrayBytesCodec
from zarr.core.array_spec import ArrayConfig, ArraySpec
from zarr.core.buffer.cpu import Buffer, NDBuffer, buffer_prototype
from zarr.dtype import parse_dtype
from zarr.registry import get_codec_class

from damacy.errors import DamacyError
from damacy.formats.codecs.base import ChunkSpec, CodecKind, HostCodec, as_bytes
from damacy.formats.codecs.foreign import setup_error, unknown_encoding
from damacy.formats.codecs.unsafe import refuse_unsafe_class
from damacy.formats.fields import Extension, shorten
from damacy.formats.metadata import Bytes


class ZarrCodec(HostCodec):
    def __init__(self, codec_class: Any, extension: Extension, decoded: ChunkSpec) -> None:
        super().__init__(shorten(extension.name, 40), extension.configuration, decoded)
        refuse_unsafe_class(extension.name, codec_class)
        if issubclass(codec_class, ArrayArrayCodec):
            self.kind = CodecKind.ARRAY_TO_ARRAY
        elif issubclass(codec_class, ArrayBytesCodec):
            self.kind = CodecKind.ARRAY_TO_BYTES
        self._spec = self._array_spec(decoded)
        document = {"name": extension.name, "configuration": extension.configuration}
        self._codec = codec_class.from_dict(document).evolve_from_array_spec(self._spec)
        self.encoded = self._encoded_spec(decoded)

    def _array_spec(self, chunk: ChunkSpec) -> ArraySpec:
        fill_value = chunk.fill_value
        if self.kind is CodecKind.BYTES_TO_BYTES and chunk.dtype.name == "bfloat16":
            fill_value = fill_value.view(np.uint16)  # zarr-python lacks the type
        return ArraySpec(
            shape=chunk.shape,
            dtype=parse_dtype(fill_value.dtype, zarr_format=3),
            fill_value=fill_value,
            config=ArrayConfig(order="C", write_empty_chunks=False),
            prototype=buffer_prototype,
        )

    def _encoded_spec(self, decoded: ChunkSpec) -> ChunkSpec:
        if self.kind is CodecKind.ARRAY_TO_ARRAY:
            spec = self._codec.resolve_metadata(self._spec)
            with np.errstate(all="ignore"):
                fill_value = np.array([spec.fill_value]).astype(spec.dtype.to_native_dtype())[0]
            return ChunkSpec.of(tuple(spec.shape), fill_value)
        return unknown_encoding(decoded)

    def claimed_size(self) -> int | None:
        if self.decoded.exact and getattr(self._codec, "is_fixed_size", False):
            with suppress(NotImplementedError):
                return int(self._codec.compute_encoded_size(self.decoded.nbytes, self._spec))
        return None

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        data = data.copy()  # the codec may keep or change its input
        if self.kind is CodecKind.ARRAY_TO_ARRAY:
            result = self._run(NDBuffer.from_numpy_array(self.encoded.as_array(data)))
        else:
            result = self._run(Buffer(data))
        array = result.as_numpy_array()
        if self.kind is CodecKind.BYTES_TO_BYTES:
            return as_bytes(array)
        with np.errstate(all="ignore"):
            return as_bytes(np.ascontiguousarray(array, self.decoded.dtype))

    def _run(self, chunk: Any) -> Any:
        if hasattr(self._codec, "_decode_sync"):  # zarr-python's SupportsSyncCodec protocol
            return self._codec._decode_sync(chunk, self._spec)
        # A loop and thread for this call alone: zarr-python's own would outlive the pipeline,
        # and the calling thread may already run a loop.
        with ThreadPoolExecutor(1) as thread:
            decoding = self._codec.decode([(chunk, self._spec)])
            [result] = thread.submit(asyncio.run, decoding).result()
        return result


def registered_codec(extension: Extension, decoded: ChunkSpec) -> HostCodec | None:
    try:
        codec_class = get_codec_class(extension.name)
    except Exception as error:
        # Older versions raise a KeyError, and lack the newer class.
        if isinstance(error, KeyError) or type(error).__name__ == "UnknownCodecError":
            return None
        raise setup_error(extension.name, error) from error
    try:
        return ZarrCodec(codec_class, extension, decoded)
    except DamacyError:
        raise
    except Exception as error:
        raise setup_error(extension.name, error) from error
