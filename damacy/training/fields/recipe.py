"""The boxes that make one field of one kind of source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from damacy.dtype import FLOATS, ITEMSIZES, NUMPY_DTYPES, Dtype
from damacy.formats.cf import Packing
from damacy.hierarchy.array import packing_of
from damacy.plan.subsets import runs_of
from damacy.plan.tables import Adjust
from damacy.training.fields.field import is_scaled
from damacy.training.fields.frame import Frame
from damacy.training.fields.selection import Pick, Use

_NEW_AXIS = -1
_MAX_VOXELS = 2**31 - 1  # of one sample of a field: the kernel counts them in 32 bits
_MAX_BOXES = 1 << 16


class FlipsAndTurns(NamedTuple):
    """The axes that samples may be flipped along, and the two that they may be turned in."""

    flip: tuple[int, ...] = ()
    turn: tuple[int, ...] = ()


class Box(NamedTuple):
    row: tuple[Any, ...]  # of BOX
    sides: list[tuple[int, ...]]  # rows of SIDE
    missing: tuple[float, ...]


class StatisticsColumns(Enum):
    """What the columns of a field's `mean` and `std` stand for."""

    FOR_ALL = auto()
    BY_PLACE = auto()  # the channels of the output
    BY_CHANNEL = auto()  # those of the arrays, of which the window takes some


class FieldRecipe:
    """Finds a field's shape and boxes. Its axes take the order of `like`, another kind's recipe."""

    def __init__(
        self, uses: Sequence[Use], frame: Frame, dtype: Dtype, like: FieldRecipe | None
    ) -> None:
        picker = uses[0].picker
        field = picker.field
        self._field, self._picker, self._frame, self._dtype = field, picker, frame, dtype
        self._uses, self.arrays = uses, [use.array for use in uses]
        self.picks = [use.picks for use in uses]
        picker.check_axes({axis for picks in self.picks for axis in picks})

        self._axes: list[int] = self._axes_in_order()
        if like:
            self._axes = [axis for axis in like._axes if axis != _NEW_AXIS]
        self._stacked = isinstance(field.arrays, tuple)
        self._channel: int | None = like._channel if like else self._channel_axis()
        if self._channel == _NEW_AXIS:
            self._axes.insert(0, _NEW_AXIS)
        self._widths = [
            len(p[self._channel].indices) if self._channel in p else 1 for p in self.picks
        ]
        self.channels = sum(self._widths)
        self._lengths = [
            use.picks[self._channel or 0].length if use.follows(self._channel) else width
            for use, width in zip(uses, self._widths, strict=True)
        ]
        self.stored_channels = sum(self._lengths)  # of which the window may take a few
        self._extents = {axis: self._extent(axis) for axis in self._axes}
        self.shape = tuple(self._extents.values())
        if math.prod(self.shape) > _MAX_VOXELS:
            raise picker.refusal(f"has {self.shape} voxels a sample; keep it under 2**31")
        self._strides = {
            axis: ITEMSIZES[dtype] * math.prod(self.shape[i + 1 :])
            for i, axis in enumerate(self._axes)
        }

    @property
    def axes(self) -> tuple[tuple[int, ...], int | None]:
        """The frame's axis for each of the output's, or -1; and which of those has the channels."""
        has_channels = self._channel is not None and self._channel in self._axes
        return tuple(self._axes), self._axes.index(self._channel or 0) if has_channels else None

    @property
    def moving_channel_axis(self) -> int | None:
        """The channel axis, if the origin decides which channels are taken."""
        return self._channel if any(use.follows(self._channel) for use in self._uses) else None

    def boxes(
        self, number: int, column: int, columns: StatisticsColumns, moves: FlipsAndTurns
    ) -> list[Box]:
        """Cut the field into boxes. Its columns of `mean` and `std` start at `column`."""
        field, channel = self._field, self._channel
        turned = self._turned_strides(moves)
        adjust = Adjust.SCALE if is_scaled(field) else Adjust.CAST
        substitute = (
            self._bits(math.nan if field.missing is None else field.missing) if adjust else 0
        )
        constant = self._bits(self._picker.constant)
        boxes: list[Box] = []
        firsts = itertools.accumulate(self._widths, initial=0)
        stored_firsts = itertools.accumulate(self._lengths, initial=0)
        per_channel = columns is not StatisticsColumns.FOR_ALL
        for use, first, stored_first in zip(self._uses, firsts, stored_firsts, strict=False):
            member, picks = self._frame.members.index(use.name), use.picks
            packing = packing_of(use.array) if field.decode_cf else Packing()
            its_adjust = Adjust.SCALE_OTHER_SIGN if packing.other_sign else adjust
            values = packing.scale, packing.offset, substitute, constant
            lacking = [axis for axis in range(self._frame.rank) if axis not in picks]
            order = [*lacking, *picks]  # as the planner sees an array with fewer axes
            choices = [self._sides(axis, picks.get(axis), per_channel, turned) for axis in order]
            if len(boxes) + math.prod(map(len, choices)) > _MAX_BOXES:
                raise self._picker.refusal(
                    f"falls into more than {_MAX_BOXES} pieces; use ranges in place of index lists"
                )
            target = first * self._strides.get(channel, 0) if channel is not None else 0
            by_channel = columns is StatisticsColumns.BY_CHANNEL
            column_side = order.index(channel or 0) if by_channel and use.follows(channel) else -1
            for chosen in itertools.product(*choices):
                within = next((at for at, side in chosen if side[0] == channel), 0)
                place = (stored_first if by_channel else first) + (within if column_side < 0 else 0)
                its_column = column + (place if per_channel else 0), column_side
                row = member, number, target, self._dtype, its_adjust, *its_column, *values
                boxes.append(Box(row, [side for _, side in chosen], packing.missing))
        return boxes

    def _sides(
        self, axis: int, pick: Pick | None, per_channel: bool, turned: dict[int, int]
    ) -> list[tuple[int, tuple[int, ...]]]:
        pick = pick or Pick([0], 1, repeats=True)
        extent, stride = self._extents.get(axis, 1), self._strides.get(axis, 0)
        if pick.repeats:
            runs = [(0, 0, 0, 1 if axis == self._channel else extent)]
        else:
            runs = runs_of(pick.indices, singly=per_channel and axis == self._channel)
        output = extent, stride, turned.get(axis, stride)
        return [
            (at, (axis, pick.follows, *run, pick.length, pick.pad, at, *output))
            for at, *run in runs
        ]

    def _axes_in_order(self) -> list[int]:
        """Order the axes as stored, but the reference's as it has them, so that fields match.

        Channels stay first or last, as they are stored.
        """
        fullest_first = sorted(self.picks, key=len, reverse=True)
        kept = [axis for picks in fullest_first for axis, pick in picks.items() if pick.kept]
        axes, channels = list(dict.fromkeys(kept)), {use.channel_axis for use in self._uses}
        shared = {axis for axis in axes if self._frame.is_of_reference(axis)} - channels
        in_order = iter(sorted(shared))
        return [next(in_order) if axis in shared else axis for axis in axes]

    def _channel_axis(self) -> int | None:
        if self._field.channel_axis is not None:
            axis = self._frame.axis(self._field.channel_axis, "channel_axis")
            if axis not in self._axes:
                raise self._picker.refusal(f"has no {self._frame.label(axis)} for its channels")
            return axis
        own = [use.channel_axis for use in self._uses]
        listed = [a for a in self._axes if isinstance(self._picker.select.get(a), list)]
        candidates = [axis for axis in (*own, *listed) if axis in self._axes]
        return candidates[0] if candidates else _NEW_AXIS if self._stacked else None

    def _extent(self, axis: int) -> int:
        if axis == self._channel:
            return self.channels
        picks = [picks[axis] for picks in self.picks if axis in picks]
        extents = {len(pick.indices) for pick in picks if not pick.repeats} or {1}
        if len(extents) > 1:
            raise self._picker.refusal(
                f"stacks arrays of lengths {sorted(extents)} on {self._frame.label(axis)};"
                " make that its channel_axis, or give the arrays fields of their own"
            )
        return extents.pop()

    def _turned_strides(self, moves: FlipsAndTurns) -> dict[int, int]:
        if len(self.arrays) > 1 and self._channel in (*moves.flip, *moves.turn):
            raise self._picker.refusal("is stacked along an axis that is flipped or turned")
        if not moves.turn:
            return {}
        a, b = moves.turn
        if self._extents.get(a, 1) != self._extents.get(b, 1):
            raise self._picker.refusal(
                f"has the shape {self.shape}, which a quarter turn would change; make it as long"
                f" on {self._frame.label(a)} as on {self._frame.label(b)}, or leave turn out"
            )
        return {a: self._strides.get(b, 0), b: self._strides.get(a, 0)}

    def _bits(self, value: Any) -> int:
        """Encode a value as the bits of an output voxel."""
        dtype = NUMPY_DTYPES[self._dtype]
        if self._dtype in FLOATS:
            with np.errstate(over="ignore"):
                voxel = np.array(float(value)).astype(dtype)
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not (low <= value <= high and value == int(value)):
                raise self._picker.refusal(
                    f"is padded with {value!r}, which {dtype.name} cannot hold; widen its dtype"
                )
            voxel = np.array(int(value), dtype)
        return int.from_bytes(voxel.tobytes().ljust(8, b"\0"), "little", signed=True)
