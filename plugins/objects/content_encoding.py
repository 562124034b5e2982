"""Undoes the `Content-Encoding` with which a server sends a document."""

from __future__ import annotations

import contextlib
from typing import Any

import cramjam
import numpy as np

from damacy.plugins.objects.faults import FaultKind, RequestFault

# Servers differ in whether "deflate" has zlib's header.
_CODECS: dict[str, tuple[Any, ...]] = {
    "gzip": (cramjam.gzip,),
    "x-gzip": (cramjam.gzip,),
    "deflate": (cramjam.zlib, cramjam.deflate),
    "br": (cramjam.brotli,),
    "zstd": (cramjam.zstd,),
}


def compressions(header: str) -> list[str]:
    """In the order applied. Uploaders also leave labels here that mean none, such as "utf-8"."""
    return [name for each in header.lower().split(",") if (name := each.strip()) in _CODECS]


def decoded(content: bytes, header: str, max_bytes: int) -> bytes:
    for name in reversed(compressions(header)):
        content = _decompressed(content, name, max_bytes)
    return content


def _decompressed(content: bytes, name: str, max_bytes: int) -> bytes:
    buffer = np.empty(max_bytes, np.uint8)
    for codec in _CODECS[name]:
        with contextlib.suppress(cramjam.DecompressionError):
            return buffer[: codec.decompress_into(content, buffer)].tobytes()
    if content.lstrip().startswith(b"{"):  # a copy that kept the label, and not the compression
        return content
    raise RequestFault(
        FaultKind.REFUSED,
        f"it is sent with Content-Encoding: {name}, but is damaged or holds over {max_bytes} bytes;"
        " upload it again, without that encoding",
    )
