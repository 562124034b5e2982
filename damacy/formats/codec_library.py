"""Addresses of the C functions of the usual codecs, for compiled code to call.

They come from the copies inside Python packages, or else from the system's libraries. The zstd of
backports.zstd is the fastest, since it has the assembly loops, but it ends with Python 3.13. The
system's zstd is never taken: 1.5.4, for one, passes damage that zarr-python's copy finds.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from importlib.machinery import PathFinder
from typing import NamedTuple

from damacy.plan.tables import Codec

DEFLATE_NO_ROOM = 3  # libdeflate's status
GZIP_MAGIC = 0x8B1F


class CodecLibrary(NamedTuple):
    """An address is 0 where no library exports it; the Python codec then does that work."""

    zstd_create: int
    zstd_free: int
    zstd_decompress: int
    lz4_decompress: int
    blosclz_decompress: int
    deflate_create: int
    deflate_free: int
    deflate_decompress: int
    gzip_decompress: int
    zlib_decompress: int
    crc32_extend: int
    crc32c_extend: int

    def decodes(self, codec: Codec) -> bool:
        """Whether compiled code can. A codec with no function here needs no library."""
        return bool(getattr(self, f"{codec.name.lower()}_decompress", True))


@functools.cache
def codec_library() -> CodecLibrary:
    zstd = ["ZSTD_createDCtx", "ZSTD_freeDCtx", "ZSTD_decompressDCtx"]
    deflate = ["libdeflate_alloc_decompressor", "libdeflate_free_decompressor"]
    deflate += [f"libdeflate_{name}_decompress_ex" for name in ("deflate", "gzip", "zlib")]
    return CodecLibrary(
        *_find(zstd, ["backports.zstd._zstd", "zstandard._cffi", "numcodecs.zstd"]),
        *_find(["LZ4_decompress_safe"], ["numcodecs.lz4"], "liblz4.so.1"),
        *_find(["blosclz_decompress"], ["numcodecs.blosc"]),
        *_find(deflate, ["deflate._deflate"], "libdeflate.so.0"),
        *_find(["libdeflate_crc32"], ["deflate._deflate"], "libdeflate.so.0"),
        *_find(["crc32c_extend"], ["google_crc32c._crc32c"], "libcrc32c.so.1"),
    )


def _find(names: list[str], modules: list[str], *system_libraries: str) -> list[int]:
    for path in *filter(None, map(_file_of, modules)), *system_libraries:
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(path)
            return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]
    return [0] * len(names)


def _file_of(module: str) -> str | None:
    """Not from `sys.modules`, where another thread's import may have left it half made."""
    try:
        package = importlib.import_module(module.rpartition(".")[0])
    except ImportError:
        return None
    spec = PathFinder.find_spec(module, package.__path__)
    return spec.origin if spec else None
