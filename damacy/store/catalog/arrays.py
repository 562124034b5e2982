"""An array's metadata, in the form that the planner takes."""

from __future__ import annotations

import math

import numpy as np

from damacy.agent import Blob
from damacy.dtype import Dtype
from damacy.formats.codec_library import codec_library
from damacy.formats.metadata import ArrayMetadata, Compression, Shape
from damacy.plan.tables import ARRAY, Codec
from damacy.store.kinds.interface import Store

_CODECS = {
    Compression.NONE: Codec.COPY,
    Compression.ZSTD: Codec.ZSTD,
    Compression.LZ4: Codec.LZ4,
    Compression.GZIP: Codec.GZIP,
    Compression.ZLIB: Codec.ZLIB,
}
_BLOSC_CODECS = {
    "zstd": Codec.ZSTD,
    "lz4": Codec.LZ4,
    "lz4hc": Codec.LZ4,
    "zlib": Codec.ZLIB,
    "blosclz": Codec.BLOSCLZ,
    "snappy": Codec.SNAPPY,
}


def chunk_bytes(metadata: ArrayMetadata) -> int:
    return math.prod(metadata.chunk_shape) * metadata.dtype.itemsize


def storage_format(metadata: ArrayMetadata) -> tuple[object, ...]:
    """All but the shape that decides which voxels a file's bytes stand for."""
    encoding, index = metadata.encoding, metadata.shard_index
    return (
        (metadata.dtype.str, metadata.fill_value.tobytes()),
        (metadata.file_shape, metadata.chunk_shape, metadata.key_encoding),
        (encoding.axis_order, encoding.big_endian, encoding.shuffle_bytes, encoding.description),
        index and (index.nbytes, index.at_start, index.axis_order),
    )


def stream_codec(metadata: ArrayMetadata) -> Codec | None:
    """The Codec of the array's streams, going by its metadata; None if it needs Python codecs."""
    encoding, library = metadata.encoding, codec_library()
    if encoding.crc32c and not library.crc32c_extend:
        return None
    if encoding.compression is Compression.BLOSC:
        codec = None if encoding.shuffle_bytes else _BLOSC_CODECS.get(encoding.blosc_compressor)
        needed = list(_BLOSC_CODECS.values())  # a chunk's header may name any
    else:
        codec = _CODECS.get(encoding.compression)
        needed = [codec] if codec else []
    return codec if all(map(library.decodes, needed)) else None


class ArrayEntry:
    nbytes = 4096  # about what the cache holds for one

    def __init__(
        self,
        uri: str,
        document: Blob,
        metadata: ArrayMetadata,
        request_bytes: int,
        direct: bool,
        read_in: int = 0,
    ) -> None:
        self.uri = uri
        self.named_as = uri  # by samples, which may leave out a snapshot or a top folder
        self.packed_in: Store | None = None  # unless each of its keys is a file or an object
        self.document = document  # that holds its metadata
        self._read_in: int | None = read_in  # a round, as changes.py counts them
        self.metadata = metadata
        self.dimension_names: object = None  # as its document has them
        self.direct = direct  # its backend reads into GPU memory
        self.dtype = Dtype.coerce(metadata.dtype)
        self.chunk_bytes = chunk_bytes(metadata)
        self.rank = len(metadata.shape)
        self.codec = stream_codec(metadata)
        self.is_blosc = metadata.encoding.compression is Compression.BLOSC
        has_parts = self.is_blosc or metadata.encoding.compression is Compression.NONE
        self.is_read_whole = not has_parts or self.chunk_bytes <= 2 * request_bytes  # each chunk
        self.keys_confirmed = False  # a file was found under the declared key encoding
        self.chunks_per_file = grid_of(metadata.file_shape, metadata.chunk_shape)
        self.file_grid = grid_of(metadata.shape, metadata.file_shape)

        encoding = metadata.encoding
        strides, stride = [0] * len(metadata.shape), metadata.dtype.itemsize
        for axis in reversed(encoding.axis_order):
            strides[axis] = stride
            stride *= metadata.chunk_shape[axis]
        rows = metadata.shape, metadata.chunk_shape, self.chunks_per_file, self.file_grid, strides
        self.geometry = np.array(rows, np.int64).tobytes()  # its rows are in plan/tables.py

        fill = np.array(metadata.fill_value, metadata.dtype).tobytes().ljust(8, b"\0")
        fields = {
            "dtype": self.dtype,
            "itemsize": metadata.dtype.itemsize,
            "big_endian": encoding.big_endian,
            "fill": int.from_bytes(fill, "little", signed=True),
            "chunk_bytes": self.chunk_bytes,
            "compression": encoding.compression,
            "shuffle_bytes": encoding.shuffle_bytes,
            "crc32c": encoding.crc32c,
            "codec": -1 if self.codec is None else self.codec,
            "request_bytes": request_bytes,
        }
        self.row = np.array([fields[name] for name in ARRAY.names or ()], np.int64).tobytes()

    def is_just_read(self, now: int) -> bool:
        """True once at most, in the round in which its metadata was read."""
        read_in, self._read_in = self._read_in, None
        return read_in == now

    def file_position(self, number: int) -> Shape:
        return _unravel(number, self.file_grid)

    def file_uri(self, number: int) -> str:
        return f"{self.uri}/{self.metadata.key_encoding.key(self.file_position(number))}"

    def name_chunk(self, file: int, row: int) -> str:
        if not self.metadata.shard_index:
            return f"chunk {self.file_uri(file)}"
        return f"chunk {_unravel(row, self.chunks_per_file)} of shard {self.file_uri(file)}"


def _unravel(number: int, grid: Shape) -> Shape:
    position = []
    for size in reversed(grid):
        number, index = divmod(number, size)
        position.append(index)
    return tuple(reversed(position))


def grid_of(whole: Shape, part: Shape) -> Shape:
    return tuple(-(-a // b) for a, b in zip(whole, part, strict=True))
