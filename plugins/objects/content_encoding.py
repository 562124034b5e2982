"""Undoes the `Content-Encoding` with which a server sends a document."""

from __future__ import annotations

import contextlib
import gzip
import io
import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from damacy.plugins.objects.faults import FaultKind, RequestFault


def compressions(header: str) -> list[str]:
    """In the order applied. Uploaders also leave labels here that mean none, such as "utf-8"."""
    return [name for each in header.lower().split(",") if (name := each.strip()) in _CODECS]


def decoded(content: bytes, header: str, max_bytes: int) -> bytes:
    for name in reversed(compressions(header)):
        content = _decompressed(content, name, max_bytes)
    return content


def _decompressed(content: bytes, name: str, max_bytes: int) -> bytes:
    for decompress in _CODECS[name]:
        with contextlib.suppress(ValueError, OSError, EOFError, zlib.error):
            if len(result := decompress(content, max_bytes + 1)) <= max_bytes:
                return result
    if content.lstrip().startswith(b"{"):  # a copy that kept the label, and not the compression
        return content
    raise RequestFault(
        FaultKind.REFUSED,
        f"it is sent with Content-Encoding: {name}, but is damaged or holds over {max_bytes} bytes;"
        " upload it again, without that encoding",
    )


def _gunzip(content: bytes, limit: int) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(content)).read(limit)


def _inflate(window_bits: int, content: bytes, limit: int) -> bytes:
    stream = zlib.decompressobj(window_bits)
    result = stream.decompress(content, limit)
    if not stream.eof:
        raise EOFError
    return result


def _unzstd(content: bytes, limit: int) -> bytes:
    import zstandard

    reader = zstandard.ZstdDecompressor().stream_reader(content, read_across_frames=True)
    try:
        return reader.read(limit)
    except zstandard.ZstdError as error:
        raise ValueError from error


def _unbrotli(content: bytes, limit: int) -> bytes:
    try:
        import cramjam
    except ImportError:
        raise RequestFault(
            FaultKind.REFUSED,
            "it is sent with Content-Encoding: br, which needs a missing package:"
            " pip install cramjam",
        ) from None
    buffer = np.empty(limit, np.uint8)
    try:
        return buffer[: cramjam.brotli.decompress_into(content, buffer.data)].tobytes()
    except cramjam.DecompressionError as error:
        raise ValueError from error


# Each gives at most `limit` bytes. Servers differ in whether "deflate" has zlib's header.
_CODECS: dict[str, tuple[Callable[[bytes, int], bytes], ...]] = {
    "gzip": (_gunzip,),
    "x-gzip": (_gunzip,),
    "deflate": (partial(_inflate, zlib.MAX_WBITS), partial(_inflate, -zlib.MAX_WBITS)),
    "br": (_unbrotli,),
    "zstd": (_unzstd,),
}
