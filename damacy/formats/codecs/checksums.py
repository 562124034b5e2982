"""Codecs that add a checksum of 4 bytes."""

from __future__ import annotations

from typing import Any

import google_crc32c

from damacy.errors import DecodeError
from damacy.formats.codecs.base import ChunkSpec, HostCodec, as_bytes
from damacy.formats.codecs.foreign import build_numcodec
from damacy.formats.fields import parse_choice
from damacy.formats.metadata import Bytes

_CHECKSUM_BYTES = 4


class Crc32c(HostCodec):
    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        self.encoded = decoded.resized(decoded.nbytes + _CHECKSUM_BYTES)
        location = parse_choice(
            configuration.get("location") or "end",
            "the location of codec 'crc32c'",
            ("start", "end"),
        )
        self.at_start = location == "start"

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        _check_length(data)
        if self.at_start:
            checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        else:
            payload, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        stored = int.from_bytes(checksum.data, "little")
        computed = google_crc32c.value(payload)
        if stored != computed:
            raise DecodeError(f"crc32c mismatch: stored {stored:#010x}, computed {computed:#010x}")
        return payload


class ChecksumCodec(HostCodec):
    """numcodecs' other checksums."""

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        self.encoded = decoded.resized(decoded.nbytes + _CHECKSUM_BYTES)
        self._codec = build_numcodec(name, configuration)

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        _check_length(data)  # fletcher32 reads out of bounds otherwise
        return as_bytes(self._codec.decode(data))


def _check_length(data: Bytes) -> None:
    if data.size <= _CHECKSUM_BYTES:
        raise ValueError(f"it is truncated to {data.size} bytes")
