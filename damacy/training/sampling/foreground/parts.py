"""The part of a mask that a Foreground's `select` takes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from damacy.agent.arrays import Ints
from damacy.errors import InvalidArgument
from damacy.hierarchy.array import Array
from damacy.hierarchy.group import some_of
from damacy.hierarchy.indexing import by_position
from damacy.training.fields.sources import Source
from damacy.training.sampling.foreground.options import Foreground


class MaskPart(NamedTuple):
    scanned: Array  # with all axes of the mask
    selected: dict[int, Sequence[int]]  # by axis of the mask
    dropped: list[int]  # those of them that the data lacks, such as the classes of a one-hot mask
    placed: Array  # the mask without these, which is lined up with the data

    @property
    def placed_axes(self) -> list[int]:
        return [axis for axis in range(len(self.scanned.shape)) if axis not in self.dropped]

    def offsets(self) -> list[Ints]:
        """For each axis of `scanned`, what its indices add to a flat index in `placed`.

        Empty if the two are the same.
        """
        shape = self.placed.shape
        strides = {axis: math.prod(shape[own + 1 :]) for own, axis in enumerate(self.placed_axes)}
        return [
            np.array(self.selected.get(axis, range(length))) * strides.get(axis, 0)
            for axis, length in enumerate(self.scanned.shape if self.selected else ())
        ]


def part_of(source: Source, foreground: Foreground, members: Collection[str]) -> MaskPart:
    """`members` names the arrays that fields read."""
    mask = source[foreground.array]
    if not foreground.select:
        return MaskPart(mask, {}, [], mask)
    selected = {
        (own := mask._axis(a)): _indices(mask, own, i) for a, i in foreground.select.items()
    }
    if len(selected) < len(foreground.select):
        raise InvalidArgument("the foreground's select names an axis twice; keep one", "create")
    data = [source[name] for name in members]
    if mask.dims and all(array.dims for array in data):
        dropped = [a for a in selected if all(d._find_axis(mask.dims[a]) is None for d in data)]
    else:
        dropped = sorted(selected)[: max(len(mask.shape) - max(len(d.shape) for d in data), 0)]
    placed = mask._narrowed(dict.fromkeys(dropped, 0)) if dropped else mask
    return MaskPart(mask._narrowed(selected), dict(selected), dropped, placed)


def _indices(mask: Array, own: int, chosen: Any) -> Any:
    """A single index keeps its axis."""
    names = mask.channels if mask.channels and own == mask._channel_axis else ()
    chosen = [chosen] if isinstance(chosen, int | str) else chosen
    if isinstance(chosen, list):
        if unknown := [each for each in chosen if isinstance(each, str) and names.count(each) != 1]:
            raise InvalidArgument(
                f"the foreground selects {unknown[0]!r}, but {mask._describe(own)} names"
                f" {some_of(names)}; select by index, or by a name that occurs once",
                "create",
            )
        chosen = [names.index(each) if isinstance(each, str) else each for each in chosen]
    return by_position(chosen, mask.shape[own], mask._describe(own))
