"""Compressors whose header states the decoded size, which is checked before they run."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numcodecs import blosc, lz4

from damacy.formats.codecs.base import ChunkSpec, HostCodec
from damacy.formats.codecs.blosc_snappy import holds_snappy, without_snappy
from damacy.formats.metadata import Bytes, Compression

_BLOSC_COMPRESSORS = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
_BLOSC_HEADER = struct.Struct("<BxBxIxxxxI")  # version, flags, nbytes, cbytes
_BLOSC_VERSION = 2  # of the format that c-blosc 1 writes


class Compressor(HostCodec):
    compression = Compression.OTHER  # any other has the devices try its chunks as that format

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        # Incompressible data grows: by an eighth at worst, under deflate's fixed codes.
        self.encoded = decoded.at_most(decoded.nbytes * 9 // 8 + 4096)

    def destination(self, declared: int, out: Bytes | None) -> Bytes:
        self.decoded.check(declared, f"the {self.name} header declares")
        return np.empty(declared, np.uint8) if out is None else out


class Lz4(Compressor):
    compression = Compression.LZ4

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        if data.size <= 4:
            raise ValueError(f"it is truncated to {data.size} bytes")
        out = self.destination(int.from_bytes(data.data[:4], "little"), out)
        lz4.decompress(data, out)
        return out


class Blosc(Compressor):
    """Each chunk's header says how it was compressed and shuffled, so the metadata need not."""

    compression = Compression.BLOSC

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        cname = configuration.get("cname") or "lz4"  # numcodecs' default
        self.cname = cname if cname in _BLOSC_COMPRESSORS else "unknown"

    @property
    def description(self) -> str:
        return f"blosc({self.cname})"

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        if data.size < _BLOSC_HEADER.size:
            raise ValueError(f"it is truncated to {data.size} bytes")
        version, flags, nbytes, cbytes = _BLOSC_HEADER.unpack_from(data.data)
        if version != _BLOSC_VERSION:
            raise ValueError(f"it is not a Blosc 1 frame: its format version is {version}")
        # c-blosc is never told the length of its input: it reads as far as the header says.
        if not _BLOSC_HEADER.size < cbytes <= data.size:
            raise ValueError(f"its header declares {cbytes} stored bytes, of {data.size} present")
        out = self.destination(nbytes, out)
        if holds_snappy(flags):
            data = without_snappy(data[:cbytes])
        if _blosc_decompressor()(data, out) != nbytes:
            raise ValueError("its blocks are damaged")
        return out


@cache
def _blosc_decompressor() -> Callable[[Bytes, Bytes], int]:
    """The re-entrant call of the c-blosc inside numcodecs, which returns the decoded size.

    numcodecs' wrapper starts a pool of lasting threads when the main thread calls it, and its
    lock fixes the start method of `multiprocessing`. Only process-wide settings would stop that.
    """
    try:
        decompress = ctypes.CDLL(blosc.__file__).blosc_decompress_ctx
    except (AttributeError, OSError):  # a build that hides its symbols
        return lambda data, out: len(blosc.decompress(data, out))
    decompress.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return lambda data, out: decompress(data.ctypes.data, out.ctypes.data, out.size, 1)
