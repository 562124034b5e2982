"""Arrays and groups, as `damacy.open` gives them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.uris import uri_below
from damacy.errors import DamacyError, DecodeError, NotFound, raised_again
from damacy.formats.ome import MemberPaths, Ome, is_inner_path
from damacy.formats.placement import Placement

StorageOptions = Mapping[str, object] | None

_NAMES_IN_A_HINT = 12


class Axes(NamedTuple):
    """What an array's own metadata, and that of the image that it is a level of, say of them."""

    dims: tuple[str, ...] | None = None
    channels: tuple[str | None, ...] | None = None
    channel_axis: int | None = None
    placement: Placement | None = None
    some_dims: tuple[str | None, ...] = ()  # in place of `dims`, if not every axis has a name


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Array:
    """An array's metadata. `dims`, `channels` and `placement` are None where the store has none.

    They raise if they may be in the metadata of a group above that cannot be read.
    """

    uri: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    attrs: Mapping[str, Any]
    _axes: Axes
    _v2_fill_value: int | float | None  # xarray keeps _FillValue there
    _stated_packing: str
    _storage_options: StorageOptions
    _group_fault: DamacyError | None = None
    _attrs_denial: DamacyError | None = None  # where that cannot be told from their absence

    @property
    def dims(self) -> tuple[str, ...] | None:
        return self._axes.dims or self._known_axes().dims

    @property
    def channels(self) -> tuple[str | None, ...] | None:
        return self._known_axes().channels

    @property
    def placement(self) -> Placement | None:
        return self._known_axes().placement

    @property
    def _channel_axis(self) -> int | None:
        return self._known_axes().channel_axis

    def __repr__(self) -> str:
        return (
            f"Array(uri={self.uri!r}, shape={self.shape}, dtype={self.dtype!r},"
            f" chunks={self.chunks}, dims={self._axes.dims}, channels={self._axes.channels})"
        )

    def _known_axes(self) -> Axes:
        if self._group_fault:
            raise raised_again(self._group_fault, "open")
        return self._axes

    def _without_group_names(self) -> Array:
        """For an array that has to line up with no other."""
        return replace(self, _group_fault=None) if self._group_fault else self

    def without_placement(self) -> Array:
        """The same array, to be lined up with others by index."""
        return replace(self, _axes=self._axes._replace(placement=None))

    def read(self) -> NDArray[Any]:
        """All of it, as stored. For coordinates and other small arrays."""
        from damacy.engine.whole_arrays import read_array

        return read_array(self, self._storage_options)


class Group(Mapping[str, Any]):
    """Maps names to arrays and groups. A path, such as "A/1/0", is a key too."""

    def __init__(self, uri: str, attrs: Mapping[str, Any]) -> None:
        self.uri = uri
        self.attrs = attrs
        # A member that cannot be read, such as an array of strings, fails only who asks for it.
        self._members: dict[str, Member] = {}
        self._unreadable_arrays: set[str] = set()  # other such members may be images
        self._unlisted: Unlisted | None = None

    @property
    def images(self) -> list[Group]:
        """The OME-Zarr images of a plate, a well or any other group; or this one itself.

        Raises if one may be missing from the list.
        """
        from damacy.hierarchy.images import images_of

        return images_of(self)

    @property
    def levels(self) -> Sequence[Array]:
        """An OME-Zarr image's arrays, from the finest. An absent one raises when it is taken."""
        paths = Ome(self.attrs).levels
        return _Levels(self, self._well_formed(paths, "multiscales") if paths.valid else [])

    @property
    def labels(self) -> Mapping[str, Group]:
        """An OME-Zarr image's label images, by name. An absent one raises when it is taken."""
        if "labels" not in self or not isinstance(labels := self["labels"], Group):
            return {}
        return _Labels(labels)

    def __getitem__(self, path: str) -> Any:
        member = self._find(path)
        if member is None:
            raise KeyError(f"{self.uri} has no {path!r}; it holds {some_of(self)}")
        if isinstance(member, DamacyError):
            raise raised_again(member, "open")
        return member

    def __contains__(self, path: object) -> bool:
        return self._find(path) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._all_members())

    def __len__(self) -> int:
        return len(self._all_members())

    def __repr__(self) -> str:
        return f"Group({self.uri!r}: {some_of(self)})"

    def _all_members(self) -> dict[str, Member]:
        if self._unlisted and self._unlisted.fault:
            raise raised_again(self._unlisted.fault, "open")
        return self._members

    def _find(self, path: object) -> Member | None:
        name, _, rest = str(path).strip("/").partition("/")
        member = self._members.get(name)
        if member is None:
            return self._unlisted.find(self.uri, str(path).strip("/")) if self._unlisted else None
        if not rest or isinstance(member, DamacyError):
            return member
        return member._find(rest) if isinstance(member, Group) else None

    def _declared(self, path: str, kind: type = object) -> Any:
        if path not in self:
            raise NotFound(
                f"{self.uri} lists {path!r} in its OME metadata, but does not hold it;"
                " complete the copy, or pick the members that exist by their paths",
                "open",
            )
        if not isinstance(member := self[path], kind):
            raise NotFound(
                f"{self.uri} lists {path!r} in its OME metadata, but that is no"
                f" {kind.__name__.lower()}; complete the copy, or correct the metadata",
                "open",
            )
        return member

    def _well_formed(self, paths: MemberPaths, field: str) -> list[str]:
        if paths.malformed:
            raise DecodeError(
                f"{self.uri} has an entry in {field!r} that names no path inside it:"
                f" {paths.malformed[0]!r:.200}; correct its OME metadata",
                "open",
            )
        return paths.valid


Member = Array | Group | DamacyError


@dataclass
class Unlisted:
    """Finds by name the members of a group that its store does not list."""

    options: StorageOptions
    fault: DamacyError | None  # unless metadata names the members
    asked: dict[str, Member | None]

    def find(self, uri: str, path: str) -> Member | None:
        from damacy.hierarchy.crawl import look_up

        if path not in self.asked and is_inner_path(path):
            self.asked[path] = look_up(uri_below(uri, path), self.options)
        return self.asked.get(path)


class _Levels(Sequence[Array]):
    def __init__(self, image: Group, paths: list[str]) -> None:
        self._image = image
        self._paths = paths

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._image._declared(path, Array) for path in self._paths[index]]
        return self._image._declared(self._paths[index], Array)

    def __len__(self) -> int:
        return len(self._paths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | _Levels) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Levels({self._image.uri!r}: {some_of(self._paths)})"


class _Labels(Mapping[str, Group]):
    """Those that the group's metadata lists, then any other that it holds."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._listed = Ome(group.attrs).labels.valid

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"{self._group.uri} has no {name!r}; it holds {some_of(self._group)}")
        return self._group._declared(name)

    def __contains__(self, name: object) -> bool:
        return name in self._listed or name in self._group

    def __iter__(self) -> Iterator[str]:
        folders = {path.partition("/")[0] for path in self._listed}
        others = [name for name in self._group if name not in folders]
        return iter(dict.fromkeys(self._listed + others))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Labels({self._group.uri!r}: {some_of(self._listed or self._group)})"


def some_of(names: Iterable[object]) -> str:
    if isinstance(names, Group):  # which may not know them all
        names = names._members
    first = [repr(name) for name in itertools.islice(names, _NAMES_IN_A_HINT + 1)]
    return (
        ", ".join(first[:_NAMES_IN_A_HINT] + ["..."] * (len(first) > _NAMES_IN_A_HINT)) or "nothing"
    )
