"""Arrays and groups, as `damacy.open` gives them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.errors import DamacyError, NotFound, raised_again
from damacy.training.ome import Ome
from damacy.training.placement import Placement

StorageOptions = Mapping[str, object] | None

_NAMES_IN_A_HINT = 12


class Axes(NamedTuple):
    """What an array's own metadata, and that of the image that it is a level of, say of them."""

    dims: tuple[str, ...] | None = None
    channels: tuple[str | None, ...] | None = None
    channel_axis: int | None = None
    placement: Placement | None = None


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Array:
    """An array's metadata. `dims`, `channels` and `placement` are None where the store has none.

    Those three raise if the metadata of a group above, which may give them, cannot be read.
    """

    uri: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    attrs: Mapping[str, Any]
    _axes: Axes
    _v2_fill_value: float | None  # xarray keeps _FillValue there
    _storage_options: StorageOptions
    _group_fault: DamacyError | None = None
    _attrs_denial: DamacyError | None = None  # where that cannot be told from their absence

    @property
    def dims(self) -> tuple[str, ...] | None:
        return self._known_axes().dims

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

    def read(self) -> NDArray[Any]:
        """All of it, as stored. For coordinates and other small arrays."""
        from damacy.training.slabs import read_slabs

        values = np.empty(self.shape, self.dtype)
        for _, start, slab in read_slabs([self], self._storage_options):
            values.reshape(-1)[start : start + len(slab)] = slab
        return values


class Group(Mapping[str, Any]):
    """Maps names to arrays and groups. A path, such as "A/1/0", is a key too."""

    def __init__(self, uri: str, attrs: Mapping[str, Any]) -> None:
        self.uri = uri
        self.attrs = attrs
        # A member that cannot be read, such as an array of strings, fails only who asks for it.
        self._members: dict[str, Array | Group | DamacyError] = {}

    @property
    def images(self) -> list[Group]:
        """The OME-Zarr images of a plate, a well or any other group; or this one itself."""
        ome = Ome(self.attrs)
        if ome.levels.valid:
            return [self]
        members = self._declared(ome.parts.valid) if ome.parts.valid else self._members.values()
        return [image for each in members if isinstance(each, Group) for image in each.images]

    @property
    def levels(self) -> list[Array]:
        """An OME-Zarr image's arrays, from the finest."""
        return self._declared(Ome(self.attrs).levels.valid)

    @property
    def labels(self) -> dict[str, Group]:
        """An OME-Zarr image's label images, by name."""
        if "labels" not in self or not isinstance(labels := self["labels"], Group):
            return {}
        names = Ome(labels.attrs).labels.valid or list(labels)
        return dict(zip(names, labels._declared(names), strict=True))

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
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"Group({self.uri!r}: {some_of(self)})"

    def _find(self, path: object) -> Array | Group | DamacyError | None:
        found: Array | Group | DamacyError | None = self
        for name in str(path).strip("/").split("/"):
            if isinstance(found, DamacyError):
                break
            found = found._members.get(name) if isinstance(found, Group) else None
        return found

    def _declared(self, paths: list[str]) -> list[Any]:
        if absent := [path for path in paths if path not in self]:
            raise NotFound(
                f"{self.uri} lists {some_of(absent)} in its OME metadata, but does not hold it;"
                " complete the copy, or pick the members that exist by their paths",
                "open",
            )
        return [self[path] for path in paths]


def some_of(names: Iterable[object]) -> str:
    first = [repr(name) for name in itertools.islice(names, _NAMES_IN_A_HINT + 1)]
    return (
        ", ".join(first[:_NAMES_IN_A_HINT] + ["..."] * (len(first) > _NAMES_IN_A_HINT)) or "nothing"
    )
