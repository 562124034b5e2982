"""Checked access to the fields of a metadata document."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from damacy.config import MAX_RANK
from damacy.errors import DecodeError, RankMismatch
from damacy.formats.limits import MAX_EXTENT
from damacy.formats.metadata import Shape

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 3
_BRIEF.maxstring = 80


@dataclass(frozen=True)
class Extension:
    """A codec, data type, chunk grid or chunk key encoding, as version 3 names them."""

    name: str
    configuration: dict[str, Any]
    must_understand: bool = True


def shorten(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def quote(value: object) -> str:
    """A stored value for a message: on one line, and short however large the value is."""
    return shorten(_BRIEF.repr(value), 100)


def optional(fields: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """Refuses a misspelt field, whose default would give other voxels."""
    if name not in fields and (close := difflib.get_close_matches(name, fields, 1, cutoff=0.8)):
        raise DecodeError(f"the metadata has {quote(close[0])}, but no {quote(name)}; correct it")
    return fields.get(name, default)


def required(fields: dict[str, Any], name: str, owner: str = "the metadata") -> Any:
    if fields.get(name) is None:
        raise DecodeError(f"{owner} lacks the field '{name}'")
    return fields[name]


def parse_choice(value: object, field: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise DecodeError(f"{field} must be {' or '.join(map(repr, choices))}, not {quote(value)}")
    return value


def parse_integer(value: object, field: str) -> int:
    """A count from 0 to MAX_EXTENT. Writers in R and JavaScript may spell it as a float."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value <= MAX_EXTENT:
        raise DecodeError(f"{field} takes integers from 0 to 2**62 - 1, not {quote(value)}")
    return value


def parse_shape(value: object) -> Shape:
    lengths = _as_list(value)
    if len(lengths) > MAX_RANK:
        raise RankMismatch(f"shape has {len(lengths)} axes, over the limit of {MAX_RANK}")
    return tuple(parse_integer(length, "shape") for length in lengths)


def parse_chunk_shape(value: object, field: str, shape: Shape) -> Shape:
    lengths = _as_list(value)
    if len(lengths) != len(shape):
        raise DecodeError(f"{field} must list {len(shape)} lengths, not {quote(value)}")
    chunk_shape = [parse_integer(length, field) for length in lengths]
    # zarr-python has written chunks of length 0 for axes of length 0.
    if any(chunk == 0 < whole for chunk, whole in zip(chunk_shape, shape, strict=True)):
        raise DecodeError(f"{field} must be positive, not {quote(value)}")
    return tuple(max(length, 1) for length in chunk_shape)


def parse_extension(value: object, field: str) -> Extension:
    if isinstance(value, str):
        return Extension(value, {})
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise DecodeError(f"{field} takes a name, or an object with a name, not {quote(value)}")
    configuration = value.get("configuration")
    if not isinstance(configuration, dict | None):
        raise DecodeError(
            f"the configuration of {quote(value['name'])} in {field} must be an object, "
            f"not {quote(configuration)}"
        )
    return Extension(value["name"], configuration or {}, not may_be_ignored(value))


def may_be_ignored(value: object) -> bool:
    return isinstance(value, dict) and value.get("must_understand") is False


def _as_list(value: object) -> list[Any]:
    # R's JSON writer unboxes a list of one number.
    return list(value) if isinstance(value, list | tuple) else [value]
