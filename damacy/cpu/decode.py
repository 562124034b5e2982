"""Decompresses and unshuffles one chunk, into memory that stays in the thread's cache."""

from __future__ import annotations

import numpy as np

from damacy.agent.compiled import (
    as_int,
    byte_at,
    call_c,
    compiled,
    copy_bytes,
    inlined,
    lean,
    pointer,
)
from damacy.codec_library import CodecLibrary
from damacy.plan.tables import Codec, Fault, Shuffle, Source, Work

_ZSTD_CHECKSUM_WRONG, _ZSTD_TARGET_TOO_SMALL = -22, -70


@inlined
def _interleave(target: int, planes: int, typesize: int, count: int) -> None:
    out = pointer(target, np.uint8)
    for i in range(count):
        for plane in range(typesize):
            out[i * typesize + plane] = byte_at(planes + plane * count + i)


@compiled
def _unshuffle_bytes(target: int, planes: int, typesize: int, count: int) -> None:
    if typesize == 2:  # with a constant width, the loop is vectorised
        _interleave(target, planes, 2, count)
    elif typesize == 4:
        _interleave(target, planes, 4, count)
    else:
        _interleave(target, planes, typesize, count)


@compiled
def _bits_to_planes(target: int, rows: int, typesize: int, count: int) -> None:
    """From one row per bit to one plane per byte, by transposing 8 x 8 bits at a time."""
    row_bytes = count // 8
    for plane in range(typesize):
        out, first_row = pointer(target + plane * count, np.int64), rows + plane * count
        for i in range(row_bytes):
            x = 0
            for bit in range(8):
                x |= byte_at(first_row + bit * row_bytes + i) << 8 * bit
            t = (x ^ x >> 7) & 0x00AA00AA00AA00AA
            x ^= t ^ t << 7
            t = (x ^ x >> 14) & 0x0000CCCC0000CCCC
            x ^= t ^ t << 14
            t = (x ^ x >> 28) & 0x00000000F0F0F0F0
            out[i] = x ^ t ^ t << 28


@compiled
def _unshuffle(block: int, nbytes: int, source: Source, spare: int) -> None:
    """In place. Bytes past the last whole element were not shuffled."""
    typesize = source.typesize
    count = nbytes // typesize
    if source.shuffle == Shuffle.BYTE:
        copy_bytes(spare, block, count * typesize)
    elif count % 8 == 0:  # blosc leaves other blocks as they are
        _bits_to_planes(spare, block, typesize, count)
    else:
        return
    _unshuffle_bytes(block, spare, typesize, count)


@lean
def decode_chunk(
    work: Work, source: Source, staged: int, scratch: int, library: CodecLibrary, zstd: int
) -> int:
    """Returns a Fault, or 0. A shuffled chunk needs a block more of `scratch` than it fills."""
    decoded = scratch - source.decoded_start
    for row in range(source.first_stream, source.first_stream + source.n_streams):
        stream = work.streams[row]
        start, target = staged + stream.source, decoded + stream.target
        stored, expected = stream.source_bytes, stream.target_bytes
        if stream.codec == Codec.ZSTD:
            size = call_c(library.zstd_decompress, (zstd, target, expected, start, stored))
            if size == _ZSTD_CHECKSUM_WRONG:
                return Fault.CHECKSUM.value
            if size == _ZSTD_TARGET_TOO_SMALL:
                return Fault.SIZE.value
        elif stream.codec == Codec.LZ4:
            size = as_int(
                np.int32(call_c(library.lz4_decompress, (start, target, stored, expected)))
            )
        else:
            copy_bytes(target, start, expected)
            size = expected
        if size != expected:
            return Fault.STREAM.value if size < 0 else Fault.SIZE.value

    if source.shuffle != Shuffle.NONE:
        for block in range(source.first_block, source.stop_block):
            offset = work.blocks[source.block_base + block]
            if offset >= 0:
                nbytes = min(source.block_bytes, source.nbytes - block * source.block_bytes)
                _unshuffle(decoded + offset, nbytes, source, scratch + source.decoded_bytes)
    return 0
