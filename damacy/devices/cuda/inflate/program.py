"""The decoder's CUDA source, with the constants that it shares with the host."""

from __future__ import annotations

import functools
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from damacy.devices.cuda import kernels

KERNELS = ("inflate_search", "inflate_measure", "inflate_link", "inflate_pieces", "inflate_streams")
_FILES = (
    "threads.cu",
    "bits.cu",
    "codes.cu",
    "headers.cu",
    "spans.cu",
    "tiles.cu",
    "outputs.cu",
    "blocks.cu",
    "checksums.cu",
    "wrappers.cu",
    "search.cu",
    "pieces.cu",
    "kernels.cu",
)

MAX_STREAM_BYTES = 2**31 - 2**20
PIECE_BYTES, CHAIN_BYTES, RING_BYTES = 32, 24, 64 << 10
LEAST_PIECES_FOUND = 3  # in a stream; else it stays whole


class InflateStatus(IntEnum):
    """Of a stream. Most name the part of the format that is damaged."""

    OK = 0
    HEADER = 1  # of gzip or zlib; also one that asks for a dictionary
    BLOCK = 3
    SYMBOL = 4
    DISTANCE = 5
    TRUNCATED = 6
    STATED_SIZE = 7
    CHECKSUM = 8
    TARGET_TOO_SMALL = 9
    STREAM_TOO_LARGE = 10


class InflateTuning(NamedTuple):
    """The defaults fill the 48 KiB of shared memory that every GPU gives a thread block."""

    threads: int = 256  # that decode a stream, or a piece of one
    span_bits: int = 288  # for each thread in a round; an odd number of words spreads the banks
    short_span_bits: int = 96  # for a stream that compresses very well
    tile_cells: int = 14336
    resident_threads: int = 1024  # on a multiprocessor; this bounds the registers


DEFAULT_TUNING = InflateTuning()


def source(tuning: InflateTuning = DEFAULT_TUNING) -> str:
    constants = {name.upper(): value for name, value in tuning._asdict().items()} | {
        "MAX_STREAM_BYTES": MAX_STREAM_BYTES,
        "PIECE_BYTES": PIECE_BYTES,
        "CHAIN_BYTES": CHAIN_BYTES,
        "RING_BYTES": RING_BYTES,
        "LEAST_PIECES_FOUND": LEAST_PIECES_FOUND,
    }
    files = [Path(__file__).parent / name for name in _FILES]
    return kernels.decoder_source(InflateStatus, constants, files)


@functools.cache
def compile_for(sm: int, tuning: InflateTuning = DEFAULT_TUNING) -> bytes:
    return kernels.compile_source(source(tuning), sm)
