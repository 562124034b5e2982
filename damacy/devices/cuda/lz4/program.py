"""The decoder's CUDA source, with the constants that it shares with the host."""

from __future__ import annotations

import functools
from enum import IntEnum
from pathlib import Path

from damacy.devices.cuda import kernels

KERNELS = ("lz4_streams",)
_FILES = ("../prefix_sums.cu", "../copy_tiles.cu", "sequences.cu", "kernels.cu")

MAX_STREAM_BYTES = 1 << 30
THREADS = 256  # that decode a stream; also the sequences in a window
_ROWS = 8  # bytes of a tile for each thread
_RESIDENT_THREADS = 1024  # on a multiprocessor; this bounds the registers


class Lz4Status(IntEnum):
    """Of a stream."""

    OK = 0
    TRUNCATED = 1
    OFFSET = 3
    TARGET_TOO_SMALL = 9
    STREAM_TOO_LARGE = 10


def source() -> str:
    constants = {
        "MAX_STREAM_BYTES": MAX_STREAM_BYTES,
        "THREADS": THREADS,
        "ROWS": _ROWS,
        "RESIDENT_THREADS": _RESIDENT_THREADS,
    }
    files = [Path(__file__).parent / name for name in _FILES]
    return kernels.decoder_source(Lz4Status, constants, files)


@functools.cache
def compile_for(sm: int) -> bytes:
    return kernels.compile_source(source(), sm)
