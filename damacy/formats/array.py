"""Parses array metadata: version 2's .zarray and version 3's zarr.json."""

from __future__ import annotations

import math
from typing import Any

from damacy.errors import DecodeError
from damacy.formats.codecs.base import ChunkSpec, HostCodec
from damacy.formats.codecs.resolve import resolve_v2, resolve_v3
from damacy.formats.data_type import parse_data_type, parse_typestr
from damacy.formats.document import is_group
from damacy.formats.encoding import file_layout
from damacy.formats.fields import (
    may_be_ignored,
    optional,
    parse_choice,
    parse_chunk_shape,
    parse_extension,
    parse_shape,
    quote,
    required,
)
from damacy.formats.fill_value import parse_fill_value
from damacy.formats.limits import MAX_EXTENT
from damacy.formats.metadata import ArrayMetadata, KeyEncoding, Shape

_SEPARATORS = ("/", ".")
_KEY_ENCODINGS = {"default": KeyEncoding("c", "/"), "v2": KeyEncoding("", ".")}
_V3_FIELDS = {
    "attributes",
    "chunk_grid",
    "chunk_key_encoding",
    "codecs",
    "data_type",
    "dimension_names",
    "fill_value",
    "node_type",
    "shape",
    "storage_transformers",
    "zarr_format",
}


def parse_array(document: dict[str, Any]) -> ArrayMetadata:
    zarr_format = required(document, "zarr_format")
    if zarr_format not in (2, 3):
        raise DecodeError(f"zarr_format must be 2 or 3, not {quote(zarr_format)}")
    if is_group(document):
        raise DecodeError("the metadata describes a group; name one of the arrays in it")
    return _parse_v2(document) if zarr_format == 2 else _parse_v3(document)


def _parse_v2(document: dict[str, Any]) -> ArrayMetadata:
    shape = parse_shape(required(document, "shape"))
    dtype, big_endian = parse_typestr(required(document, "dtype"))
    file = ChunkSpec.of(
        parse_chunk_shape(required(document, "chunks"), "chunks", shape),
        parse_fill_value(optional(document, "fill_value"), dtype),
    )
    separator = parse_choice(
        optional(document, "dimension_separator") or ".", "dimension_separator", _SEPARATORS
    )
    codecs = resolve_v2(
        file,
        order=parse_choice(required(document, "order"), "order", ("C", "F")),
        big_endian=big_endian,
        filters=optional(document, "filters"),
        compressor=optional(document, "compressor"),
    )
    return _describe(2, shape, file, KeyEncoding("", separator), codecs)


def _parse_v3(document: dict[str, Any]) -> ArrayMetadata:
    parse_choice(document.get("node_type", "array"), "node_type", ("array",))
    _refuse_extensions(document)
    shape = parse_shape(required(document, "shape"))
    dtype = parse_data_type(required(document, "data_type"))
    file = ChunkSpec.of(
        _parse_chunk_grid(required(document, "chunk_grid"), shape),
        parse_fill_value(optional(document, "fill_value"), dtype),
    )
    key_encoding = _parse_key_encoding(required(document, "chunk_key_encoding"))
    return _describe(3, shape, file, key_encoding, resolve_v3(required(document, "codecs"), file))


def _describe(
    zarr_format: int,
    shape: Shape,
    file: ChunkSpec,
    key_encoding: KeyEncoding,
    codecs: list[HostCodec],
) -> ArrayMetadata:
    # An empty axis counts as one file, so that the grid's strides are bounded too.
    grid = [max(1, -(-whole // part)) for whole, part in zip(shape, file.shape, strict=True)]
    if math.prod(grid) > MAX_EXTENT:
        raise DecodeError(
            f"shape {quote(shape)} in parts of {quote(file.shape)} makes 2**62 files or more, "
            "which is over the limit; use larger chunks or shards"
        )
    chunk_shape, shard_index, encoding = file_layout(codecs, file)
    return ArrayMetadata(
        zarr_format=zarr_format,
        shape=shape,
        dtype=file.dtype,
        fill_value=file.fill_value,
        file_shape=file.shape,
        chunk_shape=chunk_shape,
        key_encoding=key_encoding,
        shard_index=shard_index,
        encoding=encoding,
    )


def _refuse_extensions(document: dict[str, Any]) -> None:
    for field, value in document.items():
        extensions = value if isinstance(value, list) and value else [value]
        if field not in _V3_FIELDS and not all(map(may_be_ignored, extensions)):
            raise DecodeError(
                f"the metadata field {quote(field)} is not supported; if readers can do without "
                'it, move it into "attributes" or mark it "must_understand": false'
            )
    transformers = document.get("storage_transformers") or []
    for entry in transformers if isinstance(transformers, list) else [transformers]:
        transformer = parse_extension(entry, "storage_transformers")
        if transformer.must_understand:
            raise DecodeError(
                f"{quote(transformer.name)} in storage_transformers is not supported; rewrite the "
                "array without it"
            )


def _parse_chunk_grid(value: object, shape: Shape) -> Shape:
    grid = parse_extension(value, "chunk_grid")
    if grid.name != "regular":
        raise DecodeError(
            f"chunk_grid {quote(grid.name)} is not supported; rewrite the array with a regular one"
        )
    chunk_shape = required(grid.configuration, "chunk_shape", "chunk_grid")
    return parse_chunk_shape(chunk_shape, "chunk_grid's chunk_shape", shape)


def _parse_key_encoding(value: object) -> KeyEncoding:
    encoding = parse_extension(value, "chunk_key_encoding")
    usual = _KEY_ENCODINGS[parse_choice(encoding.name, "chunk_key_encoding", (*_KEY_ENCODINGS,))]
    separator = encoding.configuration.get("separator", usual.separator)
    return KeyEncoding(
        usual.prefix, parse_choice(separator, "chunk_key_encoding's separator", _SEPARATORS)
    )
