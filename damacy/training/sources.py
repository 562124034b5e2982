"""Turns what users give as sources into arrays by name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from damacy.errors import InvalidArgument, NotFound
from damacy.training import opening
from damacy.training.nodes import Array, Group, StorageOptions, some_of

Source = dict[str, Array]

_DEFAULT_NAME = "image"
_LOCATION = str, os.PathLike


def as_list(sources: Any) -> list[Any]:
    """One source may stand for a list of one."""
    single = isinstance(sources, (*_LOCATION, Array, Mapping))
    listed = [sources] if single or not isinstance(sources, Iterable) else list(sources)
    if not listed:
        raise ValueError("sources is empty; check the path or pattern that it came from")
    for each in (member for source in listed for member in _members(source)):
        if not isinstance(each, (*_LOCATION, Array, Group)):
            raise TypeError(
                "a source is a URI, a result of damacy.open, or a dict of those by name;"
                f" not {type(each).__name__}"
            )
    return listed


def open_sources(
    sources: Sequence[Any], names: Sequence[str] | None, mask: str | None, options: StorageOptions
) -> list[Source]:
    """With no `names`, those of the first source."""
    masks = [] if mask is None else [mask]
    needed = names and [*names, *masks]
    members = (member for source in sources for member in _members(source, needed))
    uris = list(dict.fromkeys(each for each in members if isinstance(each, _LOCATION)))
    opened = dict(zip(uris, opening.open(uris, storage_options=options), strict=True))

    def node(member: Any) -> Any:
        return opened[member] if isinstance(member, _LOCATION) else member

    named = [_by_name(node(source), needed or masks) for source in sources]
    if names is None and isinstance(named[0], Group):
        raise InvalidArgument(
            f"{named[0].uri} is a group of {some_of(named[0])}; name its arrays in `fields`, or"
            " for an OME-Zarr plate pass damacy.open(uri).images as the sources",
            "create",
        )
    wanted = needed or [*named[0], *masks]
    for number, source in enumerate(named):
        if absent := [name for name in wanted if name not in source]:
            raise NotFound(
                f"source {number} has no array named {absent[0]!r}; it has {some_of(source)}",
                "create",
            )
    return [{name: _array(node(source[name])) for name in wanted} for source in named]


def storage_options_of(sources: Sequence[Source]) -> StorageOptions:
    """Those that the arrays were opened with."""
    given = [a._storage_options for s in sources for a in s.values() if a._storage_options]
    if any(options != given[0] for options in given):
        raise InvalidArgument(
            "the sources were opened with different storage_options; give the Loader one set",
            "create",
        )
    return given[0] if given else None


def _members(source: Any, names: Sequence[str] | None = None) -> list[Any]:
    if isinstance(source, Group) or not isinstance(source, Mapping):
        return [source]
    return [member for name, member in source.items() if names is None or name in names]


def _by_name(source: Any, needed: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(source, Group) and source.levels:
        labels = source.labels if set(needed) - {_DEFAULT_NAME} else {}
        offered = {name: label for name, label in labels.items() if name in needed}
        return {_DEFAULT_NAME: source, **(offered or labels)}
    return source if isinstance(source, Mapping) else {_DEFAULT_NAME: source}


def _array(node: Array | Group) -> Array:
    if isinstance(node, Array):
        return node
    if not node.levels:
        raise NotFound(
            f"{node.uri} is a group, not an array; add the path of one in it: {some_of(node)}",
            "create",
        )
    return node.levels[0]
