"""The Zarr formats, versions 2 and 3: bytes in, descriptions and bytes out, and no I/O."""

from damacy.formats.array import parse_array
from damacy.formats.document import is_group, parse_document

__all__ = ["is_group", "parse_array", "parse_document"]
