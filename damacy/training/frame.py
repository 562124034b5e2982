"""The axes that origins are given on, and how each array's axes lie on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from damacy.config import MAX_RANK
from damacy.errors import InvalidArgument, RankMismatch
from damacy.training.field import Axis, is_integer
from damacy.training.nodes import Array

Extents = Sequence[int | None] | Mapping[Axis, int | None]


class Frame:
    """The axes of the array with the most, then any further named axes of the others."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.reference = max(arrays, key=lambda array: len(array.shape))
        self._own_rank = len(self.reference.shape)
        self.names: list[str] = []
        if self.reference.dims:
            named = (name for array in (self.reference, *arrays) for name in array.dims or ())
            self.names = list(dict.fromkeys(named))
        self.rank = len(self.names) or self._own_rank
        if not 1 <= self.rank <= MAX_RANK:
            raise RankMismatch(
                f"{self.reference.uri} gives samples {self.rank} axes; use 1 to {MAX_RANK}",
                "create",
            )

    def axis(self, key: object, option: str) -> int:
        if key in self.names:
            return self.names.index(str(key))
        if isinstance(key, int) and is_integer(key) and -self._own_rank <= key < self._own_rank:
            return key % self._own_rank
        named = f"the axes {self.names}" if self.names else f"{self.rank} axes with no names"
        raise InvalidArgument(
            f"{option} names the axis {key!r}, but {self.reference.uri} has {named};"
            f" use {'one of these, or ' if self.names else ''}a number below {self._own_rank}",
            "create",
        )

    def label(self, axis: int) -> str:
        return f"axis {self.names[axis]!r}" if self.names else f"axis {axis}"

    def by_axis(self, values: Mapping[Axis, Any] | None, option: str) -> dict[int, Any]:
        found = {self.axis(key, option): value for key, value in (values or {}).items()}
        if len(found) < len(values or {}):
            raise InvalidArgument(f"{option} names an axis twice; keep one", "create")
        return found

    def per_axis(self, values: Extents, option: str) -> list[int | None]:
        """None for an axis that is left out."""
        if isinstance(values, Mapping):
            given = self.by_axis(values, option)
        elif len(values) in (self._own_rank, self.rank):
            given = dict(enumerate(values))
        else:
            raise RankMismatch(
                f"{option} {tuple(values)} has {len(values)} axes, but {self.reference.uri} has"
                f" shape {self.reference.shape}; give one for each, or a dict of some by name",
                "create",
            )
        return [given.get(axis) for axis in range(self.rank)]

    def axes_of(self, array: Array) -> list[int]:
        """By name where both have names, and else from the last axis, as NumPy broadcasts."""
        if self.names and array.dims:
            if set(array.dims) <= set(self.names):
                return [self.names.index(name) for name in array.dims]
        elif len(array.shape) <= self._own_rank:
            return list(range(self._own_rank - len(array.shape), self._own_rank))
        raise RankMismatch(
            f"{array.uri} has the axes {array.dims or array.shape}, which are not among those of"
            f" {self.reference.uri}, {self.names or self.reference.shape}; give it its own Loader",
            "create",
        )


def checked_extents(option: str, value: Any, least: int) -> Extents:
    """A tuple or a dict of integers or None."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        given = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
        if all(n is None or (is_integer(n) and least <= n < 2**53) for n in given.values()):
            plain = {axis: n if n is None else int(n) for axis, n in given.items()}
            return plain if isinstance(value, Mapping) else tuple(plain.values())
    raise ValueError(
        f"{option} must hold an integer of {least} or more for each axis, as a tuple or as a dict"
        f" by axis; not {value!r}"
    )
