"""Refuses codecs that run stored code or build Python objects. Numbers need none of them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from numcodecs.registry import codec_registry

from damacy.errors import DecodeError
from damacy.formats.fields import Extension, quote

_UNSAFE_NAME = re.compile(
    r"pickle|(?:^|[./_:])(?:dill|joblib|marshal|json2?|msgpack2?|categorize|vlen-[\w-]{1,16})$",
    re.IGNORECASE,
)


def refuse_unsafe(codec: Extension) -> None:
    """Looks through the configuration too: a codec from another package may wrap others."""
    for name in (codec.name, *_strings(codec.configuration)):
        if _UNSAFE_NAME.search(name) or _is_unsafe_class(codec_registry.get(name)):
            raise _refusal(name)


def refuse_unsafe_class(name: str, codec_class: type) -> None:
    """For a codec that is registered under a harmless name."""
    if _is_unsafe_class(codec_class):
        raise _refusal(name)


def _is_unsafe_class(codec_class: object) -> bool:
    # numcodecs' classes carry a codec_id, and zarr-python's wrappers of them a codec_name.
    return any(
        isinstance(name := vars(base).get(attribute), str) and _UNSAFE_NAME.search(name)
        for base in getattr(codec_class, "__mro__", ())
        for attribute in ("codec_id", "codec_name")
    )


def _strings(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += item.values()
            pending += (key for key, setting in item.items() if setting is True)  # allow_pickle
        elif isinstance(item, list | tuple):
            pending += item


def _refusal(name: str) -> DecodeError:
    return DecodeError(
        f"codec {quote(name)} is refused: it builds Python objects from stored bytes, which is "
        "unsafe; rewrite the array with a plain compressor such as zstd"
    )
