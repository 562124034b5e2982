"""A metadata file (zarr.json, .zarray, .zgroup) as writers and text editors leave it."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from damacy.errors import DecodeError
from damacy.formats.fields import quote
from damacy.formats.limits import MAX_METADATA_BYTES, MAX_METADATA_NESTING

# The closing quote is optional, or an unterminated string would take quadratic time.
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_V2_ARRAY_FIELDS = ("shape", "chunks", "dtype")


def parse_document(data: bytes) -> dict[str, Any]:
    """The JSON object in `data`, in any Unicode encoding. Bare NaN and Infinity are numbers."""
    if len(data) > MAX_METADATA_BYTES:
        raise DecodeError(
            f"the metadata takes {len(data)} bytes, over the limit of {MAX_METADATA_BYTES}; "
            "move large attributes out of it"
        )
    # Editors leave byte order marks and DOS end marks, and C writers their terminator.
    text = _decode_text(bytes(data)).lstrip("\ufeff").rstrip("\x00\x1a \t\r\n")
    if not text:
        raise DecodeError("the metadata file is empty")
    _check_nesting(text)
    try:
        document = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise DecodeError(
            f"the metadata is not valid JSON: {error.msg} (line {error.lineno}, column "
            f"{error.colno}, at {quote(text[error.pos : error.pos + 24])})"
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


def _decode_text(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        # Saved as "ANSI", most likely. Only attributes can suffer: all else is ASCII.
        return data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")


def _check_nesting(text: str) -> None:
    """Precedes the parser, whose recursion can overflow the stack of a small thread."""
    if text.count("[") + text.count("{") <= MAX_METADATA_NESTING:
        return
    outside_strings = _STRING.sub("", text).encode("ascii", errors="ignore")
    changes = np.frombuffer(outside_strings.translate(_DEPTH_CHANGE, _NOT_BRACKETS), np.int8)
    if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_METADATA_NESTING:
        raise DecodeError(f"the metadata is nested deeper than {MAX_METADATA_NESTING} levels")
