"""Turns what `isel` and `sel` are given into indices. xarray finds the labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from damacy.agent.arguments import is_integer
from damacy.errors import DecodeError, InvalidArgument
from damacy.plan.subsets import Indices, as_indices
from damacy.store.coordinates import Coordinate

Axis = str | int

_LABELS_IN_A_HINT = 12
_FOR_LABELS = "; labels need sel, and a coordinate: an array of the axis's name in the same group"


class LabelSearch(NamedTuple):
    """The options of `sel`."""

    method: str | None
    tolerance: Any


def joined(indexers: Mapping[Any, Any] | None, named: dict[str, Any]) -> dict[Axis, Any]:
    if not isinstance(indexers, Mapping | None):
        raise TypeError(
            f"give a dict by axis, as {{0: slice(5)}}, or keywords; not {indexers!r:.80}"
        )
    if indexers and named:
        raise TypeError("give a dict by axis or keywords, not both")
    given = {**(indexers or {}), **named}
    # To xarray, DataArrays along one axis are points, and not independent lists.
    dims = [getattr(each, "dims", ()) for each in given.values()]
    if len(set().union(*dims)) < sum(map(len, dims)):
        raise InvalidArgument("a view cannot be made of points; give each axis a list", "select")
    return given


def by_position(indexer: Any, length: int, axis: str) -> Indices:
    """`axis` names the axis and its array, for messages."""

    def refusal(problem: str, remedy: str = "") -> InvalidArgument:
        return InvalidArgument(
            f"{indexer!r:.80} {problem} {axis}, of length {length}{remedy}", "select"
        )

    if isinstance(indexer, slice):
        parts = indexer.start, indexer.stop, indexer.step
        if not all(part is None or is_integer(part) for part in parts) or indexer.step == 0:
            raise refusal("is no slice of positions on", _FOR_LABELS)
        indexer_range = range(length)[indexer]
        if not indexer_range:
            raise refusal("selects nothing of")
        return as_indices(indexer_range)
    try:
        positions = np.asarray(indexer)
    except ValueError:
        raise refusal("is no position, or list of them, on") from None
    if positions.dtype == bool and positions.ndim == 1:
        if len(positions) != length:
            raise refusal(f"has {len(positions)} flags for")
        positions = np.flatnonzero(positions)
    if not positions.size:
        raise refusal("selects nothing of")
    if positions.ndim > 1 or positions.dtype.kind not in "iu":
        raise refusal("is no position, or list of them, on", _FOR_LABELS)
    if int(positions.min()) < -length or int(positions.max()) >= length:
        raise refusal("lies outside")
    positions = positions.astype(np.int64) % length
    return as_indices(positions) if positions.ndim else int(positions)


def by_label(label: Any, labels: Any, search: LabelSearch, axis: str) -> Indices:
    """`labels` is a DataArray that is its own coordinate."""
    numbered = _xarray().DataArray(np.arange(labels.size), labels.coords, labels.dims)
    try:
        found = numbered.sel({labels.name: label}, **search._asdict())
    except Exception as error:  # pandas and cftime raise many kinds
        raise InvalidArgument(
            f"{label!r:.80} is not found on {axis}, which has {_described(labels)} (xarray says:"
            f" {error!s:.200})",
            "select",
        ) from error
    if found.ndim > 1:
        raise InvalidArgument(f"give {axis} a list of labels, not a table", "select")
    if not found.size:
        raise InvalidArgument(
            f"{label!r:.80} selects nothing of {axis}, which has {_described(labels)}", "select"
        )
    return as_indices(found.values) if found.ndim else int(found)


def labels_of(coordinate: Coordinate, name: str, indices: Sequence[int]) -> Any:
    """The decoded labels that a view has of an axis, as a DataArray."""
    if coordinate.decoded is None:
        xarray = _xarray()
        stored = xarray.Dataset(coords={name: (name, coordinate.stored, coordinate.encoding)})
        try:
            coordinate.decoded = xarray.decode_cf(stored)[name]
        except (ValueError, TypeError, OverflowError) as error:
            raise DecodeError(
                f"xarray cannot decode {coordinate.uri}: {error}", "select"
            ) from error
    return take_labels(coordinate.decoded, indices)


def take_labels(labels: Any, indices: Sequence[int]) -> Any:
    if not isinstance(indices, range):
        return labels[list(indices)]
    if indices == range(len(labels)):  # xarray then keeps what it has found out about their order
        return labels
    return labels[indices.start : indices.stop if indices.stop >= 0 else None : indices.step]


def names_as_labels(names: tuple[str | None, ...], name: str) -> Any:
    return _xarray().Dataset(coords={name: np.array(names, object)})[name]


def _described(labels: Any) -> str:
    index = labels.to_index()
    if len(index) <= _LABELS_IN_A_HINT:
        return ", ".join(map(str, index))
    falls = ", falling" * index.is_monotonic_decreasing
    return f"{len(index)} labels: {index[0]}, {index[1]}, ... {index[-1]}{falls}"


def _xarray() -> Any:
    try:
        import xarray
    except ImportError as error:
        raise InvalidArgument(
            f"labels need xarray ({error}): pip install 'damacy[xarray]'", "select"
        ) from error
    return xarray
