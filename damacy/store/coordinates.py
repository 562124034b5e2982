"""Reads the coordinate of an axis: the array of the axis's name that lies beside those it labels.

zarr-python reads the values, since they may be text or dates, which the engine does not take.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent import AgentError
from damacy.agent.uris import uri_below
from damacy.errors import DamacyError, DecodeError, raised_again
from damacy.formats.cf import parse_packing
from damacy.formats.codecs.unsafe import refuse_unsafe
from damacy.formats.fields import Extension
from damacy.store.connection import open_requests
from damacy.store.documents import naming
from damacy.store.nodes import Node, read_attributes, read_node
from damacy.store.requests import Requests
from damacy.store.trees import as_open_error

_ENCODING_ATTRIBUTES = "units", "calendar", "dtype", "scale_factor", "add_offset", "_Unsigned"
_MAX_LABELS = 1 << 28
_LABEL_LENGTHS = range(1, 1 << 12)  # of those that are spelt out


class StoredAxis(NamedTuple):
    """An axis of the arrays in a folder."""

    folder: str
    name: str
    length: int


@dataclass(eq=False)
class Coordinate:
    uri: str
    stored: NDArray[Any]
    encoding: dict[str, Any]  # the attributes that say what the stored values mean
    decoded: Any = field(default=None, repr=False)  # an xarray.DataArray, once it was needed


class CoordinateCache:
    """Reads each coordinate once, for all arrays that were opened together and all their views."""

    def __init__(self, options: Mapping[str, object] | None, store_root: str) -> None:
        self._options = options
        self._store_root = store_root
        self._known: dict[StoredAxis, Coordinate | DamacyError | None] = {}

    def load(self, axes: Iterable[StoredAxis]) -> None:
        """Read those that are not known yet, side by side."""
        if not (new := [axis for axis in dict.fromkeys(axes) if axis not in self._known]):
            return
        with open_requests(self._options) as requests:
            is_group = cache(partial(_is_group, requests))
            found = requests.each(partial(_find, requests, self._store_root, is_group), new)
        for axis, each in zip(new, found, strict=True):
            self._known[axis] = as_open_error(each) if isinstance(each, Exception) else each

    def get(self, axis: StoredAxis) -> Coordinate | None:
        """An error is not kept, so the next call tries again."""
        self.load([axis])
        if isinstance(found := self._known[axis], DamacyError):
            del self._known[axis]
            raise raised_again(found, "open")
        return found


def _find(
    requests: Requests, store_root: str, is_group: Any, axis: StoredAxis
) -> Coordinate | None:
    """As in netCDF and in xarray's trees, a group has the coordinates of those above it too."""
    requests.mounts.reopen(store_root)
    folder = axis.folder
    while True:
        node = read_node(requests, uri_below(folder, axis.name), is_guess=True)
        if node and not node.is_group:
            return _read(requests, node, axis)
        folder = folder.rpartition("/")[0]
        if not folder or folder.endswith("/") or not (is_group(axis.folder) and is_group(folder)):
            return None


def _is_group(requests: Requests, uri: str) -> bool:
    node = read_node(requests, uri, is_guess=True)
    return node is not None and node.is_group


def _read(requests: Requests, node: Node, axis: StoredAxis) -> Coordinate | None:
    """None for an array that only shares the name, such as the targets `y` of the inputs `x`."""
    attrs = read_attributes(requests, node).content or {}
    shape: Any = node.document.get("shape")
    dims: Any = node.document.get("dimension_names") or attrs.get("_ARRAY_DIMENSIONS")
    is_spelt = _is_spelt_out(node, dims, shape)
    if is_spelt:
        dims, shape = dims[:1], shape[:1]
    if dims not in (None, [axis.name]) or (dims is None and shape != [axis.length]):
        return None
    with naming(node.uri):
        if shape != [axis.length]:
            raise DecodeError(
                f"it has the shape {shape!r:.80}, but labels an axis of length {axis.length}; if"
                " the store has grown since it was opened, open it again"
            )
        if axis.length > _MAX_LABELS:
            raise DecodeError(f"it has more than {_MAX_LABELS} labels; select by position")
        _refuse_unsafe_codecs(node.document)
        encoding = {name: attrs[name] for name in _ENCODING_ATTRIBUTES if name in attrs}
        values = _values(requests, node)
        if is_spelt:
            values = np.ascontiguousarray(values).view(f"S{values.shape[1]}")[:, 0]
            values = np.char.decode(values, "utf-8", "replace") if "_Encoding" in attrs else values
        return Coordinate(node.uri, values, encoding | _missing_labels(node, attrs, values))


def _is_spelt_out(node: Node, dims: Any, shape: Any) -> bool:
    """Classic netCDF keeps text as a table of characters."""
    is_table = all(isinstance(each, list) and len(each) == 2 for each in (dims, shape))
    return is_table and node.document.get("dtype") == "|S1" and shape[1] in _LABEL_LENGTHS


def _missing_labels(node: Node, attrs: Mapping[str, Any], values: NDArray[Any]) -> dict[str, Any]:
    """The attribute that masks them, if there are any. Zarr 2's default fill of 0 is a label."""
    fill = node.document.get("fill_value") if "_ARRAY_DIMENSIONS" in attrs else None
    own_fill = fill if fill and isinstance(fill, int | float) else None
    if values.dtype.kind in "iuf":
        with contextlib.suppress(DecodeError):  # a marker that is no number matches none
            markers = parse_packing(node.uri, attrs, values.dtype, own_fill).missing
            if found := np.unique(values[np.isin(values, markers)]).tolist():
                return {"missing_value": found}
    return {}


def _refuse_unsafe_codecs(document: dict[str, Any]) -> None:
    """But for the two that hold text, which labels may be."""
    codecs = json.dumps([document.get(key) for key in ("codecs", "filters", "compressor")])
    others = codecs.replace('"vlen-utf8"', "null").replace('"vlen-bytes"', "null")
    refuse_unsafe(Extension("", {"codecs": json.loads(others)}))


def _values(requests: Requests, node: Node) -> NDArray[Any]:
    from damacy.store.zarr_python import array_of_node  # zarr is slow to import

    try:
        values: NDArray[Any] = array_of_node(requests, node)[...]
    except (AgentError, DamacyError):
        raise
    except Exception as error:  # zarr and its codecs raise every kind
        raise DecodeError(f"zarr-python cannot read it: {error}") from error
    return values.astype(object) if values.dtype.kind == "T" else values
