"""Decompresses and unshuffles one chunk, a block at a time."""

import cython
from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil, pointer, sizeof, struct, void
from cython.cimports.damacy.agent.arrays import byte_at, call_c, call_c_int, copy_bytes, i64, u8
from cython.cimports.damacy.formats.codec_library import DEFLATE_NO_ROOM, GZIP_MAGIC, CodecLibrary
from cython.cimports.damacy.plan.tables import (
    Axis,
    Codec,
    Fault,
    Placement,
    Shuffle,
    Source,
    Stream,
)
from cython.cimports.libc.string import memset

if not cython.compiled:
    from .snappy import decode_snappy
    from .unshuffle import unshuffle_bits, unshuffle_bytes


Work = struct(
    sources=pointer[Source],
    blocks=pointer[i64],
    placements=pointer[Placement],
    axes=pointer[Axis],
    streams=pointer[Stream],
)
# One thread's: the libraries' functions, and the addresses of their states.
Codecs = struct(library=CodecLibrary, zstd=i64, deflate=i64)
_ZSTD_CHECKSUM_WRONG = declare(i64, -22)
_ZSTD_DICTIONARY_WRONG = declare(i64, -32)
_ZSTD_TARGET_TOO_SMALL = declare(i64, -70)
_INFLATE_SLACK = declare(i64, 64)


@cfunc
@nogil
def open_codecs(codecs: pointer[Codecs]) -> bint:
    """False if there is no memory for them. They must be closed in either case."""
    zstd_create, deflate_create = codecs.library.zstd_create, codecs.library.deflate_create
    codecs.zstd = call_c(zstd_create, 0) if zstd_create else 0
    codecs.deflate = call_c(deflate_create, 0) if deflate_create else 0
    return (codecs.zstd != 0) == (zstd_create != 0) and (codecs.deflate != 0) == (
        deflate_create != 0
    )


@cfunc
@nogil
def close_codecs(codecs: pointer[Codecs]) -> void:
    if codecs.zstd:
        call_c(codecs.library.zstd_free, codecs.zstd)
    if codecs.deflate:
        call_c(codecs.library.deflate_free, codecs.deflate)


@cfunc
@nogil
def _inflate_members(
    codecs: pointer[Codecs],
    is_gzip: bint,
    start: i64,
    stored: i64,
    slack: i64,
    target: i64,
    room: i64,
) -> i64:
    """As `inflate` in formats/codecs/deflate.py. Returns a Fault, or 0.

    The `slack` bytes behind the stream may be read, but are no part of it.
    """
    function = codecs.library.gzip_decompress if is_gzip else codecs.library.zlib_decompress
    sizes = declare(i64[2])  # taken and given
    while True:
        sizes[1] = -1
        at = cast(i64, ref(sizes[0]))
        readable = stored + slack
        status = call_c_int(function, codecs.deflate, start, readable, target, room, at, at + 8)
        if status == DEFLATE_NO_ROOM:
            return Fault.SIZE
        if status:
            return Fault.CHECKSUM if sizes[1] >= 0 else Fault.STREAM
        if sizes[0] > stored:
            return Fault.STREAM
        start, stored = start + sizes[0], stored - sizes[0]
        target, room = target + sizes[1], room - sizes[1]
        if not (is_gzip and stored >= 2 and byte_at(start) | byte_at(start + 1) << 8 == GZIP_MAGIC):
            return Fault.SIZE if room else 0


@cfunc
@nogil
def _inflate(
    codecs: pointer[Codecs], is_gzip: bint, start: i64, stored: i64, target: i64, room: i64
) -> i64:
    """Returns a Fault, or 0.

    Near the end of its input, libdeflate copies byte by byte. In labels, those last 25 bytes can
    stand for 25 KB. So a short stream is copied to where it has slack behind it.
    """
    copy = declare(u8[16384])
    if stored + _INFLATE_SLACK <= cast(i64, sizeof(copy)):
        copied = cast(i64, ref(copy[0]))
        copy_bytes(copied, start, stored)
        memset(ref(copy[stored]), 0, _INFLATE_SLACK)
        if not _inflate_members(codecs, is_gzip, copied, stored, _INFLATE_SLACK, target, room):
            return 0
    # After a fault too: with slack, a cut stream would look like other damage.
    return _inflate_members(codecs, is_gzip, start, stored, 0, target, room)


@cfunc
@nogil
def _decode_stream(
    codecs: pointer[Codecs], stream: pointer[Stream], start: i64, target: i64
) -> i64:
    """Whole, however little the crops need: damage often shows only at the end.

    Returns a Fault, or 0.
    """
    library, stored, expected = ref(codecs.library), stream.source_bytes, stream.target_bytes
    size: i64 = expected
    if stream.codec in (Codec.GZIP, Codec.ZLIB):
        return _inflate(codecs, stream.codec == Codec.GZIP, start, stored, target, expected)
    if stream.codec == Codec.ZSTD:
        size = call_c(library.zstd_decompress, codecs.zstd, target, expected, start, stored)
        if size == _ZSTD_CHECKSUM_WRONG:
            return Fault.CHECKSUM
        if size == _ZSTD_DICTIONARY_WRONG:
            return Fault.DICTIONARY
        if size == _ZSTD_TARGET_TOO_SMALL:
            return Fault.SIZE
    elif stream.codec == Codec.LZ4:
        size = call_c_int(library.lz4_decompress, start, target, stored, expected)
    elif stream.codec == Codec.BLOSCLZ:
        size = call_c_int(library.blosclz_decompress, start, stored, target, expected) or -1
    elif stream.codec == Codec.SNAPPY:
        size = decode_snappy(start, stored, target, expected)
    else:
        copy_bytes(target, start, expected)
    if size == expected:
        return 0
    return Fault.STREAM if size < 0 else Fault.SIZE


@cfunc
@nogil
def _unshuffle(target: i64, block: i64, nbytes: i64, source: pointer[Source]) -> void:
    """Bytes past the last whole element were not shuffled."""
    count = nbytes // source.typesize
    whole = count * source.typesize
    if source.shuffle == Shuffle.BYTE:
        unshuffle_bytes(target, block, source.typesize, count)
    else:
        unshuffle_bits(target, block, source.typesize, count)
    copy_bytes(target + whole, block + whole, nbytes - whole)


@cfunc
@nogil
def decode_chunk(
    work: pointer[Work],
    source: pointer[Source],
    codecs: pointer[Codecs],
    out: i64,
    with_gaps: bint,
    spare: i64,
) -> i64:
    """Decode the blocks that crops touch to `out`: side by side, or as they lie in the chunk.

    `spare` has room for a block, if they are shuffled. Returns a Fault, or 0.
    """
    row, stop = source.first_stream, source.first_stream + source.n_streams
    for block in range(source.first_block, source.stop_block):
        offset = work.blocks[source.block_base + block]
        if offset < 0:
            continue
        nbytes = min(source.block_bytes, source.nbytes - block * source.block_bytes)
        target = out + (block * source.block_bytes if with_gaps else offset - source.decoded_start)
        is_shuffled: bint = source.shuffle == Shuffle.BYTE
        if source.shuffle == Shuffle.BIT:  # blosc leaves other blocks as they are
            is_shuffled = nbytes // source.typesize % 8 == 0
        decoded = spare if is_shuffled else target
        while row < stop and work.streams[row].target < offset + nbytes:
            stream = ref(work.streams[row])
            at = decoded + stream.target - offset
            fault = _decode_stream(codecs, stream, stream.source, at)
            if fault:
                return fault
            row += 1
        if is_shuffled:
            _unshuffle(target, spare, nbytes, source)
    return 0
