"""What the rest of damacy knows of an array, whichever Zarr version described it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.formats.shard_index import ShardIndexFormat

Shape = tuple[int, ...]
Bytes = NDArray[np.uint8]


class Compression(IntEnum):
    """How a stored chunk wraps its bytes, as far as the devices can unwrap it themselves."""

    NONE = 0
    ZSTD = 1
    LZ4 = 2  # as numcodecs writes it: the decoded size in 4 bytes, then one LZ4 block
    GZIP = 3
    ZLIB = 4
    BLOSC = 5
    OTHER = 6  # any other chain: only `ChunkEncoding.decode` understands it


@dataclass(frozen=True)
class ChunkEncoding:
    """A codec chain, resolved once per array.

    Unless `compression` is OTHER, the chain is: transpose, byte order, byte shuffle,
    compression, crc32c, each of them optional.
    """

    axis_order: Shape  # the array's axes as a chunk stores them, slowest first
    big_endian: bool
    shuffle_bytes: int  # element size of a byte shuffle over the whole chunk, or 0
    compression: Compression
    blosc_compressor: str  # what the metadata declares; a chunk's own header overrules it
    crc32c: bool  # the stored chunk ends in the checksum of what precedes it
    description: str  # the chain in a few words, for people
    # decode(stored, out) undoes the whole chain on the host, up to but not including
    # `axis_order` and `big_endian`. It fills all of `out` or raises DecodeError.
    decode: Callable[[Bytes, Bytes], None]


@dataclass(frozen=True)
class KeyEncoding:
    """How a position in the grid of files becomes a key."""

    prefix: str  # "c" or ""
    separator: str  # "/" or "."

    def key(self, position: Shape) -> str:
        parts = [self.prefix] if self.prefix else []
        return self.separator.join([*parts, *map(str, position)]) or "0"


@dataclass(frozen=True)
class ArrayMetadata:
    zarr_format: int
    shape: Shape
    dtype: np.dtype[Any]  # in native byte order
    fill_value: np.generic
    file_shape: Shape  # the part of the array in one file: a shard, or else a chunk
    chunk_shape: Shape  # divides file_shape
    key_encoding: KeyEncoding
    shard_index: ShardIndexFormat | None
    encoding: ChunkEncoding
