"""Tells the arrays that are one slice of an axis from those that stand for all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from damacy.errors import InvalidArgument
from damacy.hierarchy.array import Array
from damacy.hierarchy.places import SingleVoxel, single_voxel
from damacy.training.fields.frame import Frame
from damacy.training.fields.sources import Source

# By an array's name, then the frame's axis, for those that are stored with one voxel there.
Slices = dict[str, dict[int, bool]]


class _Single(NamedTuple):
    name: str
    axis: int
    meaning: SingleVoxel
    image: Array


def slices_in(
    sources: Sequence[Source], frame: Frame, moves: Callable[[str, int], bool]
) -> list[Slices]:
    """`moves` says whether the origin picks the voxels of an array on an axis."""
    singles = [list(_singles(source, frame)) for source in sources]
    sliced = {each[:2] for found in singles for each in found if each.meaning is SingleVoxel.SLICE}
    slices: list[Slices] = [{} for _ in sources]
    for source, found, its_slices in zip(sources, singles, slices, strict=True):
        for name, axis, meaning, image in found:
            placement = source[name]._axes.placement
            if (name, axis) in sliced:  # sources are alike, so this one has the first slice
                is_stated = placement and placement.has_translation
                meaning = SingleVoxel.SLICE if is_stated else SingleVoxel.UNCLEAR
            if meaning is SingleVoxel.UNCLEAR and frame.lengths_of(image)[axis] == 1:
                meaning = SingleVoxel.SLICE  # right either way, or else they do not overlap
            if meaning is SingleVoxel.UNCLEAR and moves(name, axis):
                raise unclear_slice(source[name], image, frame, axis)
            its_slices.setdefault(name, {})[axis] = meaning is SingleVoxel.SLICE
    return slices


def unclear_slice(array: Array, image: Array, frame: Frame, axis: int) -> InvalidArgument:
    return InvalidArgument(
        f"{array._label} has one voxel on {frame.label(axis)}, which its metadata puts at one of"
        f" {image._label}, so it is unclear whether it goes with the others too; if it does, pass"
        " array.without_placement(); if not, give the second a slice of that voxel with isel()",
        "create",
    )


def _singles(source: Source, frame: Frame) -> Iterator[_Single]:
    """The placed arrays that are stored with one voxel on an axis where a field's has more."""
    flat = [name for name, array in source.items() if len(source) > 1 and 1 in array.shape]
    images = [source[name] for name in frame.members if flat and source[name].placement]
    for name in (name for name in flat if source[name].placement):
        for own, axis in enumerate(frame.axes_of(source[name])):
            if _stored_length(source[name], axis, frame) != 1:
                continue
            if image := next((a for a in images if _stored_length(a, axis, frame) > 1), None):
                other = frame.axes_of(image).index(axis)
                if other != image._channel_axis:
                    yield _Single(name, axis, single_voxel(source[name], own, image, other), image)


def _stored_length(array: Array, axis: int, frame: Frame) -> int:
    axes = frame.axes_of(array)
    return array._subset.axes[axes.index(axis)].stored_length if axis in axes else 0
