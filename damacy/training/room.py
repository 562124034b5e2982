"""The origins at which a sample has all its voxels, in a source or by padding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from damacy.errors import InvalidArgument
from damacy.training.expand import Pad
from damacy.training.frame import Frame
from damacy.training.recipe import FieldRecipe


class Room(NamedTuple):
    """Each has a value for every axis; in a Layout, for every source and axis."""

    low: Any
    high: Any  # the last origin; below `low` if there is none
    length: Any
    wraps: Any  # every field continues past the end, at the start


def room_in(recipes: Iterable[FieldRecipe], frame: Frame, window: list[int | None]) -> Room:
    arrays = [each for recipe in recipes for each in zip(recipe.arrays, recipe.picks, strict=True)]
    rows = []
    for axis, extent in enumerate(window):
        moved = [(a, picks[axis]) for a, picks in arrays if axis in picks and picks[axis].follows]
        length = moved[0][1].length if moved else 1
        low, high = 0, max(length - extent, 0) if extent and moved else 0
        for array, pick in moved:
            if extent and pick.length != length:
                raise InvalidArgument(
                    f"{array.uri} has shape {array.shape} and {moved[0][0].uri} has"
                    f" {moved[0][0].shape}, so their crops would not be aligned on"
                    f" {frame.label(axis)}; use arrays of one resolution",
                    "create",
                )
            if pick.pad is Pad.NONE:
                first, last = pick.reach
                low, high = max(low, -first), min(high, pick.length - 1 - last)
        wraps = bool(extent and moved) and all(pick.pad is Pad.WRAP for _, pick in moved)
        rows.append((low, high, length, wraps))
    return Room(*zip(*rows, strict=True))
