"""The decoder's CUDA source, with the constants that it shares with the host."""

from __future__ import annotations

import functools
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from damacy.devices.cuda import kernels

KERNELS = (
    *("zstd_reset", "zstd_parse", "zstd_entropy", "zstd_execute", "zstd_dense"),
    *("zstd_measure", "zstd_place", "zstd_rank", "zstd_link", "zstd_resolve", "zstd_verify"),
)
_FILES = (
    "../checksums.cu",
    "../prefix_sums.cu",
    "../copy_tiles.cu",
    "scratch.cu",
    "bitstream.cu",
    "frames.cu",
    "fse.cu",
    "huffman.cu",
    "literals.cu",
    "sequences.cu",
    "repeat_offsets.cu",
    "batches.cu",
    "content_checksum.cu",
    "execution.cu",
    "whole_streams.cu",
    "extents.cu",
    "segments.cu",
    "kernels.cu",
    "spread_kernels.cu",
)

MAX_STREAM_BYTES = 2**31 - 2**20
COUNTERS_BYTES, JOB_BYTES, BLOCK_BYTES = 56, 80, 80
EXTENT_BYTES, SEGMENT_BYTES = 24, 16  # of their descriptions
ROUND_SEQUENCES, ROUND_BYTES = 16, 64
# A stream with more blocks than these allow it is decoded one block at a time.
SPARE_BLOCKS, BYTES_PER_BLOCK = 4, 4096
PARSE_THREADS = 32


class ZstdStatus(IntEnum):
    """Of a stream. Most name the part of the format that is damaged."""

    OK = 0
    FRAME = 1
    DICTIONARY = 2  # the frame needs one, and they are not supported
    BLOCK = 3
    LITERALS = 4
    SEQUENCES = 5
    OFFSET = 6
    CONTENT_SIZE = 7
    CHECKSUM = 8
    TARGET_TOO_SMALL = 9
    STREAM_TOO_LARGE = 10
    SCRATCH_TOO_SMALL = 11  # in the last turn, only if the call understated its decoded bytes


class Tuning(NamedTuple):
    group_blocks: int = 8  # that share a warp in the entropy stages
    threads: int = 256  # that execute a stream; also the sequences in a batch
    rows: int = 8  # bytes of a tile for each thread
    resident_threads: int = 1024  # on a multiprocessor during execution; this bounds the registers


DEFAULT_TUNING = Tuning()


def source(tuning: Tuning = DEFAULT_TUNING) -> str:
    constants = {name.upper(): value for name, value in tuning._asdict().items()} | {
        "MAX_STREAM_BYTES": MAX_STREAM_BYTES,
        "COUNTERS_BYTES": COUNTERS_BYTES,
        "JOB_BYTES": JOB_BYTES,
        "BLOCK_BYTES": BLOCK_BYTES,
        "EXTENT_BYTES": EXTENT_BYTES,
        "SEGMENT_BYTES": SEGMENT_BYTES,
        "ROUND_SEQUENCES": ROUND_SEQUENCES,
        "ROUND_BYTES": ROUND_BYTES,
        "SPARE_BLOCKS": SPARE_BLOCKS,
        "BYTES_PER_BLOCK": BYTES_PER_BLOCK,
        "PARSE_THREADS": PARSE_THREADS,
    }
    files = [Path(__file__).parent / name for name in _FILES]
    return kernels.decoder_source(ZstdStatus, constants, files)


@functools.cache
def compile_for(sm: int, tuning: Tuning = DEFAULT_TUNING) -> bytes:
    return kernels.compile_source(source(tuning), sm)
