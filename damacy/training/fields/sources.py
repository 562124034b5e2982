"""Turns what users give as sources into arrays by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from damacy.diagnostics.log import log
from damacy.errors import DamacyError, InvalidArgument, NotFound
from damacy.hierarchy import opening
from damacy.hierarchy.array import Array, StorageOptions
from damacy.hierarchy.group import Group, some_of
from damacy.store.locations import is_location, merged_options, with_given_options

Source = dict[str, Array]
Levels = dict[str, Sequence[Array]]  # of those of a source's members that are pyramids

_DEFAULT_NAME = "image"


def as_list(sources: Any) -> list[Any]:
    """Check the sources, and list them. One source may stand for a list of one."""
    single = is_location(sources) or isinstance(sources, Array | Mapping)
    listed = [sources] if single or not isinstance(sources, Iterable) else list(sources)
    if not listed:
        raise ValueError("sources is empty; check the path or pattern that it came from")
    listed = [_checked(source) for source in listed]
    if isinstance(sources, Set):  # whose order differs between ranks and runs
        listed.sort(key=lambda each: str(getattr(each, "uri", each)))
    return listed


def open_sources(
    sources: Sequence[Any], names: Sequence[str] | None, masks: list[str], options: StorageOptions
) -> tuple[list[Source], list[Levels]]:
    """Open the named arrays of each source; with no `names`, those that the first one has.

    `masks` names further ones, which only say where samples lie.
    """
    needed = names and [*names, *masks]
    members = (member for source in sources for member in _members(source, needed))
    given = {id(each): each for each in members if is_location(each)}  # not all can be hashed
    opened = dict(zip(given, opening.open(given.values(), storage_options=options), strict=True))

    def node(member: Any) -> Any:
        return opened[id(member)] if is_location(member) else member

    named = [_by_name(node(source)) for source in sources]
    wanted = needed or [*_default_names(named), *masks]
    for number, source in enumerate(named):
        if absent := [name for name in wanted if name not in source]:
            raise NotFound(
                f"source {number} has no array named {absent[0]!r}; it has {some_of(source)}",
                "create",
            )
    nodes = [{name: node(source[name]) for name in wanted} for source in named]
    arrays = [{name: _array(each) for name, each in source.items()} for source in nodes]
    levels = [{n: g.levels for n, g in each.items() if isinstance(g, Group)} for each in nodes]
    if len({array.uri for source in arrays for array in source.values()}) == 1:
        arrays = [{name: a._without_group_names() for name, a in each.items()} for each in arrays]
    return arrays, levels


def storage_options_of(sources: Sequence[Source], own: StorageOptions) -> StorageOptions:
    """The loader's own, or else those that the arrays were opened with, which must be the same."""
    origins = [array._origin for source in sources for array in source.values()]
    given = [own] if own else [each.given_options for each in origins if each.given_options]
    if any(options != given[0] for options in given):
        raise InvalidArgument(
            "the sources were opened with different storage_options; give the Loader one set",
            "create",
        )
    of_stores = merged_options(each.store_options for each in origins)
    return with_given_options(of_stores, given[0] if given else None)


def _members(source: Any, names: Sequence[str] | None = None) -> list[Any]:
    if isinstance(source, Group) or not isinstance(source, Mapping):
        return [source]
    return [member for name, member in source.items() if names is None or name in names]


def _checked(source: Any) -> Any:
    if isinstance(source, Mapping) and not isinstance(source, Group):
        return {name: _checked_member(member) for name, member in source.items()}
    return _checked_member(source)


def _checked_member(member: Any) -> Any:
    if not (is_location(member) or isinstance(member, Array | Group)):
        package = type(member).__module__.partition(".")[0]
        raise TypeError(
            "a source is a URI, a result of damacy.open, an array, group or store of"
            " zarr-python's, or a dict of those by name;"
            f" not {package}.{type(member).__name__}".replace("builtins.", "")
        )
    return member


def _by_name(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Group) and source.levels:
        return _Image(source)
    return source if isinstance(source, Mapping) else {_DEFAULT_NAME: source}


def _default_names(sources: Sequence[Mapping[str, Any]]) -> list[str]:
    first = sources[0]
    if isinstance(first, Group) and not _holds_only_arrays(first):
        raise InvalidArgument(
            f"{first.uri} is a group of {some_of(first)}; name its arrays in `fields`, or"
            " for an OME-Zarr plate pass damacy.open(uri).images as the sources",
            "create",
        )
    names = [_DEFAULT_NAME] if isinstance(first, _Image) else list(first)
    others = {name: None for each in sources if not isinstance(each, _Image) for name in each}
    if left_out := [name for name in others if name not in names]:
        log.warning(
            "the batches lack %s, which the first source does not have; `fields` says what to read",
            some_of(left_out),
        )
    return names


def _holds_only_arrays(group: Group) -> bool:
    try:
        return {type(member) for member in group.values()} == {Array}
    except DamacyError:  # a member that the fields may well not need
        return False


class _Image(Mapping[str, Any]):
    """An OME-Zarr image and its labels, which are looked at only if they are asked for."""

    def __init__(self, image: Group) -> None:
        self._image = image

    def __getitem__(self, name: str) -> Any:
        return self._image if name == _DEFAULT_NAME else self._image.labels[name]

    def __iter__(self) -> Iterator[str]:
        return iter([_DEFAULT_NAME, *self._image.labels])

    def __len__(self) -> int:
        return 1 + len(self._image.labels)


def _array(node: Array | Group) -> Array:
    if isinstance(node, Array):
        return node
    if not node.levels:
        raise NotFound(
            f"{node.uri} is a group, not an array; add the path of one in it: {some_of(node)}",
            "create",
        )
    return node.levels[0]
