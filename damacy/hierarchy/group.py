"""A group, as `damacy.open` returns it, and the OME-Zarr images in it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from damacy.agent.uris import uri_below
from damacy.diagnostics.log import log
from damacy.errors import DamacyError, DecodeError, InvalidArgument, NotFound, raised_again
from damacy.formats.ome import MemberPaths, Ome, is_inner_path, is_series_number
from damacy.hierarchy.array import Array
from damacy.hierarchy.group_views import AxisChoice, member_view, reference_for
from damacy.hierarchy.indexing import Axis, LabelSearch, joined

_NAMES_IN_A_HINT = 12
_REMEDY = "restore its attributes, or pick the other images by their paths"


class Group(Mapping[str, Any]):
    """Maps names to arrays and groups. A path, such as "A/1/0", is a key too.

    `damacy.open` makes one. Taking a member raises KeyError if it is absent, and a DamacyError if
    it cannot be read.

    Attributes:
        uri: Its absolute path or URL.
        attrs: Its Zarr attributes.
    """

    def __init__(self, uri: str, attrs: Mapping[str, Any]) -> None:
        self.uri = uri
        self.attrs = attrs
        # A member that cannot be read, such as an array of strings, fails only who asks for it.
        self._members: dict[str, Member] = {}
        self._unreadable_arrays: set[str] = set()  # other such members may be images
        self._unlisted: Unlisted | None = None
        self._view: _GroupView | None = None

    @property
    def images(self) -> list[Group]:
        """The OME-Zarr images of a plate, a well or any other group; or this one itself.

        Raises if one may be missing from the list.
        """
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

    def isel(self, indexers: Mapping[Any, Any] | None = None, /, **named: Any) -> Group:
        """Select by position in all arrays under it that have these axes, as `Array.isel` does.

        Returns:
            A view, whose members are views. An array that is longer or shorter on such an axis
            than the others raises when it is taken, unless its length there is 1, a translation
            says where it lies, or it is a coarser level whose voxels a slice does not cut.

        Raises:
            InvalidArgument: An axis or an index is not there, or nothing is selected.
        """
        return self._selected(joined(indexers, named), None)

    def sel(
        self,
        indexers: Mapping[Any, Any] | None = None,
        /,
        *,
        method: str | None = None,
        tolerance: Any = None,
        **named: Any,
    ) -> Group:
        """Select by label in all arrays under it that have these axes, as `Array.sel` does.

        Returns:
            A view, as from `isel`.

        Raises:
            InvalidArgument: An axis or a label is not there, or nothing is selected.
            DamacyError: A coordinate cannot be read.
        """
        return self._selected(joined(indexers, named), LabelSearch(method, tolerance))

    def coordinate(self, axis: str) -> Any:
        """Return the labels of an axis of its arrays, decoded, as an `xarray.DataArray`.

        Raises:
            InvalidArgument: The axis is not there, or has no labels.
        """
        array = reference_for(axis, self._own_arrays()) or self._find(axis)
        if not isinstance(array, Array):
            raise self._no_axis(axis)
        return array.coordinate(axis)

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
        return f"Group({'a view of ' * bool(self._view)}{self.uri!r}: {some_of(self)})"

    def _all_members(self) -> dict[str, Member]:
        if self._unlisted and self._unlisted.fault:
            raise raised_again(self._unlisted.fault, "open")
        return self._members

    def _find(self, path: object) -> Member | None:
        name, _, rest = str(path).strip("/").partition("/")
        if name not in self._members:  # then the whole path is looked up at once
            name, rest = str(path).strip("/"), ""
        if self._view:
            member = self._view.find(name)
        elif (member := self._members.get(name)) is None and self._unlisted:
            member = self._unlisted.find(self.uri, name)
        if not rest or isinstance(member, DamacyError):
            return member
        return member._find(rest) if isinstance(member, Group) else None

    def _selected(self, indexers: Mapping[Axis, Any], search: LabelSearch | None) -> Group:
        for axis in indexers:
            if not self._may_have_axis(axis):
                raise self._no_axis(axis)
        return self._narrowed([AxisChoice(axis, given, search) for axis, given in indexers.items()])

    def _narrowed(self, choices: Sequence[AxisChoice]) -> Group:
        """A group goes by the indices of the one above it, unless it has labels of its own."""
        arrays, resolved = self._own_arrays(), []
        for choice in choices:
            is_open = choice.indices is None or (choice.search and choice.axis in self._members)
            reference = reference_for(choice.axis, arrays) if is_open else None
            resolved.append(choice.resolved_in(reference) if reference else choice)
        view = copy.copy(self)
        view._view = _GroupView(self, resolved, {})
        return view

    def _own_arrays(self) -> list[Array]:
        """Of an image, the finest level."""
        names = [name for name, member in self._members.items() if isinstance(member, Array)]
        found = map(self._find, Ome(self.attrs).levels.valid[:1] or names)
        return [each for each in found if isinstance(each, Array)]

    def _may_have_axis(self, axis: Axis) -> bool:
        if (self._unlisted and self._unlisted.fault) or reference_for(axis, self._own_arrays()):
            return True
        members = map(self._find, self._members)
        return any(isinstance(each, Group) and each._may_have_axis(axis) for each in members)

    def _no_axis(self, axis: Axis) -> InvalidArgument:
        dims = dict.fromkeys(name for array in self._own_arrays() for name in array.dims or ())
        has = f"its own have {some_of(dims)}" if dims else f"it holds {some_of(self)}"
        return InvalidArgument(f"no array in {self.uri} has an axis {axis!r:.80}; {has}", "select")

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
class _GroupView:
    """Makes the members of a view out of those of `whole`, when they are first taken."""

    whole: Group
    choices: Sequence[AxisChoice]
    members: dict[str, Member | None]

    def find(self, name: str) -> Member | None:
        if name not in self.members:
            member = self.whole._find(name)
            try:
                if isinstance(member, Array):
                    member = member_view(member, self.choices, self._finest_beside(name))
                elif isinstance(member, Group):
                    member = member._narrowed(self.choices)
            except InvalidArgument as error:
                member = error
            self.members[name] = member
        return self.members[name]

    def _finest_beside(self, name: str) -> Array | None:
        """If the member is a coarser level of an image."""
        levels = Ome(self.whole.attrs).levels.valid
        finest = self.whole._find(levels[0]) if name in levels[1:] else None
        return finest if isinstance(finest, Array) else None


@dataclass
class Unlisted:
    """Finds by name the members of a group that its store does not list."""

    look_up: Callable[[str], Member | None]  # by URI
    fault: DamacyError | None  # unless metadata names the members
    asked: dict[str, Member | None]

    def find(self, uri: str, path: str) -> Member | None:
        if path not in self.asked and is_inner_path(path):
            self.asked[path] = self.look_up(uri_below(uri, path))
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


def images_of(group: Group) -> list[Group]:
    images = _images(group)
    taken = {image.uri for image in images}
    if others := [uri for uri in _image_uris(group) if uri not in taken]:
        log.warning(
            "%r holds images that its OME metadata does not list, and `images` leaves them out: %s",
            group.uri,
            some_of(uri.removeprefix(f"{group.uri}/") for uri in others),
        )
    return images


def _image_uris(group: Group) -> Iterator[str]:
    if Ome(group.attrs).is_image:
        yield group.uri
        return
    for member in group._members.values():
        if isinstance(member, Group):
            yield from _image_uris(member)


def _images(group: Group) -> list[Group]:
    ome = Ome(group.attrs)
    if ome.is_image:
        if not ome.levels.valid:
            raise DecodeError(f"{group.uri} names no level in 'multiscales'; {_REMEDY}", "open")
        return [group]
    if parts := group._well_formed(ome.parts, "plate or well"):
        return _declared_images(group, parts)
    if ome.has_series:
        return _series(group)
    if group.uri.endswith("/labels"):  # elsewhere, an attribute `labels` may mean anything
        for path in ome.labels.valid:
            group._declared(path)
    return _held_images(group, list(group))


def _series(group: Group) -> list[Group]:
    if "OME" in group and any(series := Ome(group["OME"].attrs).series):
        return _declared_images(group, group._well_formed(series, "series"))
    # They are numbered from 0, so one that is absent shows as a gap.
    numbers = [str(n) for n in range(max(1, sum(map(is_series_number, group))))]
    others = [name for name in group if name != "OME" and not is_series_number(name)]
    return _declared_images(group, numbers) + _held_images(group, others)


def _declared_images(group: Group, paths: list[str]) -> list[Group]:
    images = []
    for path in paths:
        member = group._declared(path, Group)
        found = _images(member)
        if not found and not Ome(member.attrs).is_plate_or_well:
            raise NotFound(
                f"{group.uri} lists {path!r} in its OME metadata, but that is no image and holds"
                f" none; {_REMEDY}",
                "open",
            )
        images += found
    return images


def _held_images(group: Group, names: list[str]) -> list[Group]:
    images, bare = [], []
    for name in names:
        if name in group._unreadable_arrays:
            continue
        try:
            member = group[name]
        except DamacyError as error:
            raise type(error)(
                f"{error}. It may be an image: mend it, or pick the others by their paths", "open"
            ) from error.__cause__
        if isinstance(member, Group):
            found = _images(member)
            images += found
            if not found and Ome(member.attrs).may_be_unfinished:
                bare.append(member)
    finest = {Ome(image.attrs).levels.valid[0] for image in images} if bare else set()
    for member in bare:
        if level := next((p for p in sorted(finest) if isinstance(member._find(p), Array)), None):
            raise NotFound(
                f"{member.uri} holds an array {level!r}, as the images beside it do, but no"
                f" 'multiscales' names it; {_REMEDY}",
                "open",
            )
    return images
