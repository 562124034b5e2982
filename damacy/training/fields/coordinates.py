"""Refuses a source whose arrays have other labels at the same index of an axis."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from damacy.diagnostics.log import log
from damacy.errors import DamacyError, InvalidArgument, StorageError
from damacy.hierarchy.array import Array
from damacy.hierarchy.indexing import labels_of, take_labels
from damacy.store.coordinates import Coordinate, CoordinateCache, StoredAxis
from damacy.training.fields.frame import Frame
from damacy.training.fields.kinds import SourceKind
from damacy.training.fields.sources import Source

_ROUNDING = 0.02  # of the step between two labels: one store may hold them in float32


class LabelledAxis(NamedTuple):
    """An axis of an array, which may have a coordinate."""

    array: Array
    own: int
    stored: StoredAxis

    @property
    def indices(self) -> Sequence[int]:
        return self.array._subset.axes[self.own].indices


def check_coordinates(
    sources: Iterable[tuple[Source, SourceKind, set[int]]],
    frame: Frame,
    window: Sequence[int | None],
) -> None:
    """Nothing is read for arrays that share their coordinates, as those of one group do.

    Each source comes with the axes on which its coordinates have placed its arrays.
    """
    doubtful = [axes for each in sources for axes in _doubtful(*each, frame, window)]
    load_coordinates(axis for axes in doubtful for axis in axes[:-1])
    doubtful = [axes for axes in doubtful if any(map(coordinate_of, axes[:-1]))]
    load_coordinates(axes[-1] for axes in doubtful)
    for axes in doubtful:
        found = [(axis, coordinate) for axis in axes if (coordinate := coordinate_of(axis))]
        for other in found[1:]:
            _compare([found[0], other])


def _doubtful(
    source: Source, kind: SourceKind, placed: set[int], frame: Frame, window: Sequence[int | None]
) -> list[list[LabelledAxis]]:
    """Lists of axes that are lined up by index, and whose labels may differ."""
    distinct: dict[int, dict[object, LabelledAxis]] = defaultdict(dict)
    for name, array in source.items():
        if len(source) < 2 or array._axes.is_by_index or array.placement:
            continue
        uses = [use for use in kind.uses if use.name == name]
        for own, axis in enumerate(frame.axes_of(array)):
            is_selected = bool(uses) and not any(use.follows(axis) for use in uses)
            if is_selected or array.shape[own] < 2 or not (stored := array._stored_axis(own)):
                continue
            labelled = LabelledAxis(array, own, stored)
            # On other axes each array may have its own part of a coordinate, such as its levels.
            is_place = window[axis] or frame.is_time_or_space(axis)
            distinct[axis].setdefault((stored, labelled.indices if is_place else None), labelled)
    return [
        list(axes.values()) for a, axes in distinct.items() if len(axes) > 1 and a not in placed
    ]


def load_coordinates(axes: Iterable[LabelledAxis]) -> None:
    by_cache: dict[CoordinateCache, list[StoredAxis]] = defaultdict(list)
    for axis in axes:
        by_cache[axis.array._coordinates].append(axis.stored)
    for cache, stored in by_cache.items():
        cache.load(stored)


def coordinate_of(axis: LabelledAxis) -> Coordinate | None:
    try:
        return axis.array._coordinates.get(axis.stored)
    except DamacyError as error:
        if isinstance(error, StorageError) and error.is_outage:
            raise
        log.warning("%s is lined up by index: %s", axis.array._describe(axis.own), error)
        return None


def _compare(pairs: Sequence[tuple[LabelledAxis, Coordinate]]) -> None:
    (first, other), coordinates = zip(*pairs, strict=True)
    ours, theirs = (take_labels(coordinate.stored, axis.indices) for axis, coordinate in pairs)
    is_same_encoding = coordinates[0].encoding == coordinates[1].encoding
    is_time = any("since" in str(each.encoding.get("units")) for each in coordinates)
    is_packed = any(each.encoding.keys() - {"units"} for each in coordinates)
    if not is_same_encoding and (is_time or is_packed):
        ours, theirs = (labels_of(c, axis.stored.name, axis.indices).values for axis, c in pairs)
    if not labels_agree(ours, theirs):
        with contextlib.suppress(DamacyError):  # dates say more than counts, but need xarray
            ours, theirs = (labels_of(c, a.stored.name, a.indices).values for a, c in pairs)
        name = other.array.dims and other.array.dims[other.own]
        raise InvalidArgument(
            f"{first.array._describe(first.own)} runs from {ours[0]} to {ours[-1]}, and"
            f" {other.array._describe(other.own)} has other labels, from {theirs[0]} to"
            f" {theirs[-1]}, so their crops would not be aligned; give the second the labels of"
            f" the first with sel({name}=first.coordinate({name!r})), or line it up by index with"
            " without_placement(). For a later time, use a field's offsets",
            "create",
        )


def labels_agree(ours: Any, theirs: Any) -> bool:
    """Axes of different lengths have no index in common, but must run the same way."""
    if ours.dtype.kind not in "iuf" or theirs.dtype.kind not in "iuf":
        return len(ours) != len(theirs) or bool(np.array_equal(ours, theirs))
    if len(ours) != len(theirs):
        return bool((ours[0] < ours[-1]) == (theirs[0] < theirs[-1]))
    step = np.nanmin(np.abs(np.diff(ours.astype(np.float64)))) if len(ours) > 1 else 0
    return bool(np.allclose(ours, theirs, rtol=0, atol=_ROUNDING * step, equal_nan=True))
