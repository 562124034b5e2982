"""Decompresses and unshuffles one chunk, into memory that stays in the thread's cache."""

from __future__ import annotations

import numpy as np

from damacy.agent.compiled import as_int, call_c, copy_bytes, inlined, lean, round_up
from damacy.codec_library import CodecLibrary
from damacy.cpu.unshuffle import unshuffle_bits, unshuffle_bytes
from damacy.plan.tables import Codec, Fault, Shuffle, Source, Work

_ZSTD_CHECKSUM_WRONG, _ZSTD_TARGET_TOO_SMALL = -22, -70


@inlined
def _unshuffle(block: int, nbytes: int, source: Source, spare: int) -> None:
    """In place. Bytes past the last whole element were not shuffled."""
    typesize = source.typesize
    count = nbytes // typesize
    copy_bytes(spare, block, count * typesize)
    if source.shuffle == Shuffle.BYTE:
        unshuffle_bytes(block, spare, typesize, count)
    elif count % 8 == 0:  # blosc leaves other blocks as they are
        unshuffle_bits(block, spare, typesize, count)


@lean
def decode_chunk(
    work: Work, source: Source, staged: int, scratch: int, library: CodecLibrary, zstd: int
) -> int:
    """Returns a Fault, or 0. `scratch` has room for the decoded bytes twice."""
    decoded, spare = scratch - source.decoded_start, scratch + round_up(source.decoded_bytes, 8)
    for row in range(source.first_stream, source.first_stream + source.n_streams):
        stream = work.streams[row]
        start, target = staged + stream.source, decoded + stream.target
        stored, expected = stream.source_bytes, stream.target_bytes
        if stream.codec == Codec.ZSTD:
            # Whole, however little the crops need: damage often shows only at the end.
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
                _unshuffle(decoded + offset, nbytes, source, spare)
    return 0
