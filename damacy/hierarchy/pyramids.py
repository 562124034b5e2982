"""Gives an array the axes, channels and placement of the image that it is a level of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple
from unicodedata import normalize

from damacy.agent.uris import uri_below
from damacy.formats.ome import Ome, Pyramid
from damacy.formats.placement import Placement
from damacy.hierarchy.array import Axes, channel_axis_among
from damacy.store.netcdf import netcdf_dimensions
from damacy.store.nodes import Node


class PyramidLevel(NamedTuple):
    image_uri: str
    image: Ome
    pyramid: Pyramid
    path: str


class Pyramids:
    """The levels of all images that were met, by their URIs."""

    def __init__(self) -> None:
        self._images: dict[str, Ome] = {}
        self._levels: dict[str, PyramidLevel] = {}

    def add(self, uri: str, attrs: Mapping[str, Any]) -> None:
        image = Ome(attrs)
        for pyramid in image.pyramids:
            self._images[uri] = image
            for path in pyramid.levels.valid:
                known = self._levels.get(uri_below(uri, path))
                if known is None or len(path) < len(known.path):  # the nearest group counts
                    self._levels[uri_below(uri, path)] = PyramidLevel(uri, image, pyramid, path)

    def add_link(self, uri: str, target: str) -> None:
        if level := self._levels.get(target):
            self._levels[uri] = level

    def level_at(self, uri: str) -> PyramidLevel | None:
        return self._levels.get(uri)

    def labelled_by(self, level: PyramidLevel) -> tuple[Pyramid, str] | None:
        """For a level of a label image: the pyramid that it labels, and its path from there."""
        uri, _, name = level.image_uri.rpartition("/labels/")
        image = self._images.get(uri)
        return (image.pyramids[0], f"labels/{name}") if image else None

    def labelled_images(self) -> list[str]:
        """Those not yet met whose metadata has a say in where a label lies, as it has since 0.6."""
        labels = [
            uri for uri, each in self._images.items() if each.pyramids[0].has_coordinate_systems
        ]
        images = [uri.rpartition("/labels/")[0] for uri in labels]
        return [uri for uri in images if uri and not uri.endswith("/") and uri not in self._images]


def axes_of(
    node: Node, attrs: Mapping[str, Any], shape: tuple[int, ...], pyramids: Pyramids
) -> Axes:
    level, rank = pyramids.level_at(node.uri), len(shape)
    namings: list[Any] = [node.document.get("dimension_names"), attrs.get("_ARRAY_DIMENSIONS")]
    namings.append(netcdf_dimensions(node.document, attrs) or None)
    if level:
        namings = [level.pyramid.axis_names(), *namings, level.pyramid.implied_axis_names()]
    dims = next((tuple(names) for names in namings if _names_each(names, rank)), None)
    some_dims = () if dims else next(filter(None, (_some_names(n, rank) for n in namings)), ())
    axis = None
    if level and len(level.pyramid.axis_names()) == rank:
        axis = level.pyramid.channel_axis()
    if axis is None and dims:
        axis = channel_axis_among(dims)
    if level is None:
        return Axes(dims, channel_axis=axis, some_dims=some_dims)
    labels, channels = level.image.channels, None
    if axis is not None and any(labels) and len(labels) == shape[axis]:
        # macOS stores an accent apart from its letter, and people type them as one.
        channels = tuple(None if each is None else normalize("NFC", str(each)) for each in labels)
    return Axes(dims, channels, axis, _placement(level, rank, pyramids), some_dims)


def _placement(level: PyramidLevel, rank: int, pyramids: Pyramids) -> Placement | None:
    pyramid, label_of = level.pyramid, pyramids.labelled_by(level)
    own = pyramid.placement(level.path, rank, label_of)
    finest = pyramid.placement(pyramid.levels.valid[0], rank, label_of)
    return own._replace(finest_scale=finest.scale) if own and finest else own


def _names_each(names: Any, rank: int) -> bool:
    is_text = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return is_text and len(set(names)) == len(names) == rank


def _some_names(names: Any, rank: int) -> tuple[str | None, ...]:
    """Those that name one axis each, from a list with gaps or repeats."""
    if not (isinstance(names, list) and len(names) == rank):
        return ()
    kept = [n if n and isinstance(n, str) and names.count(n) == 1 else None for n in names]
    return tuple(kept) if any(kept) else ()
