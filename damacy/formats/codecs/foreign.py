"""Codecs that other packages register with numcodecs.

Their results are checked, but only they can bound what they allocate on the way.
"""

from __future__ import annotations

from typing import Any

from numcodecs import registry

from damacy.errors import DamacyError, DecodeError
from damacy.formats.codecs.base import ChunkSpec, HostCodec, as_bytes
from damacy.formats.codecs.unsafe import refuse_unsafe_class
from damacy.formats.fields import quote, shorten
from damacy.formats.metadata import Bytes


class ForeignCodec(HostCodec):
    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(shorten(name, 40), configuration, decoded)
        self.encoded = unknown_encoding(decoded)
        self._codec = build_numcodec(name, configuration)

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        # A copy, since the codec may want `bytes`, or keep or change its input.
        return as_bytes(self._codec.decode(data.tobytes()))


def unknown_encoding(decoded: ChunkSpec) -> ChunkSpec:
    """Leaves room for a filter that widens bytes to 64-bit numbers."""
    return decoded.at_most(8 * decoded.nbytes + 2**16)


def is_numcodec(name: str) -> bool:
    return name in registry.codec_registry or name in registry.entries


def build_numcodec(name: str, configuration: dict[str, Any]) -> Any:
    try:
        codec_class = registry.codec_registry.get(name) or registry.entries[name].load()
        refuse_unsafe_class(name, codec_class)
        return codec_class.from_config({k: v for k, v in configuration.items() if k != "id"})
    except DamacyError:
        raise
    except Exception as error:
        raise setup_error(name, error) from error


def setup_error(name: str, error: Exception) -> DecodeError:
    return DecodeError(f"codec {quote(name)} cannot be set up: {shorten(str(error))}")
