"""Zstandard (RFC 8878): any number of frames, which may or may not state their content size."""

from __future__ import annotations

import numpy as np
from numcodecs import zstd

from damacy.formats.codecs.base import as_bytes
from damacy.formats.codecs.compressors import Compressor
from damacy.formats.metadata import Bytes, Compression

_MAGIC = 0xFD2FB528
_SKIPPABLE_MAGIC = 0x184D2A50  # with any low four bits
_RLE_BLOCK, _COMPRESSED_BLOCK = 1, 2
_MAX_BLOCK_BYTES = 128 * 2**10
_ESTIMATE_SLACK = 64 * 2**20  # a writer that flushes often leaves its blocks far from full


class Zstd(Compressor):
    compression = Compression.ZSTD

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        # numcodecs accepts frames that declare less than its destination holds, and leaves the
        # rest unwritten. Where a frame declares nothing, it demands that all is filled.
        if self.decoded.exact and _first_content_size(data.data) == self.decoded.nbytes:
            declared: int | None = self.decoded.nbytes
        else:
            declared, at_most = _measure(data.data)
            if declared is None and not self.decoded.exact:
                if at_most > self.decoded.nbytes + _ESTIMATE_SLACK:
                    raise ValueError(f"its blocks hold far more than {self.decoded.nbytes} bytes")
                return as_bytes(zstd.decompress(data))
        if declared is not None:
            out = self.destination(declared, out)
        elif out is None:
            out = np.empty(self.decoded.nbytes, np.uint8)
        zstd.decompress(data, out)
        return out


def _first_content_size(data: memoryview) -> int | None:
    return _frame_header(data, 4)[0] if _read(data, 0, 4) == _MAGIC else None


def _measure(data: memoryview) -> tuple[int | None, int]:
    """The size that the frames declare, if all of them do, and the most their blocks can hold."""
    declared: int | None = 0
    at_most = position = 0
    while position < len(data):
        magic = _read(data, position, 4)
        if magic & ~0xF == _SKIPPABLE_MAGIC:
            position += 8 + _read(data, position + 4, 4)
            continue
        if magic != _MAGIC:
            raise ValueError(f"there is no zstd frame at byte {position}")
        content_size, has_checksum, position = _frame_header(data, position + 4)
        declared = None if declared is None or content_size is None else declared + content_size
        is_last = False
        while not is_last:
            header = _read(data, position, 3)
            is_last, block_type, size = bool(header & 1), header >> 1 & 3, header >> 3
            at_most += _MAX_BLOCK_BYTES if block_type == _COMPRESSED_BLOCK else size
            position += 3 + (1 if block_type == _RLE_BLOCK else size)
        position += 4 * has_checksum
    if position > len(data):
        raise ValueError("it is truncated")
    return declared, at_most


def _frame_header(data: memoryview, position: int) -> tuple[int | None, bool, int]:
    """The content size, whether the frame ends in a checksum, and where its blocks start."""
    descriptor = _read(data, position, 1)
    single_segment = descriptor >> 5 & 1
    position += 1 + (not single_segment) + (0, 1, 2, 4)[descriptor & 3]  # window, dictionary
    width = (single_segment, 2, 4, 8)[descriptor >> 6]
    content_size = _read(data, position, width) + (256 if width == 2 else 0) if width else None
    return content_size, bool(descriptor & 4), position + width


def _read(data: memoryview, position: int, width: int) -> int:
    if position + width > len(data):
        raise ValueError("it is truncated")
    return int.from_bytes(data[position : position + width], "little")
