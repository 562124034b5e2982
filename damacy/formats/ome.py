"""Parses what OME-Zarr 0.1 to 0.6 say in a group's attributes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from damacy.formats.placement import Placement, Transformation, compose

SERIES_AHEAD = 16  # numbers to try past the last image found, where nothing lists them
_AXES_BEFORE_0_3 = ["t", "c", "z", "y", "x"]


class MemberPaths(NamedTuple):
    """A list of members. A malformed entry is one with no path, or one that leads outside."""

    valid: list[str]
    malformed: list[object]


class Ome:
    def __init__(self, attributes: Mapping[str, Any]) -> None:
        nested = attributes.get("ome")  # since 0.5
        self._fields = {**attributes, **nested} if isinstance(nested, dict) else attributes

    @cached_property
    def pyramids(self) -> list[Pyramid]:
        return [Pyramid(entry) for entry in _list(self._fields, "multiscales")]

    @property
    def is_image(self) -> bool:
        """It says so, though it may name no level."""
        return any(map(_is_pyramid, _list(self._fields, "multiscales")))

    @property
    def may_be_unfinished(self) -> bool:
        """Writers add an image's attributes last, and copies lose them."""
        return not self._fields or not self._fields.get("multiscales", True)

    @property
    def levels(self) -> MemberPaths:
        """The first pyramid's arrays, from the finest."""
        return self.pyramids[0].levels if self.pyramids else MemberPaths([], [])

    @property
    def is_plate(self) -> bool:
        return isinstance(self._fields.get("plate"), dict)

    @property
    def is_plate_or_well(self) -> bool:
        return self.is_plate or isinstance(self._fields.get("well"), dict)

    @property
    def parts(self) -> MemberPaths:
        """A plate's wells, or a well's images."""
        wells = _list(self._fields.get("plate"), "wells")
        entries = wells or _list(self._fields.get("well"), "images")
        return _paths(entries, "path")

    @property
    def has_series(self) -> bool:
        """Whether bioformats2raw has put the images of one file in it, and not as a plate."""
        return "bioformats2raw.layout" in self._fields and not self.is_plate_or_well

    @property
    def series(self) -> MemberPaths:
        """Of the group named OME. The paths start from its parent."""
        return _paths(_list(self._fields, "series"))

    @property
    def labels(self) -> MemberPaths:
        return _paths(_list(self._fields, "labels"))

    @property
    def declared(self) -> list[str]:
        """The members that it says it has."""
        levels = [path for pyramid in self.pyramids for path in pyramid.levels.valid]
        return [*levels, *self.parts.valid, *self.labels.valid]

    @property
    def customary(self) -> list[str]:
        """The members that it may have without saying so."""
        return ["labels"] * self.is_image + ["OME"] * self.has_series

    @property
    def channels(self) -> list[object]:
        return [_get(each, "label") for each in _list(self._fields.get("omero"), "channels")]


class Pyramid:
    """An entry of `multiscales`."""

    def __init__(self, fields: object) -> None:
        self._fields = fields
        datasets = _list(fields, "datasets")
        self.levels = _paths(datasets, "path")
        self._to_own_system = {
            _inner_path(_get(each, "path")): _transformations(each) for each in reversed(datasets)
        }
        # Since 0.6, the axes are those of the coordinate system that the levels lead to.
        systems = _list(fields, "coordinateSystems")
        self._systems = {str(_get(each, "name")): _list(each, "axes") for each in systems}
        outputs = [_end(step, "output")[0] for each in datasets for step in _transformations(each)]
        named = [name for name in (*outputs, *self._systems) if name in self._systems]
        self._own_system = named[0] if named else None
        self._axes = self._systems[named[0]] if named else _list(fields, "axes")

    @property
    def has_coordinate_systems(self) -> bool:
        return bool(self._systems)

    def axis_names(self) -> list[object]:
        return [axis.get("name") if isinstance(axis, dict) else axis for axis in self._axes]

    def implied_axis_names(self) -> list[str]:
        return [] if self._axes else _AXES_BEFORE_0_3

    def channel_axis(self) -> int | None:
        kinds = [_get(axis, "type") for axis in self._axes]
        return kinds.index("channel") if "channel" in kinds else None

    def placement(
        self, level: str, rank: int, label_of: tuple[Pyramid, str] | None = None
    ) -> Placement | None:
        """`label_of` is, for a label image, its image's pyramid and its path from there."""
        onward, axes = self._onward()
        if label_of and self._systems and label_of[0]._systems:
            # Since 0.6 a label lies in its image's system, unless a transformation says otherwise.
            image, path = label_of
            links = image._links(path)
            if links or not onward:
                chain = [] if not links or links[0][1] == self._own_system else onward
                chain += [Transformation(s.stated, not s.is_inverted) for s, _ in links[:1]]
                outer, outer_axes = image._onward()
                onward, axes = chain + outer, outer_axes if links or outer else axes
        units = [_get(axis, "unit") for axis in axes] if len(axes) == rank else [None] * rank
        chain = [Transformation(step) for step in self._to_own_system[level]] + onward
        return compose(chain, tuple(unit if isinstance(unit, str) else None for unit in units))

    def _onward(self) -> tuple[list[Transformation], list[Any]]:
        """The transformations that all levels share, and the axes that they lead to."""
        if not self._systems:
            return [Transformation(step) for step in _transformations(self._fields)], self._axes
        links = self._links(None)
        if len(links) != 1:  # of several, none is the one that counts
            return [], self._axes
        ((transformation, system),) = links
        return [transformation], self._systems.get(system or "", self._axes)

    def _links(self, path: str | None) -> list[tuple[Transformation, str | None]]:
        """From its own system to those of the group at `path`, each with that system's name."""
        links = []
        for step in _transformations(self._fields):
            for near, far in ("input", "output"), ("output", "input"):
                name, far_path = _end(step, far)
                if _end(step, near) == (self._own_system, None) and far_path == path:
                    links.append((Transformation(step, near == "output"), name))
        return links


def is_inner_path(path: object) -> bool:
    return isinstance(path, str) and not {"", ".", ".."} & set(path.split("/")) and "\0" not in path


def is_series_number(name: str) -> bool:
    return re.fullmatch("0|[1-9][0-9]{0,8}", name) is not None


def _get(holder: object, key: str) -> Any:
    return holder.get(key) if isinstance(holder, Mapping) else None


def _list(holder: object, key: str) -> list[Any]:
    """Hand-made metadata often has an only entry in place of its list."""
    value = _get(holder, key)
    if isinstance(value, dict) and key in ("multiscales", "coordinateTransformations"):
        return [value]
    return value if isinstance(value, list) else []


def _is_pyramid(entry: object) -> bool:
    """Other conventions use the name `multiscales` too, with a `layout` or a tile matrix."""
    return isinstance(entry, dict) and bool(
        entry.keys() & {"datasets", "axes", "coordinateSystems"}
    )


def _transformations(holder: object) -> list[Any]:
    return _list(holder, "coordinateTransformations")


def _end(step: object, side: str) -> tuple[str | None, str | None]:
    """A coordinate system's name, and its group's path. Drafts of 0.6 give only the name."""
    end = _get(step, side)
    name = end if isinstance(end, str) else _get(end, "name")
    return name if isinstance(name, str) else None, _inner_path(_get(end, "path"))


def _inner_path(stated: object) -> str | None:
    if not isinstance(stated, str | int):
        return None
    path = str(stated).removeprefix("./").strip("/")
    return path if is_inner_path(path) else None


def _paths(entries: list[Any], key: str | None = None) -> MemberPaths:
    paths = MemberPaths([], [])
    for entry in entries:
        if path := _inner_path(_get(entry, key) if key else entry):
            paths.valid.append(path)
        else:
            paths.malformed.append(entry)
    return paths
