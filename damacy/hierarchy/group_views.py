"""What a view of a group takes of each array in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from damacy.errors import InvalidArgument
from damacy.hierarchy.array import Array
from damacy.hierarchy.indexing import Axis, LabelSearch
from damacy.plan.subsets import Indices


class AxisChoice(NamedTuple):
    """What `sel` or `isel` was given for one axis."""

    axis: Axis
    given: Any
    search: LabelSearch | None  # None for positions
    # Once a group is met that has arrays with this axis: its length there, and what is taken.
    length: int = 0
    indices: Indices | None = None

    def resolved_in(self, array: Array) -> AxisChoice:
        own = array._axis(self.axis)
        indices = array._indices(own, self.given, self.search)
        return self._replace(length=array.shape[own], indices=indices)


def reference_for(axis: Axis, arrays: Iterable[Array]) -> Array | None:
    """The array that says how long a group's axis is: of those with the most axes, the longest."""

    def weight(array: Array) -> tuple[bool, int, int]:
        length = array.shape[array._axis(axis)]
        return length > 1, len(array.shape), length

    return max((a for a in arrays if a._find_axis(axis) is not None), key=weight, default=None)


def member_view(array: Array, choices: Sequence[AxisChoice]) -> Array:
    """Raises for an array of which the same indices would be another part."""
    chosen: dict[int, Indices] = {}
    for choice in choices:
        own = array._find_axis(choice.axis)
        if own is None:
            if isinstance(choice.axis, str) and not array.dims and choice.length in array.shape:
                raise InvalidArgument(
                    f"{array.uri} has no axis names, so it is not known whether it has"
                    f" {choice.axis!r}; take it from the whole group, and select on it alone",
                    "select",
                )
            continue
        if choice.indices is None:
            choice = choice.resolved_in(array)
        assert choice.indices is not None
        if array.shape[own] == choice.length:
            chosen[own] = choice.indices
        elif array.shape[own] == 1:  # it stands for the whole axis
            chosen[own] = 0 if isinstance(choice.indices, int) else range(1)
        else:
            raise InvalidArgument(
                f"{array._describe(own)} has the length {array.shape[own]}, but the view of its"
                f" group counts on one of {choice.length}; take it from the whole group, and"
                " select on it alone",
                "select",
            )
    return array._narrowed(chosen)
