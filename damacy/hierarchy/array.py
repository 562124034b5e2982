"""An array, as `damacy.open` returns it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.engine.whole_arrays import read_array
from damacy.errors import DamacyError, DecodeError, raised_again
from damacy.formats.cf import PACKING_ATTRIBUTES, Packing, parse_packing
from damacy.formats.placement import Placement

StorageOptions = Mapping[str, object] | None


class Axes(NamedTuple):
    """What an array's own metadata, and that of the image that it is a level of, say of them."""

    dims: tuple[str, ...] | None = None
    channels: tuple[str | None, ...] | None = None
    channel_axis: int | None = None
    placement: Placement | None = None
    some_dims: tuple[str | None, ...] = ()  # in place of `dims`, if not every axis has a name


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Array:
    """Describes a stored array. `damacy.open` makes one.

    `dims`, `channels` and `placement` raise if they may be in the metadata of a group above
    that cannot be read.

    Attributes:
        uri: Its absolute path or URL.
        shape, dtype: As stored, in native byte order.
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
        """Its voxels' `scale`, `translation` and `units`, or None if the store has none."""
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
        """Return the same array, to be lined up with others by index."""
        return replace(self, _axes=self._axes._replace(placement=None))

    def read(self) -> NDArray[Any]:
        """Return all of it as a NumPy array, as stored. For coordinates and other small arrays."""
        return read_array(self, self._storage_options)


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
