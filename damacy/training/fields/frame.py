"""The axes that origins are given on, and how each array's axes lie on them."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from damacy.agent.arguments import is_integer
from damacy.config import MAX_RANK
from damacy.errors import InvalidArgument, RankMismatch
from damacy.hierarchy.array import Array
from damacy.hierarchy.indexing import Axis

Extents = Sequence[int | None] | Mapping[Axis, int | None]
Shape = tuple[int, ...]

_SPACE = {"z", "y", "x", "lat", "latitude", "lon", "longitude"}
_TIME_OR_SPACE = {"t", "time", *_SPACE}


class Frame:
    """Numbers the axes of origins: the fullest array's, then further named axes of the others.

    `members` names the arrays that fields read. The sources may hold a mask too.
    """

    def __init__(self, sources: Sequence[Mapping[str, Array]], members: Iterable[str]) -> None:
        first, members = sources[0], list(members)
        reference = max(members, key=lambda name: len(first[name].shape))
        self.members = list(dict.fromkeys([reference, *members]))
        self.reference = first[reference]
        self._own_rank = len(self.reference.shape)
        self.names: list[str] = []
        self._numbers: dict[str, int] = {}  # of the axes, by name
        for array in (first[name] for name in self.members) if self.reference.dims else ():
            for name in array.dims or ():
                if self._number(name, array) is None:
                    self._numbers[name] = len(self.names)
                    self.names.append(name)
        self.rank = len(self.names) or self._own_rank
        if not 1 <= self.rank <= MAX_RANK:
            raise RankMismatch(
                f"{self.reference.uri} gives samples {self.rank} axes; use 1 to {MAX_RANK}",
                "create",
            )
        self._axes: dict[Array, list[int]] = {}
        self._only_first: set[Array] = set()  # their other axes are not the reference's
        for name in first:
            pairs = [(source[name], source[reference]) for source in sources]
            pairs = [(array, base) for array, base in pairs if not (array.dims and self.names)]
            shapes = {(array.shape, base.shape) for array, base in pairs}
            # A short view may by chance be as long as another axis; what is stored hardly is.
            stored = {(_stored_shape(array), _stored_shape(base)) for array, base in pairs}
            is_mask = name not in self.members
            if axes := _axes_from_the_first(stored, is_mask) or _axes_from_the_first(
                shapes, is_mask
            ):
                self._axes |= {array: axes for array, _ in pairs}
                if name in self.members and not _fits(shapes, axes):
                    self._only_first |= {array for array, _ in pairs}
        arrays = [array for source in sources for array in source.values()]
        if not self.names:
            self._follow_names(arrays)
        self._check_partly_named(arrays)

    def axis(self, key: object, option: str) -> int:
        if isinstance(key, str) and (number := self._number(key)) is not None:
            return number
        if is_integer(key) and -self._own_rank <= int(key) < self._own_rank:
            return int(key) % self._own_rank
        named = f"the axes {self.names}" if self.names else f"{self.rank} axes with no names"
        raise InvalidArgument(
            f"{option} names the axis {key!r}, but {self.reference.uri} has {named};"
            f" use {'one of these, or ' if self.names else ''}a number below {self._own_rank}",
            "create",
        )

    def is_time_or_space(self, axis: int) -> bool:
        return bool(self.names) and self.names[axis].lower() in _TIME_OR_SPACE

    def is_space(self, axis: int) -> bool:
        return bool(self.names) and self.names[axis].lower() in _SPACE

    def is_of_reference(self, axis: int) -> bool:
        return axis < self._own_rank

    def label(self, axis: int) -> str:
        return f"axis {self.names[axis]!r}" if self.names else f"axis {axis}"

    def by_axis(self, values: Mapping[Axis, Any] | None, option: str) -> dict[int, Any]:
        found = {self.axis(key, option): value for key, value in (values or {}).items()}
        if len(found) < len(values or {}):
            raise InvalidArgument(f"{option} names an axis twice; keep one", "create")
        return found

    def per_axis(self, values: Sequence[Any] | Mapping[Axis, Any], option: str) -> list[Any]:
        """List the values by axis, with None for one that is left out."""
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
        """Match an array's axes to the frame's: by name, or else mostly as NumPy broadcasts."""
        if array not in self._axes:
            self._axes[array] = self._find_axes(array)
        return self._axes[array]

    def treat_like(self, array: Array, other: Array) -> None:
        """Give an array the axes of another, for which it stands."""
        self._axes[array] = self.axes_of(other)
        if other in self._only_first:
            self._only_first.add(array)

    def shares(self, array: Array, own: int) -> bool:
        """Whether an axis of the array is that of the frame, or only borrows its number."""
        return own == 0 or array not in self._only_first

    def lengths_of(self, array: Array) -> dict[int, int]:
        return dict(zip(self.axes_of(array), array.shape, strict=True))

    def check_cropped(self, array: Array, window: Sequence[int | None], picked: set[int]) -> None:
        """Refuse an array that lacks cropped axes, but may well be meant to have them."""
        lengths = self.lengths_of(array)
        lacking = [a for a in range(self._own_rank) if window[a] and a not in lengths]
        is_whole = not any(window[axis] or axis in picked for axis in lengths)
        fits = all(lengths.get(axis, 1) in (1, n) for axis, n in enumerate(self.reference.shape))
        if lacking and is_whole and not fits and not (self.names and array.dims):
            raise InvalidArgument(
                f"{array.uri} has shape {array.shape}, which fits neither end of"
                f" {self.reference.shape} of {self.reference.uri}, so it would not be cropped;"
                " name the axes of both, or take it whole with select={-1: slice(None)}",
                "create",
            )
        further = [a for a in lengths if not (self.is_of_reference(a) or window[a] or a in picked)]
        needed = Counter(self.reference.shape[axis] for axis in lacking)
        del needed[1]
        if needed and needed <= Counter(lengths[axis] for axis in further):
            raise InvalidArgument(
                f"{array.uri} has the axes {array.dims}, and {self.reference.uri} has"
                f" {self.reference.dims} of the same lengths, so their crops would not be aligned;"
                " give the same axes the same names, or take the others with a select of"
                " slice(None)",
                "create",
            )

    def _find_axes(self, array: Array) -> list[int]:
        if self.names and array.dims:
            numbers = [self._number(name, array) for name in array.dims]
            if None not in numbers:
                return [number or 0 for number in numbers]
        elif len(array.shape) <= self._own_rank:
            return list(range(self._own_rank - len(array.shape), self._own_rank))
        raise RankMismatch(
            f"{array.uri} has the axes {array.dims or array.shape}, which are not among those of"
            f" {self.reference.uri}, {self.names or self.reference.shape}; give it its own Loader",
            "create",
        )

    def _number(self, name: str, array: Array | None = None) -> int | None:
        """Find an axis by name. Some writers spell OME-Zarr's axes in capitals."""
        other = name.swapcase()
        is_distinct = len(name) > 1 or (array and other in (array.dims or ()))
        return self._numbers.get(name, None if is_distinct else self._numbers.get(other))

    def _follow_names(self, arrays: Sequence[Array]) -> None:
        """Line the named arrays up with each other, where the reference has no names."""
        numbers: dict[str, int] = {}
        for array in sorted(arrays, key=lambda each: -len(each.shape)):
            if not array.dims:
                continue
            if numbers.keys() >= set(array.dims):
                axes = [numbers[name] for name in array.dims]
                if len(set(axes)) == len(axes):
                    self._axes[array] = axes
            for name, axis in zip(array.dims, self.axes_of(array), strict=True):
                if numbers.setdefault(name, axis) != axis:
                    raise RankMismatch(
                        f"{array.uri} has {name!r} in another place than the other arrays, and"
                        f" {self.reference.uri} has no axis names to go by; name its axes",
                        "create",
                    )

    def _check_partly_named(self, arrays: Sequence[Array]) -> None:
        """Refuse partial names that contradict the order in which their arrays were lined up."""
        partly_named = [array for array in arrays if array._axes.some_dims]
        places: dict[str, tuple[int, Array]] = {}
        for array in [*partly_named, *arrays] if partly_named else ():
            names = array._axes.some_dims or array.dims or ()
            for name, axis in zip(names, self.axes_of(array), strict=False):
                if name and places.setdefault(name, (axis, array))[0] != axis:
                    raise RankMismatch(
                        f"{places[name][1].uri} and {array.uri} have the axis {name!r} in different"
                        " places, and not all their axes have names to line them up by; give each"
                        " axis a name of its own",
                        "create",
                    )


def _stored_shape(array: Array) -> Shape:
    return tuple(axis.stored_length for axis in array._view.axes) if array._view else array.shape


def _fits(
    shapes: set[tuple[Shape, Shape]],
    axes: list[int],
    relation: Callable[[int, int], bool] = operator.eq,
) -> bool:
    return all(relation(own[i], base[a]) for own, base in shapes for i, a in enumerate(axes))


def _axes_from_the_first(shapes: set[tuple[Shape, Shape]], is_mask: bool) -> list[int] | None:
    """The axes of an unnamed array whose first fits only the reference's first; else None.

    `shapes` has the two shapes in each source. Actions of (N, 7) go with frames of (N, 32, 32, 3).
    """
    ranks = {(len(own), len(base)) for own, base in shapes}
    if len(ranks) != 1:
        return None
    ((rank, base_rank),) = ranks
    if not 0 < rank < base_rank:
        return None
    last, first = list(range(base_rank - rank, base_rank)), list(range(rank))
    first_and_last = [0, *last[1:]]
    fits = functools.partial(_fits, shapes)
    if is_mask and fits(last[:1], lambda own, base: own in (1, base)) and not fits(first):
        return None
    if fits(last, lambda own, base: own in (1, base)):
        return None
    if fits(first):
        return first
    if fits(first_and_last) or (fits([0]) and not is_mask):
        return first_and_last
    # A mask may be coarser than the data, but is hardly finer where it need not be.
    if is_mask and not fits(last, operator.le):
        choices = [first, first_and_last] if fits([0]) else [first]
        return next((axes for axes in choices if fits(axes, operator.le)), None)
    return None


def checked_extents(option: str, value: Any, least: int) -> Extents:
    """Check a tuple or a dict of integers or None, and give it with plain integers."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        given = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
        if all(n is None or (is_integer(n) and least <= n < 2**53) for n in given.values()):
            plain = {axis: n if n is None else int(n) for axis, n in given.items()}
            return plain if isinstance(value, Mapping) else tuple(plain.values())
    raise ValueError(
        f"{option} must hold an integer of {least} or more for each axis, as a tuple or as a dict"
        f" by axis; not {value!r}"
    )
