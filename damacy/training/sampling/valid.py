"""Finds the origins at which no field touches an index that is flagged as not valid."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from damacy.agent.arrays import Flags, Ints
from damacy.errors import InvalidArgument
from damacy.plan.subsets import runs_of
from damacy.training.fields.coordinates import labels_agree
from damacy.training.fields.expand import Pad
from damacy.training.fields.layout import BatchLayout
from damacy.training.fields.selection import Pick


class ValidFlags(NamedTuple):
    """What `valid` has for an axis of one source."""

    flags: Flags
    labels: Any  # their coordinate, if they came as a DataArray with one

    @classmethod
    def of(cls, flags: Flags, given: Any) -> ValidFlags:
        coords = getattr(given, "coords", ())
        return cls(flags, coords[given.dims[0]] if coords and given.dims[0] in coords else None)


def check_labels(layout: BatchLayout, source: int, axis: int, valid: ValidFlags) -> None:
    """Flags count by position, so those of other dates would let the missing ones through."""
    if valid.labels is None:
        return
    theirs = valid.labels.values
    for array in map(layout.sources[source].__getitem__, layout.frame.members):
        own = array._find_axis(valid.labels.name)
        if own is None or layout.frame.axes_of(array)[own] != axis or array._axes.is_by_index:
            continue
        if array.shape[own] != len(theirs) or (labels := array._labels(own)) is None:
            continue
        if labels_agree(ours := labels.values, theirs):
            return  # the other arrays were compared with this one
        raise InvalidArgument(
            f"the flags in valid run from {theirs[0]} to {theirs[-1]}, and"
            f" {array._describe(own)} has other labels, from {ours[0]} to {ours[-1]}; make them"
            " from its coordinate(), or pass their .values to take them by position",
            "create",
        )


def valid_origins(layout: BatchLayout, source: int, axis: int, origins: Ints, flags: Flags) -> Ints:
    """Those of `origins`, which rise, that are left. The flags count as origins do."""
    kind = layout.kind_of(source)
    if len(flags) != kind.lengths[axis]:
        array = layout.sources[source][layout.frame.members[0]]
        raise InvalidArgument(
            f"valid has {len(flags)} flags for {layout.frame.label(axis)}, but {array._label} has"
            f" the length {kind.lengths[axis]} there; give a flag for each index of it",
            "create",
        )
    picks: set[tuple[Pick, int]] = set()  # stacked arrays mostly share one
    for use in kind.uses:
        if (pick := use.picks.get(axis)) and not pick.repeats:
            position = layout.positions[source].get((use.name, axis))
            indices = pick.indices if isinstance(pick.indices, range) else tuple(pick.indices)
            picks.add((pick._replace(indices=indices), (position and position.shift) or 0))
    is_lost = np.full(len(origins), False)
    for pick, shift in picks:
        in_source = np.arange(pick.length) + shift
        has_flag = (in_source >= 0) & (in_source < len(flags))
        is_lost |= _touches(pick, origins, has_flag & ~flags.take(in_source, mode="clip"))
    return origins.compress(~is_lost)


def _touches(pick: Pick, origins: Ints, marked: Flags) -> Flags:
    """For each origin, whether the pick takes a marked index of its array."""
    if not pick.follows:
        return np.full(len(origins), marked[list(pick.indices)].any())
    touches = np.full(len(origins), False)
    for _, first, step, voxels in runs_of(pick.indices):
        if abs(step) > 1:
            for offset in range(first, first + step * voxels, step):
                touches |= _padded(marked, origins + offset, pick.pad)
        else:
            low = min(first, first + step * (voxels - 1))
            reach = np.arange(origins[0] + low, origins[-1] + low + voxels)
            before = np.concatenate([[0], _padded(marked, reach, pick.pad).cumsum()])
            touches |= before[origins - origins[0] + voxels] > before[origins - origins[0]]
    return touches


def _padded(marked: Flags, indices: Ints, pad: Pad) -> Flags:
    """The marks of the voxels that fill these indices, which may lie past the edge."""
    length = len(marked)
    if pad is Pad.REFLECT:
        indices = indices % max(2 * length - 2, 1)
        indices = np.minimum(indices, np.abs(2 * length - 2 - indices))
    found: Flags = marked.take(indices % length if pad is Pad.WRAP else indices, mode="clip")
    return found & (indices >= 0) & (indices < length) if pad is Pad.CONSTANT else found
