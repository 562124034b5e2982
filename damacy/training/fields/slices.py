"""Tells an array that is one slice of an axis from one that stands for all of it.

At the first voxel, the metadata of the two look alike: a projection has no translation on that
axis, or has its image's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from damacy.errors import InvalidArgument
from damacy.hierarchy.array import Array
from damacy.training.fields.frame import Frame
from damacy.training.fields.positions import Position, Positions, bases_of, positions_in
from damacy.training.fields.sources import Source


def positions_with_slices(
    sources: Sequence[Source], frame: Frame, moves: Callable[[str, int], bool]
) -> list[Positions]:
    """A slice has a position on its axis; an array that stands for the whole axis has none.

    `moves` says whether the origin picks the voxels of an array on an axis.
    """
    found = [positions_in(source, frame) for source in sources]
    single = [(n, key) for n, each in enumerate(sources) for key in _single_voxels(each, frame)]
    slices = {key for n, key in single if _is_clearly_slice(sources[n], found[n], *key, frame)}
    if slices:
        found = [positions_in(source, frame, slices) for source in sources]
    for number, (name, axis) in single:
        if (name, axis) in slices or (name, axis) not in found[number]:
            continue
        del found[number][name, axis]
        if moves(name, axis):
            source = sources[number]
            raise unclear_slice(source[name], source[bases_of(source, frame)[axis][0]], frame, axis)
    return found


def unclear_slice(array: Array, base: Array, frame: Frame, axis: int) -> InvalidArgument:
    return InvalidArgument(
        f"{array._label} has one voxel on {frame.label(axis)}, which its metadata puts at one of"
        f" {base._label}, so it is unclear whether it goes with the others too; if it does, pass"
        " array.without_placement(); if not, select that slice of both with isel()",
        "create",
    )


def _single_voxels(source: Source, frame: Frame) -> Iterator[tuple[str, int]]:
    """The arrays that have one voxel on an axis where others have more."""
    if len(source) < 2:
        return
    for name, array in source.items():
        if 1 in array.shape:
            lengths = frame.lengths_of(array)
            bases = bases_of(source, frame).items()
            yield from ((name, a) for a, (_, length) in bases if lengths.get(a) == 1 < length)


def _is_clearly_slice(
    source: Source, positions: Positions, name: str, axis: int, frame: Frame
) -> bool:
    """If it is in one source, it is in all."""
    array, (base, length) = source[name], bases_of(source, frame)[axis]
    if position := positions.get((name, axis)):
        is_view = array._subset.axes[frame.axes_of(array).index(axis)].stored_length > 1
        if is_view or not _is_at_first_voxel(position):
            return True
    ours, theirs = array.placement, source[base].placement
    if not (ours and theirs and ours.has_translation and frame.is_space(axis)):
        return False
    # Its translation was worked out, not copied, if it is a box in the other axes.
    starts = [
        [positions.get((each, other), Position()).start for each in (name, base)]
        for other in filter(frame.is_space, frame.axes_of(array))
        if other != axis and (name, other) in positions
    ]
    if any(start != base_start for start, base_start in starts):
        return True
    # A translation of 0 is a place like any other where the image starts below it.
    own = frame.axes_of(source[base]).index(axis)
    voxels_below = theirs.scale[own] and -theirs.translation[own] / theirs.scale[own]
    return not position and 0.5 < voxels_below < length


def _is_at_first_voxel(position: Position) -> bool:
    """A voxel of another size may share the first one's centre or its edge."""
    centre = position.start + (position.step - 1) / 2
    return position.start == 0 or (position.step != 1 and abs(centre) < 0.5)
