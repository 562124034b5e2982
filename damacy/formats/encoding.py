"""Splits a codec chain into what the planner, the devices and the host decoder each undo."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from damacy.formats.codecs.base import ChunkSpec, HostCodec
from damacy.formats.codecs.chain import Chain
from damacy.formats.codecs.checksums import Crc32c
from damacy.formats.codecs.compressors import Blosc, Compressor
from damacy.formats.codecs.reordering import Endian, ShuffleCodec, Transpose
from damacy.formats.codecs.sharding import Sharding
from damacy.formats.metadata import ChunkEncoding, Compression, Shape
from damacy.formats.shard_index import ShardIndexFormat

_MAX_NATIVE_SHUFFLE = 255  # as in blosc, whose unshuffle the devices have

C = TypeVar("C", bound=HostCodec)


def file_layout(
    codecs: list[HostCodec], file: ChunkSpec
) -> tuple[Shape, ShardIndexFormat | None, ChunkEncoding]:
    """The chunk shape, shard index and chunk encoding of files that `codecs` have written."""
    rest = [codec for codec in codecs if not codec.is_identity]
    axis_order = _take_transposes(rest, tuple(range(len(file.shape))))
    if len(rest) != 1 or not isinstance(shard := rest[0], Sharding):
        return file.shape, None, _chunk_encoding(rest, file, axis_order)
    chunk_shape = tuple(shard.chunk.shape[axis_order.index(axis)] for axis in sorted(axis_order))
    encoding = _chunk_encoding(list(shard.chain.codecs), shard.chunk, axis_order)
    return chunk_shape, replace(shard.index, axis_order=axis_order), encoding


def _chunk_encoding(rest: list[HostCodec], chunk: ChunkSpec, axis_order: Shape) -> ChunkEncoding:
    axis_order = _take_transposes(rest, axis_order)
    big_endian = _take(rest, Endian) is not None
    chain = Chain(rest, chunk)
    steps = [codec.description for codec in rest] or ["raw"]
    if big_endian:
        steps.insert(0, "big-endian")
    if list(axis_order) != sorted(axis_order):
        steps.insert(0, "transpose")
    general = ChunkEncoding(
        axis_order=axis_order,
        big_endian=big_endian,
        shuffle_bytes=0,
        compression=Compression.OTHER,
        blosc_compressor="",
        crc32c=False,
        description=" + ".join(steps),
        decode=chain.decode,
    )

    shuffle = _take(rest, ShuffleCodec)
    compressor = _take(rest, Compressor)  # type: ignore[type-abstract]
    checksum = _take(rest, Crc32c)
    shuffle_bytes = shuffle.element_size if shuffle else 0
    compression = compressor.compression if compressor else Compression.NONE
    if (
        rest
        or shuffle_bytes > _MAX_NATIVE_SHUFFLE
        or compression is Compression.OTHER
        or (checksum and checksum.at_start)
    ):
        return general
    return replace(
        general,
        shuffle_bytes=shuffle_bytes,
        compression=compression,
        blosc_compressor=compressor.cname if isinstance(compressor, Blosc) else "",
        crc32c=checksum is not None,
    )


def _take(codecs: list[HostCodec], kind: type[C]) -> C | None:
    """Remove and return the first codec, if it is of that kind."""
    if not codecs or not isinstance(first := codecs[0], kind):
        return None
    del codecs[0]
    return first


def _take_transposes(codecs: list[HostCodec], axis_order: Shape) -> Shape:
    while transpose := _take(codecs, Transpose):
        axis_order = tuple(axis_order[axis] for axis in transpose.order)
    return axis_order
