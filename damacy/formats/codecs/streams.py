"""bz2 and lzma, which state no size up front.

numcodecs' wrappers would inflate without bound, so the standard library's decoders, which they
wrap, are driven here with a limit.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Protocol

import numpy as np

from damacy.errors import DecodeError
from damacy.formats.codecs.base import ChunkSpec
from damacy.formats.codecs.compressors import Compressor
from damacy.formats.fields import shorten
from damacy.formats.limits import MAX_INTERMEDIATE_BYTES
from damacy.formats.metadata import Bytes

_MAX_FEED_BYTES = 4 * 2**20
# A decoder copies the input left over at the end of its stream. With many short streams, large
# feeds would take quadratic time.
_RESTART_FEED_BYTES = 1024


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: memoryview, /, max_length: int) -> bytes: ...


class StreamCodec(Compressor):
    magic: bytes  # starts each further stream

    @abstractmethod
    def start(self) -> Decompressor: ...

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        limit = self.decoded.nbytes
        target = np.empty(limit, np.uint8) if out is None else out
        source = data.data
        position = filled = 0
        stream, feed_bytes = self.start(), _MAX_FEED_BYTES
        while True:
            feed = source[position : position + feed_bytes]
            if not feed:
                raise ValueError("it is truncated")
            piece = stream.decompress(feed, max_length=limit - filled + 1)
            if filled + len(piece) > limit:
                raise ValueError(f"it holds more than the {limit} bytes that the metadata implies")
            target.data[filled : filled + len(piece)] = piece
            filled += len(piece)
            position += len(feed) - len(stream.unused_data)
            if not stream.eof:
                feed_bytes = min(2 * feed_bytes, _MAX_FEED_BYTES)
            elif source[position : position + len(self.magic)] == self.magic:
                stream, feed_bytes = self.start(), _RESTART_FEED_BYTES
            else:
                return target if filled == limit else target[:filled]


class Bz2(StreamCodec):
    magic = b"BZh"

    def start(self) -> Decompressor:
        import bz2  # Python can be built without it

        return bz2.BZ2Decompressor()


class Lzma(StreamCodec):
    magic = b"\xfd7zXZ\x00"

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        self._format = configuration.get("format", 1)
        self._filters = configuration.get("filters")
        try:
            self.start()
        except Exception as error:
            raise DecodeError(f"codec 'lzma' cannot be set up: {shorten(str(error))}") from error

    def start(self) -> Decompressor:
        import lzma  # Python can be built without it

        if self._format == lzma.FORMAT_RAW:
            return lzma.LZMADecompressor(self._format, filters=self._filters)
        return lzma.LZMADecompressor(self._format, memlimit=MAX_INTERMEDIATE_BYTES)
