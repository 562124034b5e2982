"""An array, as `damacy.open` returns it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.arguments import is_integer
from damacy.engine.whole_arrays import read_array
from damacy.errors import DamacyError, DecodeError, InvalidArgument, raised_again
from damacy.formats.cf import PACKING_ATTRIBUTES, Packing, parse_packing
from damacy.formats.ome import is_inner_path
from damacy.formats.placement import Placement
from damacy.hierarchy import indexing
from damacy.hierarchy.indexing import Axis, LabelSearch
from damacy.hierarchy.origin import Origin
from damacy.plan.subsets import Indices, Subset
from damacy.store.coordinates import CoordinateCache, StoredAxis

StorageOptions = Mapping[str, object] | None

_CHANNEL_NAMES = ("c", "channel")


class Axes(NamedTuple):
    """What an array's own metadata, and that of the image that it is a level of, say of them."""

    dims: tuple[str, ...] | None = None
    channels: tuple[str | None, ...] | None = None
    channel_axis: int | None = None
    placement: Placement | None = None  # of the stored voxels, also in a view
    some_dims: tuple[str | None, ...] = ()  # in place of `dims`, if not every axis has a name
    stored_dims: tuple[str, ...] = ()  # if `with_dims` has changed them; coordinates have these
    is_by_index: bool = False  # it lines up with others so, whatever its coordinates say

    def narrowed(self, chosen: Mapping[int, Indices]) -> Axes:
        """Those of a view."""
        dropped = [axis for axis, indices in chosen.items() if isinstance(indices, int)]

        def kept(values: Any) -> Any:
            return values and tuple(each for i, each in enumerate(values) if i not in dropped)

        axis, channels, placement = self.channel_axis, self.channels, self.placement
        if axis is None or isinstance(indices := chosen.get(axis), int):
            axis = channels = None
        else:
            axis -= sum(each < axis for each in dropped)
            if channels and indices:
                channels = tuple(channels[index] for index in indices)
        if placement:
            columns = "scale", "translation", "units", "finest_scale"
            placement = placement._replace(**{n: kept(getattr(placement, n)) for n in columns})
        names = kept(self.some_dims), kept(self.stored_dims)
        return Axes(kept(self.dims), channels, axis, placement, *names, self.is_by_index)


def channel_axis_among(dims: Sequence[str]) -> int | None:
    return next((axis for axis, name in enumerate(dims) if name.lower() in _CHANNEL_NAMES), None)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Array:
    """Describes a stored array, or a view of one. `damacy.open` makes one.

    `dims`, `channels` and `placement` raise if they may be in the metadata of a group above
    that cannot be read.

    Attributes:
        uri: Its absolute path or URL.
        shape: As stored, or that of the view.
        dtype: As stored, in native byte order.
        chunks: The shape of a chunk; in a sharded array, of an inner one.
        attrs: Its Zarr attributes.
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
    _coordinates: CoordinateCache
    _view: Subset | None = None  # None if it shows all that is stored
    _origin: Origin = field(default_factory=Origin)
    _group_fault: DamacyError | None = None
    _attrs_denial: DamacyError | None = None  # where that cannot be told from their absence

    @property
    def dims(self) -> tuple[str, ...] | None:
        """The names of its axes, or None if the store has none."""
        return self._axes.dims or self._known_axes().dims

    @property
    def channels(self) -> tuple[str | None, ...] | None:
        """The names of its channels, or None if the store has none."""
        return self._known_axes().channels

    @property
    def placement(self) -> Placement | None:
        """Its voxels' `scale`, `translation` and `units`, or None if the store has none.

        The scale is 0 on an axis of which a view takes unevenly spaced voxels.
        """
        stored = self._known_axes().placement
        if not (stored and self._view):
            return stored
        scale, translation = [], []
        for size, at, axis in zip(stored.scale, stored.translation, self._view.axes, strict=True):
            scale.append(size * axis.indices.step if isinstance(axis.indices, range) else 0.0)
            translation.append(at + size * axis.indices[0] if axis.indices else at)
        has_translation = stored.has_translation or tuple(translation) != stored.translation
        return stored._replace(
            scale=tuple(scale), translation=tuple(translation), has_translation=has_translation
        )

    @property
    def _subset(self) -> Subset:
        return self._view or Subset.whole(self.shape, self.chunks)

    @property
    def _label(self) -> str:
        return f"a view of {self.uri}" if self._view else self.uri

    @property
    def _voxels(self) -> tuple[str, Subset | None]:
        """Equal for two arrays that show the same."""
        return self.uri, self._view

    @property
    def _channel_axis(self) -> int | None:
        return self._known_axes().channel_axis

    def __repr__(self) -> str:
        view_of = f" of {self._view.shape}" if self._view else ""
        return (
            f"Array(uri={self.uri!r}, shape={self.shape}{view_of}, dtype={self.dtype!r},"
            f" chunks={self.chunks}, dims={self._axes.dims}, channels={self._axes.channels})"
        )

    def isel(self, indexers: Mapping[Any, Any] | None = None, /, **named: Any) -> Array:
        """Select by position, as xarray does. Nothing is read.

        Args:
            indexers: By an axis's name or number: a slice, a list of indices or of flags, or one
                index, which drops the axis.
            **named: The same, as keywords.

        Returns:
            A view. Origins count in it, and no field reaches out of it.

        Raises:
            InvalidArgument: An axis or an index is not there, or nothing is selected.
        """
        return self._selected(indexing.joined(indexers, named), None)

    def sel(
        self,
        indexers: Mapping[Any, Any] | None = None,
        /,
        *,
        method: str | None = None,
        tolerance: Any = None,
        **named: Any,
    ) -> Array:
        """Select by label, with xarray. Only the coordinates are read.

        Args:
            indexers: By axis: a slice of labels, which holds both ends, a list of labels, or one.
                Dates may be text. An axis without a coordinate takes positions.
            method: For labels that are not exact: "nearest", "ffill" or "bfill".
            tolerance: How far off they may be.
            **named: As `indexers`, as keywords.

        Returns:
            A view, as from `isel`.

        Raises:
            InvalidArgument: An axis or a label is not there, or nothing is selected.
            DamacyError: A coordinate cannot be read.
        """
        return self._selected(indexing.joined(indexers, named), LabelSearch(method, tolerance))

    def coordinate(self, axis: Axis) -> Any:
        """Return the labels of an axis, decoded, as an `xarray.DataArray`.

        Raises:
            InvalidArgument: The axis is not there, or has no labels.
        """
        own = self._axis(axis)
        if (labels := self._labels(own)) is None:
            raise InvalidArgument(f"{self._describe(own)} has no coordinate", "select")
        return labels.copy()

    def with_dims(self, dims: Sequence[str]) -> Array:
        """Return the same array, with these names for its axes.

        Raises:
            InvalidArgument: They are not one distinct name for each axis.
        """
        names = (dims,) if isinstance(dims, str) else tuple(dims)
        is_text = all(isinstance(name, str) and name for name in names)
        if not (is_text and len(set(names)) == len(names) == len(self.shape)):
            raise InvalidArgument(
                f"{self.uri} has shape {self.shape}, and needs a name of its own for each axis;"
                f" not {dims!r:.200}",
                "select",
            )
        old = self._axes
        axes = old._replace(dims=names, some_dims=(), stored_dims=old.stored_dims or old.dims or ())
        if old.channel_axis is None:
            axes = axes._replace(channel_axis=channel_axis_among(names))
        return replace(self, _axes=axes)

    def without_placement(self) -> Array:
        """Return the same array, to be lined up with others by index."""
        return replace(self, _axes=self._axes._replace(placement=None, is_by_index=True))

    def read(self) -> NDArray[Any]:
        """Return all of it as a NumPy array, as stored. For coordinates and other small arrays."""
        return read_array(self, self._storage_options)

    def _known_axes(self) -> Axes:
        if self._group_fault:
            raise raised_again(self._group_fault, "open")
        return self._axes

    def _without_group_names(self) -> Array:
        """For an array that has to line up with no other."""
        return replace(self, _group_fault=None) if self._group_fault else self

    def _find_axis(self, key: object) -> int | None:
        """Some writers spell OME-Zarr's axes in capitals, so one letter matches in either case."""
        if isinstance(key, str):
            dims = self.dims or self._axes.some_dims
            spellings = [key, key.swapcase()] if len(key) == 1 else [key]
            return next((dims.index(name) for name in spellings if name in dims), None)
        rank = len(self.shape)
        return int(key) % rank if is_integer(key) and -rank <= int(key) < rank else None

    def _axis(self, key: object) -> int:
        if (axis := self._find_axis(key)) is None:
            names = f"the axes {self.dims}" if self.dims else "no axis names; see with_dims"
            raise InvalidArgument(
                f"{self.uri} has no axis {key!r:.80}: it has shape {self.shape}, and {names}",
                "select",
            )
        return axis

    def _describe(self, axis: int) -> str:
        name = self._axes.dims[axis] if self._axes.dims else axis
        return f"axis {name!r} of {self._label}"

    def _stored_axis(self, axis: int) -> StoredAxis | None:
        """What its coordinate is found by."""
        if not (names := self._axes.stored_dims or self.dims) or not is_inner_path(names[axis]):
            return None
        folder = self.uri.rpartition("/")[0]
        return StoredAxis(folder, names[axis], self._subset.axes[axis].stored_length)

    def _labels(self, axis: int) -> Any:
        if not (stored := self._stored_axis(axis)):
            return None
        if self._axes.channels and axis == self._axes.channel_axis:
            return indexing.names_as_labels(self._axes.channels, stored.name)
        coordinate = self._coordinates.get(stored)
        indices = self._subset.axes[axis].indices
        return coordinate and indexing.labels_of(coordinate, stored.name, indices)

    def _indices(self, axis: int, given: Any, search: LabelSearch | None) -> Indices:
        """With no `search`, what is given is positions."""
        name = self._describe(axis)
        if search and (labels := self._labels(axis)) is not None:
            return indexing.by_label(given, labels, search, name)
        # With a scale, a number may as well be meant in its units.
        if search and (self.placement or search != (None, None)):
            raise InvalidArgument(f"{name} has no coordinate; use isel, with positions", "select")
        return indexing.by_position(given, self.shape[axis], name)

    def _selected(self, indexers: Mapping[Axis, Any], search: LabelSearch | None) -> Array:
        by_axis = {self._axis(key): given for key, given in indexers.items()}
        if len(by_axis) < len(indexers):
            raise InvalidArgument(f"{list(indexers)} name an axis twice; keep one", "select")
        return self._narrowed({a: self._indices(a, given, search) for a, given in by_axis.items()})

    def _narrowed(self, chosen: Mapping[int, Indices]) -> Array:
        subset = self._subset.narrowed(chosen)
        axes = subset.axes
        return replace(
            self,
            shape=tuple(len(axis.indices) for axis in axes),
            chunks=tuple(axis.chunk for axis in axes),
            _axes=self._axes.narrowed(chosen),
            _view=None if subset.is_whole else subset,
        )


def packing_of(array: Array) -> Packing:
    if array._attrs_denial:  # which may hide a scale_factor
        raise raised_again(array._attrs_denial, "create")
    return parse_packing(array.uri, array.attrs, array.dtype, array._v2_fill_value)


def is_packed(array: Array) -> bool:
    """Whether its stored values clearly are not the ones that are meant.

    A fill value of 0 does not tell, nor does that of an array which does not follow xarray.
    """
    is_xarrays = array._v2_fill_value and "_ARRAY_DIMENSIONS" in array.attrs
    if not (is_xarrays or array.attrs.keys() & PACKING_ATTRIBUTES):
        return False
    try:
        packing = packing_of(array)
    except DecodeError:
        return True
    return any(packing.missing) or packing._replace(missing=()) != Packing()
