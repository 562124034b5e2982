"""Finds the origins at which a sample has all its voxels, in a source or by padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from damacy.errors import InvalidArgument
from damacy.training.fields.expand import Pad
from damacy.training.fields.frame import Frame
from damacy.training.fields.selection import Use


class OriginBounds(NamedTuple):
    """Where origins may lie, by axis; in a BatchLayout, by source and axis."""

    low: Any
    high: Any  # the last origin; below `low` if there is none
    length: Any
    wraps: Any  # every field continues past the end, at the start

    @property
    def stop(self) -> Any:
        """After the last origin, for samples that may go round an axis that wraps."""
        return np.where(self.wraps, self.length, self.high + 1)


def origin_bounds(
    uses: Sequence[Use], frame: Frame, window: Sequence[int | None], lengths: dict[int, int]
) -> OriginBounds:
    """Bound the origins in one kind of source. `lengths` are of the arrays that they count on."""
    rows = []
    for axis, extent in enumerate(window):
        moved = [(use.array, use.picks[axis]) for use in uses if use.follows(axis)]
        length = moved[0][1].length if moved else 1
        if extent and any(pick.is_placed for _, pick in moved):
            length = lengths[axis]
        low, high = 0, max(length - extent, 0) if extent and moved else 0
        for array, pick in moved:
            if extent and pick.length != length and not pick.is_placed:
                other = next((a for a, each in moved if each.length == length), frame.reference)
                raise InvalidArgument(
                    f"{array._label} has shape {array.shape} and {other._label} has {other.shape},"
                    f" so their crops would not be aligned on {frame.label(axis)}; use arrays of"
                    " one resolution, and name their axes if those differ",
                    "create",
                )
            if pick.pad is Pad.NONE:
                first, last = pick.reach
                low, high = max(low, -first), min(high, pick.length - 1 - last)
        wraps = bool(extent and moved) and all(pick.pad is Pad.WRAP for _, pick in moved)
        rows.append((low, high, length, wraps))
    return OriginBounds(*zip(*rows, strict=True))
