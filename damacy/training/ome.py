"""What OME-Zarr 0.4 and 0.5 say in a group's attributes. A malformed part counts as absent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Ome:
    def __init__(self, attributes: Mapping[str, Any]) -> None:
        nested = attributes.get("ome")  # since 0.5
        self._fields = nested if isinstance(nested, dict) else attributes
        self._multiscale = next(iter(_list(self._fields, "multiscales")), None)

    @property
    def levels(self) -> list[str]:
        """Paths of arrays, from the finest."""
        return _paths(_list(self._multiscale, "datasets"))

    @property
    def parts(self) -> list[str]:
        """Paths of a plate's wells, or of a well's images."""
        wells = _list(self._fields.get("plate"), "wells")
        return _paths(wells or _list(self._fields.get("well"), "images"))

    @property
    def labels(self) -> list[str]:
        return _paths([{"path": path} for path in _list(self._fields, "labels")])

    @property
    def members(self) -> list[str]:
        """Where to look in a store that cannot be listed."""
        return [*self.levels, *self.parts, *self.labels, *(["labels"] if self.levels else [])]

    @property
    def axes(self) -> list[object]:
        axes = _list(self._multiscale, "axes")
        return [axis.get("name") if isinstance(axis, dict) else axis for axis in axes]

    @property
    def channel_axis(self) -> int | None:
        kinds = [_get(axis, "type") for axis in _list(self._multiscale, "axes")]
        return kinds.index("channel") if "channel" in kinds else None

    @property
    def channels(self) -> list[object]:
        return [_get(each, "label") for each in _list(self._fields.get("omero"), "channels")]


def is_inner_path(path: object) -> bool:
    return isinstance(path, str) and not {"", ".", ".."} & set(path.split("/")) and "\0" not in path


def _get(holder: object, key: str) -> Any:
    return holder.get(key) if isinstance(holder, Mapping) else None


def _list(holder: object, key: str) -> list[Any]:
    value = _get(holder, key)
    return value if isinstance(value, list) else []


def _paths(entries: list[Any]) -> list[str]:
    paths = [_get(entry, "path") for entry in entries]
    texts = [str(path).removeprefix("./").strip("/") for path in paths if path is not None]
    return [text for text in texts if is_inner_path(text)]
