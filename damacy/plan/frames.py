"""Checks the framing of a compressed stream before a device sees it.

nvCOMP is undefined on bad input, and verifies no checksums. So a stream reaches it only as one
complete frame of the right size, with its checksum noted for a kernel of ours.
"""

from __future__ import annotations

from damacy.agent.compiled import byte_at, helper, inlined, uint32_at
from damacy.plan.tables import Checksum, Stream

_ZSTD_MAGIC = 0xFD2FB528
_ZSTD_MAX_BLOCK = 128 << 10
_RAW_BLOCK, _RLE_BLOCK, _COMPRESSED_BLOCK = range(3)
_GZIP_HEADER_CRC, _GZIP_EXTRA, _GZIP_NAME, _GZIP_COMMENT = 2, 4, 8, 16


@inlined
def _little_endian(address: int, count: int) -> int:
    value = 0
    for i in range(count):
        value |= byte_at(address + i) << 8 * i
    return value


@inlined
def _trim(stream: Stream, head: int, tail: int) -> bool:
    stream.source += head
    stream.source_bytes -= head + tail
    return bool(stream.source_bytes > 0)


@helper
def check_zstd(stream: Stream, staged: int) -> bool:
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
    declared = _little_endian(at, size_bytes) + (256 if size_bytes == 2 else 0)
    if size_bytes and declared != stream.target_bytes:
        return False
    at += size_bytes

    least = most = 0  # bounds of the decoded size
    last = False
    while not last:
        if at + 3 > end:
            return False
        header = _little_endian(at, 3)
        last, kind, size = header & 1 != 0, header >> 1 & 3, header >> 3
        if kind > _COMPRESSED_BLOCK or size > _ZSTD_MAX_BLOCK:
            return False
        least += 0 if kind == _COMPRESSED_BLOCK else size
        most += _ZSTD_MAX_BLOCK if kind == _COMPRESSED_BLOCK else size
        at += 3 + (1 if kind == _RLE_BLOCK else size)
    if descriptor & 4 and at + 4 <= end:
        stream.checksum, stream.checksum_value = Checksum.XXH64.value, uint32_at(at)
    return bool(at + (descriptor & 4) == end and least <= stream.target_bytes <= most)


@helper
def check_sized_lz4(stream: Stream, staged: int) -> bool:
    return _trim(stream, 4, 0) and uint32_at(staged + stream.source - 4) == stream.target_bytes


@helper
def check_zlib(stream: Stream, staged: int) -> bool:
    """Leaves the bare deflate stream (RFC 1950)."""
    at = staged + stream.source
    if not _trim(stream, 2, 4):
        return False
    method, flags = byte_at(at), byte_at(at + 1)
    stream.checksum, stream.checksum_value = Checksum.ADLER32.value, 0
    for i in range(4):
        stream.checksum_value <<= 8
        stream.checksum_value |= byte_at(at + 2 + stream.source_bytes + i)
    return method & 0x8F == 8 and (method << 8 | flags) % 31 == 0 and not flags & 0x20


@helper
def check_gzip(stream: Stream, staged: int) -> bool:
    """One member (RFC 1952), going by the size in its trailer. Leaves the bare deflate stream."""
    start = staged + stream.source
    trailer = start + stream.source_bytes - 8
    if trailer < start + 12 or _little_endian(start, 3) != 0x088B1F:
        return False
    flags, at = byte_at(start + 3), start + 10
    if flags & (0xE0 | _GZIP_HEADER_CRC) or uint32_at(trailer + 4) != stream.target_bytes:
        return False
    if flags & _GZIP_EXTRA:
        at += 2 + _little_endian(at, 2)
    for text in (_GZIP_NAME, _GZIP_COMMENT):
        if flags & text:
            while at < trailer and byte_at(at):
                at += 1
            at += 1
    stream.checksum, stream.checksum_value = Checksum.CRC32.value, uint32_at(trailer)
    return _trim(stream, at - start, 8)
