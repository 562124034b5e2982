"""gzip and zlib, by libdeflate, which is 2.5 to 6 times as fast as the standard library's zlib."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from damacy.formats.codec_library import DEFLATE_NO_ROOM, GZIP_MAGIC, codec_library
from damacy.formats.codecs.base import missing_package
from damacy.formats.codecs.compressors import Compressor
from damacy.formats.metadata import Bytes, Compression

_Create, _Free = ctypes.PYFUNCTYPE(c_void_p), ctypes.PYFUNCTYPE(None, c_void_p)
_Decompress = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 7)  # sizes are as wide as addresses
_UNSET = c_size_t(-1).value


def inflate(data: Bytes, out: Bytes, compression: Compression) -> int:
    """Decode gzip, zlib, or with NONE a bare deflate stream. Returns the bytes written.

    gzip may have several members. What follows the last one, or any other stream, is ignored.
    """
    library = codec_library()
    if not library.deflate_create:
        raise missing_package("gzip or zlib", "deflate")
    functions = {
        Compression.NONE: library.deflate_decompress,
        Compression.GZIP: library.gzip_decompress,
        Compression.ZLIB: library.zlib_decompress,
    }
    decompress, state = _Decompress(functions[compression]), _Create(library.deflate_create)()
    if not state:
        raise MemoryError
    source, target, position, filled = data.ctypes.data, out.ctypes.data, 0, 0
    try:
        while True:
            taken, given = c_size_t(), c_size_t(_UNSET)
            rest = source + position, data.size - position, target + filled, out.size - filled
            status = decompress(state, *rest, byref(taken), byref(given))
            if status == DEFLATE_NO_ROOM:
                raise ValueError(
                    f"it holds more than the {out.size} bytes that the metadata implies"
                )
            if status and given.value != _UNSET:  # the stream had ended well
                raise ValueError("its decoded bytes do not match their checksum")
            if status:
                raise ValueError("it is truncated or invalid")
            position, filled = position + taken.value, filled + given.value
            following = int.from_bytes(data.data[position : position + 2], "little")
            if compression is not Compression.GZIP or following != GZIP_MAGIC:
                return filled
    finally:
        _Free(library.deflate_free)(state)


class Zlib(Compressor):
    compression = Compression.ZLIB

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        target = np.empty(self.decoded.nbytes, np.uint8) if out is None else out
        filled = inflate(data, target, self.compression)
        return target if filled == target.size else target[:filled]


class Gzip(Zlib):
    compression = Compression.GZIP
