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
from damacy.training.fields.slices import unclear_slice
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
    doubtful = [found for each in sources for found in _doubtful(*each, frame, window)]
    load_coordinates(each for _, axes in doubtful for each in axes[:-1])
    doubtful = [(axis, axes) for axis, axes in doubtful if any(map(coordinate_of, axes[:-1]))]
    load_coordinates(axes[-1] for _, axes in doubtful)
    for axis, axes in doubtful:
        first, *others = (each for each in axes if coordinate_of(each))
        for other in others:
            if len(other.indices) > 1:
                _compare(first, other, is_cropped=bool(window[axis]))
            elif len(first.indices) > 1 and _is_slice_of(other, first):
                raise unclear_slice(other.array, first.array, frame, axis)


def _doubtful(
    source: Source, kind: SourceKind, placed: set[int], frame: Frame, window: Sequence[int | None]
) -> list[tuple[int, list[LabelledAxis]]]:
    """By the frame's axis, those that are lined up by index, and whose labels may differ.

    Any of length 1 come last. They stand for the whole axis, unless they seem to be one slice.
    """
    distinct: dict[int, dict[object, LabelledAxis]] = defaultdict(dict)
    for name, array in source.items():
        if len(source) < 2 or array._axes.is_by_index or array.placement:
            continue
        uses = [use for use in kind.uses if use.name == name]
        for own, axis in enumerate(frame.axes_of(array)):
            picks = [use.picks[axis] for use in uses]
            is_selected = bool(uses) and not any(pick.follows or pick.repeats for pick in picks)
            is_single = array.shape[own] < 2
            may_be_slice = window[axis] and frame.is_space(axis) and kind.lengths.get(axis, 1) > 1
            if is_selected or (is_single and not may_be_slice):
                continue
            if not (stored := array._stored_axis(own)):
                continue
            labelled = LabelledAxis(array, own, stored)
            # On other axes each array may have its own part of a coordinate, such as its levels.
            is_place = window[axis] or frame.is_time_or_space(axis)
            distinct[axis].setdefault((stored, labelled.indices if is_place else None), labelled)
    found = []
    for axis, axes in distinct.items():
        long = [each for each in axes.values() if len(each.indices) > 1]
        single = [each for each in axes.values() if len(each.indices) == 1]
        compared = (long[:1] if axis in placed else long) + single
        if long and len(compared) > 1:
            found.append((axis, compared))
    return found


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


def _labels(axes: Sequence[LabelledAxis], decoded: bool = False) -> list[Any]:
    """Of axes with coordinates. They are compared as stored, unless their encodings differ."""
    pairs = [(axis, coordinate) for axis in axes if (coordinate := coordinate_of(axis))]
    encodings = [coordinate.encoding for _, coordinate in pairs]
    is_time = any("since" in str(each.get("units")) for each in encodings)
    is_packed = any(each.keys() - {"units"} for each in encodings)
    if decoded or (encodings[0] != encodings[1] and (is_time or is_packed)):
        return [labels_of(c, axis.stored.name, axis.indices).values for axis, c in pairs]
    return [take_labels(coordinate.stored, axis.indices) for axis, coordinate in pairs]


def _is_slice_of(single: LabelledAxis, whole: LabelledAxis) -> bool:
    """A surface field or a mean keeps a label too, but mostly the first, or one of its own."""
    if single.stored.length > 1:
        return True
    label, labels = _labels([single, whole])
    if label.dtype.kind not in "iuf" or labels.dtype.kind not in "iuf":
        return False
    distances = np.abs(labels.astype(np.float64) - label[0])
    return bool((distances[1:] <= _ROUNDING * _least_step(labels)).any())


def _compare(first: LabelledAxis, other: LabelledAxis, is_cropped: bool) -> None:
    ours, theirs = _labels([first, other])
    # On a cropped axis, only a mask can have another length. Its channels are its own.
    is_stretched = (
        is_cropped and len(ours) != len(theirs) and other.own != other.array._channel_axis
    )
    if not labels_agree(ours, theirs) or (is_stretched and not _span_the_same(ours, theirs)):
        with contextlib.suppress(DamacyError):  # dates say more than counts, but need xarray
            ours, theirs = _labels([first, other], decoded=True)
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
    tolerance = _ROUNDING * _least_step(ours)
    return bool(np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True))


def _least_step(labels: Any) -> float:
    return float(np.nanmin(np.abs(np.diff(labels.astype(np.float64))))) if len(labels) > 1 else 0.0


def _span_the_same(ours: Any, theirs: Any) -> bool:
    """Whether the shorter axis, stretched over the longer, has each label near its place there."""
    coarse, fine = sorted([ours, theirs], key=len)
    if fine.dtype.kind in "iuf" and coarse.dtype.kind in "iuf":
        coarse, fine = coarse.astype(np.float64), fine.astype(np.float64)
    try:
        span = fine[-1] - fine[0]
        shares = [(each - fine[0]) / span for each in (coarse, fine)] if span else None
    except TypeError:  # text, or dates beside numbers
        shares = None
    if not shares:
        return True
    coarse, fine = (each.astype(np.float64) * (len(fine) - 1) for each in shares)
    ratio = len(fine) / len(coarse)
    centres = (np.arange(len(coarse)) + 0.5) * ratio - 0.5
    misfit = np.abs(coarse - np.interp(centres, np.arange(len(fine)), fine))
    step = (coarse[-1] - coarse[0]) / (len(coarse) - 1)
    return bool((misfit <= ratio - 0.5 + _ROUNDING).all() and step > ratio / 2)
