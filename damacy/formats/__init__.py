"""The Zarr formats, versions 2 and 3: bytes in, descriptions and bytes out, and no I/O."""

from damacy.formats.array import parse_array
from damacy.formats.document import is_group, parse_document
from damacy.formats.metadata import ArrayMetadata, ChunkEncoding, Compression, KeyEncoding
from damacy.formats.shard_index import ShardIndexFormat

__all__ = [
    "ArrayMetadata",
    "ChunkEncoding",
    "Compression",
    "KeyEncoding",
    "ShardIndexFormat",
    "is_group",
    "parse_array",
    "parse_document",
]
