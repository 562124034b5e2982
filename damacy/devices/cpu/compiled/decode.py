"""Decompresses and unshuffles one chunk, into memory that stays in the thread's cache."""

import cython
from cython import address as ref
from cython import cfunc, declare, nogil, pointer, struct, void
from cython.cimports.damacy.agent.arrays import call_c, call_c_int, copy_bytes, i64, round_up
from cython.cimports.damacy.formats.codec_library import CodecLibrary
from cython.cimports.damacy.plan.tables import (
    Axis,
    Codec,
    Fault,
    Placement,
    Shuffle,
    Source,
    Stream,
)

if not cython.compiled:
    from .unshuffle import unshuffle_bits, unshuffle_bytes


Work = struct(
    sources=pointer[Source],
    blocks=pointer[i64],
    placements=pointer[Placement],
    axes=pointer[Axis],
    streams=pointer[Stream],
)
_ZSTD_CHECKSUM_WRONG = declare(i64, -22)
_ZSTD_TARGET_TOO_SMALL = declare(i64, -70)


@cfunc
@nogil
def _unshuffle(block: i64, nbytes: i64, source: pointer[Source], spare: i64) -> void:
    """In place. Bytes past the last whole element were not shuffled."""
    typesize = source.typesize
    count = nbytes // typesize
    copy_bytes(spare, block, count * typesize)
    if source.shuffle == Shuffle.BYTE:
        unshuffle_bytes(block, spare, typesize, count)
    elif count % 8 == 0:  # blosc leaves other blocks as they are
        unshuffle_bits(block, spare, typesize, count)


@cfunc
@nogil
def decode_chunk(
    work: pointer[Work],
    source: pointer[Source],
    scratch: i64,
    library: pointer[CodecLibrary],
    zstd: i64,
) -> i64:
    """Returns a Fault, or 0. `scratch` has room for the decoded bytes twice."""
    decoded, spare = scratch - source.decoded_start, scratch + round_up(source.decoded_bytes, 8)
    for row in range(source.first_stream, source.first_stream + source.n_streams):
        stream = ref(work.streams[row])
        start, target = stream.source, decoded + stream.target
        stored, expected = stream.source_bytes, stream.target_bytes
        if stream.codec == Codec.ZSTD:
            # Whole, however little the crops need: damage often shows only at the end.
            size = call_c(library.zstd_decompress, zstd, target, expected, start, stored)
            if size == _ZSTD_CHECKSUM_WRONG:
                return Fault.CHECKSUM
            if size == _ZSTD_TARGET_TOO_SMALL:
                return Fault.SIZE
        elif stream.codec == Codec.LZ4:
            size = call_c_int(library.lz4_decompress, start, target, stored, expected)
        else:
            copy_bytes(target, start, expected)
            size = expected
        if size != expected:
            return Fault.STREAM if size < 0 else Fault.SIZE

    if source.shuffle != Shuffle.NONE:
        for block in range(source.first_block, source.stop_block):
            offset = work.blocks[source.block_base + block]
            if offset >= 0:
                nbytes = min(source.block_bytes, source.nbytes - block * source.block_bytes)
                _unshuffle(decoded + offset, nbytes, source, spare)
    return 0
