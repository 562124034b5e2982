"""The tables of a plan and of a wave. Compiled code and the CUDA kernels get their structs here.

Every field is an int64. Offsets and strides count bytes.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Ints, Ints2, Records, record

_NO_ROWS = np.empty((0, 0), np.int64)


class Crops(NamedTuple):
    """Boxes to copy out of arrays, a row each. A plain sample of one field is one crop."""

    array: Ints  # index into the batch's arrays
    start: Ints2
    extent: Ints2
    target: Ints  # of the box's first voxel, in the batch
    stride: Ints2  # in the batch; negative to flip
    dtype: Ints  # a Dtype
    # `taken` voxels are copied, `step` apart, so extent = (taken - 1) * step + 1. A step of 0
    # repeats a voxel. With no rows here, every voxel of each box is.
    taken: Ints2 = _NO_ROWS
    step: Ints2 = _NO_ROWS
    # The columns of ADJUSTMENT, then any number with further missing values, as bits of a float64
    # (NaN for none). With no rows here, all crops are only cast.
    adjustment: Ints2 = _NO_ROWS


class Adjust(IntEnum):
    """What becomes of a crop's voxels on their way."""

    CAST = 0
    # voxel * scale + offset in float64, rounded after each operation, kept from `low` to `high`,
    # and rounded to float32 unless the output is float64. A voxel that is a missing value, or a
    # result of NaN, becomes `substitute`.
    SCALE = 1
    CONSTANT = 2  # all become `substitute`
    SCALE_OTHER_SIGN = 3  # as SCALE, but signed integers are read as unsigned, and the reverse


# `substitute` holds the bits of an output voxel; the other numbers those of a float64.
ADJUSTMENT = ("adjust", "scale", "offset", "missing", "substitute", "low", "high")
MORE_MISSING = len(ADJUSTMENT)  # the first column with a further missing value
MAX_MISSING_VALUES = 256  # of a crop; each costs a comparison for each voxel


class Route(IntEnum):
    """What is fetched of a chunk."""

    ABSENT = 0  # nothing: it reads as the fill value
    RAW_RUNS = 1  # uncompressed: the runs of blocks that crops touch
    BLOSC_BLOCKS = 2  # the blosc blocks that crops touch
    WHOLE = 3  # all of it, as streams if it turns out regular
    HOST = 4  # all of it, for the Python codecs
    CACHED = 5  # nothing: the device holds it decoded


class Space(IntEnum):
    """Where a chunk's bytes lie when they are assembled."""

    FILL = 0
    STAGED = 1  # as fetched, or as the host stage packed them
    DECODED = 2  # from its streams
    ENCODED = 3  # only in the host stage: a Python codec has yet to decode them
    CACHED = 4  # its blocks are given by address, and are not shuffled


class Shuffle(IntEnum):
    NONE = 0
    BYTE = 1
    BIT = 2


class Codec(IntEnum):
    """The format of a stream."""

    COPY = 0
    ZSTD = 1
    LZ4 = 2
    GZIP = 3
    ZLIB = 4
    BLOSCLZ = 5
    SNAPPY = 6


CODECS = len(Codec)


class Checksum(IntEnum):
    """The kind of checksum over a stream's decoded bytes."""

    NONE = 0
    XXH64 = 1


class Fault(IntEnum):
    """Why a chunk did not decode."""

    STREAM = 1
    SIZE = 2
    CHECKSUM = 3
    BLOCK = 4
    CRC32C = 5
    DICTIONARY = 6


class Limits(NamedTuple):
    """What a device can take."""

    input_bytes: int  # of a wave: fetched or packed bytes, and tables
    work_bytes: int  # of a wave: decoded bytes and the decoder's scratch
    chunks: int  # of a wave
    lone_input_bytes: int  # a chunk too large for a wave runs alone, within these three
    lone_decoded_bytes: int
    lone_total_bytes: int
    small_chunk_bytes: int = 1 << 62  # the host may take a chunk that decodes to more
    safe_codecs: int = 0  # bit mask of the Codecs whose streams it takes unchecked


# Rows of an array's geometry, each with a column per axis.
SHAPE, CHUNK_SHAPE, CHUNKS_PER_FILE, FILE_GRID, CHUNK_STRIDE, GEOMETRY_ROWS = range(6)
# Columns of a file's index, which has a row per chunk.
INDEX_OFFSET, INDEX_NBYTES, INDEX_LAYOUT = range(3)

ARRAY = record(
    "dtype",
    "itemsize",
    "big_endian",
    "fill",  # the fill value's bits
    "chunk_bytes",  # decoded
    "compression",
    "shuffle_bytes",
    "crc32c",
    "codec",  # of its streams, going by its metadata; -1 if only the Python codecs decode it
    "request_bytes",  # of its backend
)
CHUNK = record(
    "array",
    "file",
    "inner",  # row of the file's index
    "first_placement",
    "n_placements",
    "offset",  # in the file
    "nbytes",  # stored; -1 if absent
    "layout",  # address of its blosc layout, or 0
    "route",
    "block_bytes",
    "first_range",
    "n_ranges",
    # What it needs of a wave, at most:
    "n_axes",
    "n_blocks",
    "n_streams",
    "fetched_bytes",
    "table_bytes",
    "decoded_bytes",
    "scratch_bytes",
    # If the host stage decodes it, what crops need of it is packed:
    "host_bytes",  # else 0
    "host_address",
    "host_staged",  # as a range's
)
RANGE = record(
    # These five are a part of a piece to the chunk store, which fills the last three.
    "offset",  # in the file
    "nbytes",
    "address",  # in host memory
    "gpu_address",
    "run",
    "block",  # the first that it holds
    "staged",  # where the device finds it: an offset in the wave on a GPU, else its address
)
# The part of one crop that lies in one chunk: a strided copy. `target` is an offset in the slot,
# or an address if `absolute`. With zeros from `absolute` on, it is a plain copy and cast.
PLACEMENT = record(
    "chunk",
    "source",
    "target",
    "dtype",
    "size",
    "first_axis",
    "n_axes",
    "absolute",
    *ADJUSTMENT,
    # So many of its last axes only carry a further missing value, in `target_stride`. They are one
    # voxel long, so what plans and copies the axes need not know.
    "n_more_missing",
)
AXIS = record("extent", "source_stride", "target_stride")  # innermost first

# A chunk as a device reads it. Its byte b is at `blocks[block_base + b // block_bytes] +
# b % block_bytes` of its space, before the shuffle. Consecutive blocks lie side by side.
SOURCE = record(
    "space",
    "dtype",
    "itemsize",
    "big_endian",
    "fill",
    "nbytes",
    "shuffle",
    "typesize",  # of the shuffle
    "block_bytes",
    "block_base",
    "first_block",  # `blocks` has entries for these only; -1 for one that no crop touches
    "stop_block",
    "decoded_start",
    "decoded_bytes",
    "first_stream",
    "n_streams",
    "first_placement",
    "n_placements",
)
STREAM = record(
    "chunk",
    "codec",
    "source",  # in the staged space
    "source_bytes",
    "target",  # in the decoded space
    "target_bytes",
    "checksum",
    "checksum_value",
    "size_unread",  # `source_bytes` is only a bound; the 4 bytes before the stream have its size
)
# Rows and bytes of a wave, reserved or filled so far.
USAGE = record(
    "chunks",
    "blocks",
    "placements",
    "axes",
    "streams",
    "staged_bytes",
    "table_bytes",
    "decoded_bytes",
    "scratch_bytes",
    "longest_stream",
)
# What a device's decoder of one codec takes. Sizes are those of one stream, decoded.
CODEC_LIMITS = record(
    "stream_bytes",  # fit any wave; 0 without a decoder
    "small_stream_bytes",  # it takes these without a question
    "scratch_percent",  # of the decoded bytes
    "small_scratch_percent",  # the same, of small streams
    "scratch_per_stream",
)

DEVICE_COLUMNS = 7  # int64s per stream that a device may put after the tables
ALIGN = 64  # of reads in the staged space, and of chunks in the others

Arrays = Records
Chunks = Records
Sources = Records
Streams = Records
Placements = Records
Ranges = Records
Axes = Records
Usage = Records  # one row


class Plan(NamedTuple):
    """A batch. Each distinct chunk appears once, in the order of files and offsets."""

    arrays: Arrays
    chunks: Chunks
    ranges: Ranges
    placements: Placements
    axes: Axes


class Work(NamedTuple):
    """A wave as a device runs it. These tables lie side by side, in this order."""

    sources: Sources
    blocks: Ints
    placements: Placements
    axes: Axes
    streams: Streams
