"""Parses a metadata file (zarr.json, .zarray, .zgroup) within the limits of size and nesting."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from damacy.errors import DecodeError
from damacy.formats.fields import quote
from damacy.formats.limits import MAX_METADATA_BYTES, MAX_METADATA_NESTING

# The closing quote is optional, or an unterminated string would take quadratic time.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_V2_ARRAY_FIELDS = ("shape", "chunks", "dtype")


def parse_document(data: bytes) -> dict[str, Any]:
    """The JSON object in `data`. Bare NaN and Infinity are numbers."""
    if len(data) > MAX_METADATA_BYTES:
        raise DecodeError(
            f"the metadata takes {len(data)} bytes, over the limit of {MAX_METADATA_BYTES}; "
            "move large attributes out of it"
        )
    _check_nesting(data)
    try:
        document = json.loads(data, strict=False)
    except UnicodeDecodeError as error:
        raise DecodeError(f"the metadata is not text ({error}); save it as UTF-8") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise DecodeError("the metadata file is empty") from None
        raise DecodeError(
            f"the metadata is not valid JSON: {error.msg} (line {error.lineno}, column "
            f"{error.colno}, at {quote(error.doc[error.pos : error.pos + 24])})"
        ) from None
    except ValueError:
        raise DecodeError("the metadata holds a number with too many digits") from None
    except RecursionError:
        raise DecodeError("the metadata is nested too deeply") from None
    if not isinstance(document, dict):
        raise DecodeError(f"the metadata must be a JSON object, not {quote(document)}")
    return document


def is_group(document: dict[str, Any]) -> bool:
    if document.get("zarr_format") == 2:
        return not any(field in document for field in _V2_ARRAY_FIELDS)
    return document.get("node_type") == "group"


def _check_nesting(data: bytes) -> None:
    """Precedes the parser, whose recursion can overflow the stack of a small thread."""
    if data.count(b"[") + data.count(b"{") <= MAX_METADATA_NESTING:
        return
    outside_strings = _STRING.sub(b"", data.replace(b"\0", b""))  # UTF-16 pads ASCII with zeros
    changes = np.frombuffer(outside_strings.translate(_DEPTH_CHANGE, _NOT_BRACKETS), np.int8)
    if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_METADATA_NESTING:
        raise DecodeError(f"the metadata is nested deeper than {MAX_METADATA_NESTING} levels")
