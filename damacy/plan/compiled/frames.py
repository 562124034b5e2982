"""Checks the framing of a compressed stream before a device sees it.

nvCOMP is undefined on bad input, and verifies no checksums. So a stream reaches it only as one
complete frame of the right size, with its checksum noted for a kernel of ours.
"""

from cython import bint, cfunc, declare, nogil, pointer
from cython.cimports.damacy.agent.arrays import byte_at, i64, little_endian, uint32_at
from cython.cimports.damacy.plan.tables import Checksum, Stream

_ZSTD_MAGIC = declare(i64, 0xFD2FB528)
_ZSTD_MAX_BLOCK = declare(i64, 128 << 10)
_RAW_BLOCK = declare(i64, 0)
_RLE_BLOCK = declare(i64, 1)
_COMPRESSED_BLOCK = declare(i64, 2)


@cfunc
@nogil
def check_zstd(stream: pointer[Stream], staged: i64) -> bint:
    """One frame (RFC 8878), with no dictionary, whose blocks end where the stream does."""
    at = staged + stream.source
    end = at + stream.source_bytes
    if end - at < 9 or uint32_at(at) != _ZSTD_MAGIC:
        return False
    descriptor = byte_at(at + 4)
    if descriptor & 0b1011:  # the reserved bit, or a dictionary
        return False
    single_segment = descriptor >> 5 & 1
    size_bytes = 1 << (descriptor >> 6) if descriptor >> 6 else single_segment
    at += 6 - single_segment
    if at + size_bytes > end:
        return False
    declared = little_endian(at, size_bytes) + (256 if size_bytes == 2 else 0)
    if size_bytes and declared != stream.target_bytes:
        return False
    at += size_bytes

    least: i64 = 0  # bounds of the decoded size
    most: i64 = 0
    last: bint = False
    while not last:
        if at + 3 > end:
            return False
        header = little_endian(at, 3)
        last, kind, size = header & 1 != 0, header >> 1 & 3, header >> 3
        if kind > _COMPRESSED_BLOCK or size > _ZSTD_MAX_BLOCK:
            return False
        least += 0 if kind == _COMPRESSED_BLOCK else size
        most += _ZSTD_MAX_BLOCK if kind == _COMPRESSED_BLOCK else size
        at += 3 + (1 if kind == _RLE_BLOCK else size)
    if descriptor & 4 and at + 4 <= end:
        stream.checksum, stream.checksum_value = Checksum.XXH64, uint32_at(at)
    return at + (descriptor & 4) == end and least <= stream.target_bytes <= most


@cfunc
@nogil
def check_sized_lz4(stream: pointer[Stream], staged: i64) -> bint:
    stream.source += 4
    stream.source_bytes -= 4
    return stream.source_bytes > 0 and uint32_at(staged + stream.source - 4) == stream.target_bytes
