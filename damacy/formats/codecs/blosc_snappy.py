"""Blosc frames of snappy streams, which the c-blosc inside numcodecs is built without.

The streams are inflated here, into a frame whose blocks are all stored raw. Undoing the shuffle is
then left to c-blosc.
"""

from __future__ import annotations

import struct

import numpy as np

from damacy.formats.codecs.base import missing_package
from damacy.formats.metadata import Bytes

_HEADER = struct.Struct("<BBBBIII")  # two versions, flags, typesize, nbytes, block size, cbytes
_WORD = struct.Struct("<I")
_STORED_RAW, _NO_SPLIT, _FAMILY = 0x02, 0x10, 0xE0  # bits of the flags
_SNAPPY, _LZ4 = 2 << 5, 1 << 5
_MAX_SPLITS, _MIN_SPLIT_BYTES = 16, 128


def holds_snappy(flags: int) -> bool:
    return flags & _FAMILY == _SNAPPY and not flags & _STORED_RAW


def without_snappy(frame: Bytes) -> Bytes:
    """An equal frame that any c-blosc reads. The caller has checked the declared sizes."""
    *versions, flags, typesize, nbytes, block_bytes, _ = _HEADER.unpack_from(frame.data)
    if not typesize or not 0 < block_bytes <= nbytes:
        raise ValueError("its header is damaged")
    n_blocks = -(-nbytes // block_bytes)
    table_stop = _HEADER.size + _WORD.size * n_blocks
    if table_stop > frame.size:
        raise ValueError("its block table is truncated")
    is_split = typesize <= _MAX_SPLITS and block_bytes // typesize >= _MIN_SPLIT_BYTES
    splits = typesize if is_split and not flags & _NO_SPLIT else 1

    raw = np.empty(table_stop + _WORD.size * n_blocks + nbytes, np.uint8)
    flags = flags & ~_FAMILY | _LZ4 | _NO_SPLIT
    _HEADER.pack_into(raw.data, 0, *versions, flags, typesize, nbytes, block_bytes, raw.size)
    for block, start in enumerate(frame[_HEADER.size : table_stop].view("<u4").tolist()):
        if start < table_stop:
            raise ValueError("a block overlaps its header")
        size = min(block_bytes, nbytes - block * block_bytes)
        at = table_stop + block * (_WORD.size + block_bytes)
        _WORD.pack_into(raw.data, _HEADER.size + _WORD.size * block, at)
        _WORD.pack_into(raw.data, at, size)
        streams = raw[at + _WORD.size :][:size].reshape(splits if size == block_bytes else 1, -1)
        for stream in streams:
            start = _inflate(frame, start, stream)
    return raw


def _inflate(frame: Bytes, start: int, out: Bytes) -> int:
    """Fill `out` from the stream at `start`. Returns where the next one starts."""
    try:
        from cramjam import snappy
    except ImportError as error:
        raise missing_package("blosc(snappy)", "cramjam") from error

    size = int.from_bytes(frame.data[start : start + _WORD.size], "little")
    stored = frame[start + _WORD.size :][:size]
    if not 0 < size == stored.size:
        raise ValueError("a block is truncated")
    if size == out.size:
        out[:] = stored
    elif snappy.decompress_raw_into(stored.data, out.data) != out.size:
        raise ValueError("a block decodes to too few bytes")
    return start + _WORD.size + size
