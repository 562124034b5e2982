"""From the codecs that metadata names to their decoders, in the order of encoding."""

from __future__ import annotations

from functools import partial
from typing import Any

from damacy.errors import DecodeError
from damacy.formats.codecs.base import (
    ChunkSpec,
    CodecKind,
    HostCodec,
    IdentityCodec,
    missing_package,
)
from damacy.formats.codecs.checksums import ChecksumCodec, Crc32c
from damacy.formats.codecs.compressors import Blosc, Lz4
from damacy.formats.codecs.deflate import Gzip, Zlib
from damacy.formats.codecs.filters import (
    TYPE_FIELDS,
    Base64,
    ElementFilter,
    PackBits,
    parse_filter_type,
)
from damacy.formats.codecs.foreign import ForeignCodec, is_numcodec
from damacy.formats.codecs.numeric import Pcodec, Zfpy
from damacy.formats.codecs.reordering import Endian, ShuffleCodec, Transpose
from damacy.formats.codecs.sharding import Sharding
from damacy.formats.codecs.streams import Bz2, Lzma
from damacy.formats.codecs.unsafe import refuse_unsafe
from damacy.formats.codecs.zstd import Zstd
from damacy.formats.fields import Extension, parse_extension, quote
from damacy.formats.limits import MAX_CHAIN_LENGTH, MAX_SHARD_NESTING

# By numcodecs' ids. Version 3 puts "numcodecs." before them.
_NUMCODECS: dict[str, type[HostCodec]] = {
    **dict.fromkeys(TYPE_FIELDS, ElementFilter),
    **dict.fromkeys(("adler32", "crc32", "fletcher32", "jenkins_lookup3"), ChecksumCodec),
    "base64": Base64,
    "bitround": IdentityCodec,
    "blosc": Blosc,
    "bz2": Bz2,
    "crc32c": Crc32c,
    "gzip": Gzip,
    "lz4": Lz4,
    "lzma": Lzma,
    "packbits": PackBits,
    "pcodec": Pcodec,
    "shuffle": ShuffleCodec,
    "zfpy": Zfpy,
    "zlib": Zlib,
    "zstd": Zstd,
}
# Other bare names are left out on purpose: version 3's "packbits", say, is not numcodecs'.
_V3_CODECS: dict[str, type[HostCodec]] = {
    **{name: _NUMCODECS[name] for name in ("bitround", "blosc", "crc32c", "gzip", "zstd")},
    **{name: _NUMCODECS[name] for name in ("bz2", "zlib")},  # as zarrs has written them
    "bytes": Endian,
    "endian": Endian,  # its name in a draft of the specification
    "transpose": Transpose,
}
_NUMCODECS_PREFIX = "numcodecs."
# By the start of a codec's name.
_PACKAGES = {
    "cast_value": "--upgrade zarr cast-value-rs",
    "imagecodecs_": "imagecodecs-{registry}",
    "scale_offset": "--upgrade zarr",
    "wavpack": "wavpack-numcodecs",
}


def resolve_v2(
    chunk: ChunkSpec, *, order: str, big_endian: bool, filters: object, compressor: object
) -> list[HostCodec]:
    """Filters and compressors alike work on the bytes of the chunk in its stored order."""
    entries = [("filters", entry) for entry in _as_chain(filters or [], "filters")]
    if compressor is not None:
        entries.append(("compressor", compressor))
    transpose = Transpose("transpose", {"order": order}, chunk)
    endian = Endian("bytes", {"endian": "big" if big_endian else "little"}, transpose.encoded)
    codecs: list[HostCodec] = [transpose, endian]
    for field, entry in entries:
        if isinstance(entry, str):
            entry = {"id": entry}
        if not isinstance(entry, dict) or not isinstance(name := entry.get("id"), str):
            raise DecodeError(f"a codec in {field} must be an object with an id: {quote(entry)}")
        refuse_unsafe(Extension(name, entry))
        if name not in _NUMCODECS and not is_numcodec(name):
            raise _unknown(name, "numcodecs")
        if name == "shuffle" and entry.get("elementsize") == 0 and chunk.dtype.itemsize > 1:
            raise DecodeError(
                "codec 'shuffle' has an elementsize of 0, and nothing shows who wrote it; set it"
                f" to {chunk.dtype.itemsize} if netCDF-C did, or to 1 if zarr-python did"
            )
        codecs.append(_NUMCODECS.get(name, ForeignCodec)(name, entry, codecs[-1].encoded))
    return codecs


def resolve_v3(entries: object, chunk: ChunkSpec, depth: int = 0) -> list[HostCodec]:
    codecs: list[HostCodec] = []
    is_array = True
    for entry in _as_chain(entries, "codecs"):
        extension = parse_extension(entry, "codecs")
        codec = _build_v3(extension, chunk, depth)
        if codec is None:
            if extension.must_understand:
                raise _unknown(extension.name, "zarr")
            continue
        if is_array == (codec.kind is CodecKind.BYTES_TO_BYTES):
            raise DecodeError(
                f"codec {quote(extension.name)} is out of place: codecs lists those for arrays, "
                "then one such as 'bytes' that turns an array into bytes, then those for bytes"
            )
        codecs.append(codec)
        chunk, is_array = codec.encoded, codec.kind is CodecKind.ARRAY_TO_ARRAY
    if is_array:
        raise DecodeError("codecs lacks one, such as 'bytes', that turns an array into bytes")
    return codecs


def _build_v3(extension: Extension, chunk: ChunkSpec, depth: int) -> HostCodec | None:
    name, configuration = extension.name, extension.configuration
    if name == "sharding_indexed":
        if depth >= MAX_SHARD_NESTING:
            raise DecodeError(f"sharding_indexed is nested deeper than {MAX_SHARD_NESTING} levels")
        return Sharding(configuration, chunk, partial(resolve_v3, depth=depth + 1))
    refuse_unsafe(extension)
    if name in _V3_CODECS:
        return _V3_CODECS[name](name, configuration, chunk)
    codec_id = name.removeprefix(_NUMCODECS_PREFIX)
    if codec_id != name and codec_id in _NUMCODECS:
        return _NUMCODECS[codec_id](codec_id, _complete(codec_id, configuration, chunk), chunk)

    from damacy.formats.codecs.zarr_registry import registered_codec

    codec = registered_codec(extension, chunk)
    if codec is None and codec_id != name and is_numcodec(codec_id):
        return ForeignCodec(codec_id, configuration, chunk)
    return codec


def _complete(codec_id: str, configuration: dict[str, Any], chunk: ChunkSpec) -> dict[str, Any]:
    """In version 3 a numcodecs codec takes its default type from the array.

    The byte order is for the `bytes` codec to say.
    """
    configuration = {key: value for key, value in configuration.items() if value is not None}
    if codec_id == "shuffle":
        configuration.setdefault("elementsize", chunk.dtype.itemsize)
    if fields := TYPE_FIELDS.get(codec_id):
        configuration.setdefault(fields[0], chunk.dtype.name)
        for field in configuration.keys() & fields:
            configuration[field] = parse_filter_type(configuration[field], codec_id).name
    return configuration


def _as_chain(value: object, field: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise DecodeError(f"{field} must be a list, not {quote(value)}")
    if len(value) > MAX_CHAIN_LENGTH:
        raise DecodeError(
            f"{field} lists {len(value)} codecs, over the limit of {MAX_CHAIN_LENGTH}"
        )
    return list(value)


def _unknown(name: str, registry: str) -> DecodeError:
    for start, package in _PACKAGES.items():
        if name.startswith(start):
            return missing_package(name, package.format(registry=registry))
    return DecodeError(
        f"codec {quote(name)} is not known; install the package that provides it, and register it "
        f"with {registry} if installing does not"
    )
