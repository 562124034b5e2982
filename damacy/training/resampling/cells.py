"""Finds the chunks that rotated boxes touch. Arrays have a row for each box, and three columns."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Flags, Ints, Ints2
from damacy.engine.planner import MAX_PLACEMENTS
from damacy.errors import BudgetExceeded
from damacy.training.fields.drawn import Floats

_SLACK = 1e-3  # of a voxel


class RotatedBoxes(NamedTuple):
    """The places `centre + matrix @ u`, for each u that is within `half` of 0."""

    centre: Floats
    matrix: Floats
    half: Floats
    is_linear: Flags  # a place takes the voxels on both sides of it, and else the one at its floor


def runs(counts: Ints) -> tuple[Ints, Ints]:
    """For runs of these lengths side by side: each item's run, and its place in that."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - (counts.cumsum() - counts)[run]


def touched_cells(
    boxes: RotatedBoxes, low: Ints2, high: Ints2, length: Ints2, cell: Ints2, phase: Ints2
) -> tuple[Ints, Ints2, Ints2]:
    """Cut each box's bounds, `low` to `high`, along its cells, and keep the pieces that it touches.

    Gives each piece's box, and its first and last voxels. The test is exact for one plane.
    All that lies past one end of the array is one cell.
    """
    beyond = (length - 1 + phase) // cell + 1
    first, last = (np.clip((end + phase) // cell, -1, beyond) for end in (low, high))
    counts = last - first + 1
    if counts.prod(axis=1, dtype=np.float64).sum() > MAX_PLACEMENTS:
        raise BudgetExceeded(
            f"the rotated crops of one batch span more than {MAX_PLACEMENTS} chunks; use smaller"
            " batches, or larger chunks"
        )
    owner, rest = runs(counts.prod(axis=1))
    place = np.empty((len(owner), 3), np.int64)
    for axis in range(3):
        rest, place[:, axis] = np.divmod(rest, counts[owner, axis])
    size = cell[owner]
    start = (first[owner] + place) * size - phase[owner]
    low = np.where(place == 0, low[owner], start)
    high = np.where(place == counts[owner] - 1, high[owner], start + size - 1)

    # A piece is needed by the places from `before` to `high + 1`.
    before, inverse = low - boxes.is_linear[owner, None], np.linalg.inv(boxes.matrix)[owner]
    middle, reach = (before + high + 1) / 2 - boxes.centre[owner], (high + 1 - before) / 2 + _SLACK
    distance = np.abs(np.einsum("nij,nj->ni", inverse, middle))
    allowed = boxes.half[owner] + np.einsum("nij,nj->ni", np.abs(inverse), reach)
    kept = np.flatnonzero((distance <= allowed).all(axis=1))
    return owner[kept], low[kept], high[kept]
