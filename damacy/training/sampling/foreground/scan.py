"""Reads the masks, each chunk once, and keeps a bounded part of their voxels in a few tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.arrays import Ints
from damacy.engine.whole_arrays import Box, read_boxes
from damacy.errors import BudgetExceeded, InvalidArgument
from damacy.hierarchy.array import StorageOptions
from damacy.training.sampling.foreground.masks import Mask
from damacy.training.sampling.foreground.options import Foreground, shares_of
from damacy.training.sampling.foreground.samples import ClassSample, VoxelSample
from damacy.training.sampling.random import Floats

_VOXELS = 1 << 22  # kept of all masks together; of more, a random part is
_LEAST_VOXELS = 1024  # kept of one mask
_PIECE = 1 << 19  # voxels looked through at a time
_MAX_GROUPS = 1 << 20


class KeptVoxels(NamedTuple):
    """Some voxels of each mask, one mask after the other."""

    counts: Floats  # by mask, of all that were found
    sizes: Ints  # and of those that are kept
    voxels: Ints


class VoxelGroups(NamedTuple):
    """A group is the voxels of one class in one mask. Without classes, a mask has one."""

    source: Ints  # by group
    classes: Ints  # an id above 2**63 is negative here
    totals: Floats  # the weight of all its voxels
    group: Ints  # by kept voxel
    voxels: Ints
    weights: Floats  # that it stands for


def kept_of_each(masks: Sequence[Mask]) -> int:
    return max(_VOXELS // len(masks), _LEAST_VOXELS)


def scan_positive(masks: Sequence[Mask], options: StorageOptions) -> list[NDArray[Any]]:
    """The columns of two KeptVoxels: of the positive voxels, and of those that a crop can cover."""
    most = kept_of_each(masks)
    positive = [VoxelSample(most) for _ in masks]
    in_reach = [
        VoxelSample(most) if m.is_limited else f for m, f in zip(masks, positive, strict=True)
    ]
    for number, voxels, _ in _found(masks, _is_positive, options):
        positive[number].add(voxels)
        if masks[number].is_limited:
            in_reach[number].add(voxels[masks[number].is_in_reach(voxels)])
    return [*_joined(positive), *_joined(in_reach)]


def scan_groups(
    masks: Sequence[Mask], foreground: Foreground, options: StorageOptions
) -> list[NDArray[Any]]:
    """The columns of VoxelGroups, for the voxels that a crop can cover."""
    shares = shares_of(foreground)
    wanted = (lambda values: _is_among(values, list(shares))) if shares else _is_positive
    samples, groups = [ClassSample(kept_of_each(masks)) for _ in masks], 0
    for number, voxels, values in _found(masks, wanted, options):
        mask, sample = masks[number], samples[number]
        if mask.is_limited:
            in_reach = mask.is_in_reach(voxels)
            voxels, values = voxels[in_reach], values[in_reach]
        groups -= len(sample.classes)
        if foreground.weighted:
            sample.add(voxels, np.zeros(len(voxels), np.int64), _as_weights(values, mask))
        else:
            sample.add(voxels, _as_classes(values, mask), np.ones(len(voxels)))
        if (groups := groups + len(sample.classes)) > _MAX_GROUPS:
            raise BudgetExceeded(
                f"the masks, such as {mask.array.uri}, have more than {_MAX_GROUPS} classes between"
                " them; list those that are wanted, or leave classes out",
                "create",
            )
    columns, first = [], 0
    for number, sample in enumerate(samples):
        voxels, rows, weights = sample.kept()
        source = np.full(len(sample.classes), number)
        columns.append(
            VoxelGroups(source, sample.classes, sample.totals, first + rows, voxels, weights)
        )
        first += len(source)
    return [np.concatenate(column) for column in zip(*columns, strict=True)]


def _joined(samples: Sequence[VoxelSample]) -> KeptVoxels:
    counts = np.array([each.count for each in samples], np.float64)
    voxels = [each.kept() for each in samples]
    return KeptVoxels(counts, np.array([len(each) for each in voxels]), np.concatenate(voxels))


def _found(
    masks: Sequence[Mask], is_wanted: Callable[[Any], Any], options: StorageOptions
) -> Iterator[tuple[int, Ints, NDArray[Any]]]:
    """Yields a mask's number, some of its voxels that are wanted, and their decoded values."""
    arrays = [mask.scanned for mask in masks]
    for number, box, stored in read_boxes(arrays, options, "Scanning the foreground"):
        mask, flat = masks[number], stored.reshape(-1)
        for first in range(0, len(flat), _PIECE):
            values = mask.decoded(flat[first : first + _PIECE])
            if len(found := np.flatnonzero(is_wanted(values))):
                voxels = _in_array(found + first, box, mask.scanned.shape)
                yield number, mask.from_scanned(voxels), values[found]


def _in_array(in_box: Ints, box: Box, shape: tuple[int, ...]) -> Ints:
    """Flat indices in a box, as flat indices in its array."""
    extent = [side.stop - side.start for side in box]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    voxels: Ints = in_box + sum(side.start * by for side, by in zip(box, strides, strict=True))
    for axis in range(1, len(shape)):
        if skipped := (shape[axis] - extent[axis]) * strides[axis]:
            voxels += in_box // math.prod(extent[axis:]) * skipped
    return voxels


def _is_positive(values: NDArray[Any]) -> Any:
    return values > 0


def _is_among(values: NDArray[Any], classes: list[int]) -> Any:
    """Exactly, which NumPy is not where it compares 64-bit integers as floats."""
    if values.dtype.kind not in "iu":
        return np.isin(values.astype(np.float64), np.array(classes, np.float64))
    limits = np.iinfo(values.dtype)
    held = [each for each in classes if limits.min <= each <= limits.max]
    return np.isin(values, np.array(held, values.dtype))


def _as_classes(values: NDArray[Any], mask: Mask) -> Ints:
    with np.errstate(invalid="ignore"):
        classes = values.astype(np.int64)
    if values.dtype.kind not in "biu" and len(odd := values[classes != values]):
        raise InvalidArgument(
            f"the mask {mask.array.uri} holds {odd[0]}, which is no class; use whole numbers, or"
            " weighted=True",
            "create",
        )
    return classes


def _as_weights(values: NDArray[Any], mask: Mask) -> Floats:
    weights = values.astype(np.float64)
    if (weights > 1e280).any():  # so that no sum overflows
        raise InvalidArgument(
            f"the mask {mask.array.uri} holds {weights.max()}, which is no weight; use finite ones",
            "create",
        )
    return weights
