"""Which voxels a field takes of each axis of each of its arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from damacy.errors import InvalidArgument
from damacy.hierarchy.array import Array
from damacy.hierarchy.group import some_of
from damacy.training.fields.expand import Pad
from damacy.training.fields.field import Field, arrays_of
from damacy.training.fields.frame import Frame


class Pick(NamedTuple):
    """The voxels that a field takes on one axis of one array."""

    indices: Sequence[int]
    length: int  # of the array; 1 on an axis that it lacks
    follows: bool = False  # the indices count from the origin
    pad: Pad = Pad.NONE
    kept: bool = True  # the output has this axis
    repeats: bool = False  # one voxel stands for the whole axis
    is_placed: bool = False  # by metadata, so its length may differ from the other arrays'

    @property
    def reach(self) -> tuple[int, int]:
        indices = self.indices
        ends = (indices[0], indices[-1]) if isinstance(indices, range) else indices
        return min(ends), max(ends)

    @property
    def spans(self) -> bool:
        """Whether the indices run the whole length of the axis, at their own spacing."""
        first, last = self.reach
        step = abs(self.indices.step) if isinstance(self.indices, range) else 1
        return last - first + step >= self.length

    def shifted(self, start: int) -> Pick:
        """Move the indices for an array whose first voxel is at `start`."""
        old = self.indices
        if isinstance(old, range):
            indices: Sequence[int] = range(old.start - start, old.stop - start, old.step)
        else:
            indices = [index - start for index in old]
        return self._replace(indices=indices, is_placed=True)


class Use(NamedTuple):
    """One array of one field."""

    picker: Picker
    name: str  # of the array in its source
    array: Array
    picks: dict[int, Pick]  # by the frame's axes, in the order of the array's

    @property
    def channel_axis(self) -> int | None:
        """The array's own, as an axis of the frame."""
        own = self.array._channel_axis
        return None if own is None else list(self.picks)[own]

    def follows(self, axis: int | None) -> bool:
        return axis is not None and axis in self.picks and self.picks[axis].follows


class Picker:
    """Applies one field's `select`, `offsets` and `pad` to the axes of its arrays."""

    def __init__(self, name: str, field: Field, frame: Frame, window: list[int | None]) -> None:
        self.name, self.field = name, field
        self.arrays = arrays_of(name, field)
        self._frame = frame
        self._window = window
        self.select = frame.by_axis(field.select, f"select of the field {name!r}")
        self.offsets = frame.by_axis(field.offsets, f"offsets of the field {name!r}")
        self._pads = dict.fromkeys(range(frame.rank), field.pad)
        if isinstance(field.pad, Mapping):
            self._pads = frame.by_axis(field.pad, f"pad of the field {name!r}")
        self.constant: Any = next((pad for pad in self._pads.values() if isinstance(pad, Real)), 0)
        if both := self.select.keys() & self.offsets.keys():
            raise self.refusal(f"has select and offsets on {frame.label(min(both))}; keep one")

    def refusal(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"the field {self.name!r} {problem}", "create")

    def check_axes(self, present: set[int]) -> None:
        if absent := (self.select.keys() | self.offsets.keys()) - present:
            raise self.refusal(
                f"has no {self._frame.label(min(absent))} to pick from; leave it out"
            )

    def pick(self, array: Array, own: int, axis: int, broadcasts: bool) -> Pick:
        """Choose the voxels on the array's axis `own`. With `broadcasts`, one may stand for all."""
        length = array.shape[own]
        if not length:
            raise self.refusal(f"reads {array.uri}, which is empty; leave that source out")
        if axis in self.select:
            chosen = self.select[axis]
            indices = self._selected(array, own, chosen)
            return Pick(indices, length, kept=not isinstance(chosen, int | str))
        offsets = self.offsets.get(axis, range(self._window[axis] or length))
        kept = not isinstance(offsets, int)
        if length == 1 and broadcasts:
            return Pick([0], 1, kept=kept, repeats=True)
        given = self._pads.get(axis)
        pad = Pad[given.upper()] if isinstance(given, str) else Pad(given is not None)
        return Pick(offsets if kept else [offsets], length, True, pad, kept)

    def _selected(self, array: Array, own: int, chosen: Any) -> Sequence[int]:
        length = array.shape[own]
        indices: Sequence[int]
        if isinstance(chosen, slice):
            indices = range(length)[chosen]
        elif isinstance(chosen, range) and min(chosen[0], chosen[-1]) >= 0:
            indices = chosen
        elif isinstance(chosen, range) and min(chosen[0], chosen[-1]) < -length:
            indices = []
        else:
            listed = [chosen] if isinstance(chosen, int | str) else chosen
            numbers = [self._channel(array, own, i) if isinstance(i, str) else i for i in listed]
            indices = [i + length if i < 0 else i for i in numbers]
        low, high = Pick(indices, length).reach if indices else (-1, -1)
        if low < 0 or high >= length:
            raise self.refusal(
                f"selects {chosen!r:.80} of an axis of length {length} in {array.uri};"
                " select indices within it"
            )
        return indices

    def _channel(self, array: Array, own: int, name: str) -> int:
        names = array.channels if array.channels and own == array._channel_axis else ()
        if names.count(name) != 1:
            raise self.refusal(
                f"selects {name!r}, but on that axis {array.uri} names {some_of(names)};"
                " select by index, or by a name that occurs once"
            )
        return names.index(name)
