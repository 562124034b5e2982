"""The boxes that make one field of one kind of source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from damacy.dtype import FLOATS, ITEMSIZES, NUMPY_DTYPES, Dtype
from damacy.plan.tables import Adjust
from damacy.training.cf import Packing, packing_of
from damacy.training.field import Field, is_scaled
from damacy.training.frame import Frame
from damacy.training.nodes import Array
from damacy.training.picks import Pick, Picker, runs_of

_NEW_AXIS = -1
_MAX_VOXELS = 2**31 - 1  # of one sample of a field: the kernel counts them in 32 bits
_MAX_BOXES = 1 << 16


class Moves(NamedTuple):
    """The axes that samples may be flipped along, and the two that they may be turned in."""

    flip: tuple[int, ...] = ()
    turn: tuple[int, ...] = ()


class Box(NamedTuple):
    row: tuple[Any, ...]  # of BOX
    sides: list[tuple[int, ...]]  # rows of SIDE
    missing: tuple[float, ...]


class FieldRecipe:
    def __init__(
        self,
        field: Field,
        picker: Picker,
        arrays: Sequence[Array],
        frame: Frame,
        longest: Sequence[int],
        dtype: Dtype,
    ) -> None:
        self._field, self._picker, self._frame, self._dtype = field, picker, frame, dtype
        self.arrays = arrays
        self.picks: list[dict[int, Pick]] = []  # for each array, by the frame's axes
        for array in arrays:
            axes = enumerate(frame.axes_of(array))
            self.picks.append({a: picker.pick(array, own, a, longest[a]) for own, a in axes})
        picker.check_axes({axis for picks in self.picks for axis in picks})

        fullest_first = sorted(self.picks, key=len, reverse=True)
        kept = [axis for picks in fullest_first for axis, pick in picks.items() if pick.kept]
        self._axes = list(dict.fromkeys(kept))
        self._stacked = isinstance(field.arrays, tuple)
        self._channel = self._channel_axis()
        if self._channel == _NEW_AXIS:
            self._axes.insert(0, _NEW_AXIS)
        self._widths = [
            len(p[self._channel].indices) if self._channel in p else 1 for p in self.picks
        ]
        self.channels = sum(self._widths)
        self._extents = {axis: self._extent(axis) for axis in self._axes}
        self.shape = tuple(self._extents.values())
        if math.prod(self.shape) > _MAX_VOXELS:
            raise picker.refusal(f"has {self.shape} voxels a sample; keep it under 2**31")
        self._strides = {
            axis: ITEMSIZES[dtype] * math.prod(self.shape[i + 1 :])
            for i, axis in enumerate(self._axes)
        }

    def boxes(
        self, number: int, members: Sequence[int], column: int, per_channel: bool, moves: Moves
    ) -> list[Box]:
        """The field's columns of `mean` and `std` start at `column`."""
        field, channel = self._field, self._channel
        turned = self._turned_strides(moves)
        adjust = Adjust.SCALE if is_scaled(field) else Adjust.CAST
        substitute = (
            self._bits(math.nan if field.missing is None else field.missing) if adjust else 0
        )
        constant = self._bits(self._picker.constant)
        boxes: list[Box] = []
        firsts = itertools.accumulate(self._widths, initial=0)
        for array, member, picks, first in zip(
            self.arrays, members, self.picks, firsts, strict=False
        ):
            packing = packing_of(array) if field.decode_cf else Packing()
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
            for chosen in itertools.product(*choices):
                within = next((at for at, side in chosen if side[0] == channel), 0)
                its_column = column + (first + within if per_channel else 0)
                row = member, number, target, self._dtype, its_adjust, its_column, -1, *values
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

    def _channel_axis(self) -> int | None:
        if self._field.channel_axis is not None:
            axis = self._frame.axis(self._field.channel_axis, "channel_axis")
            if axis not in self._axes:
                raise self._picker.refusal(f"has no {self._frame.label(axis)} for its channels")
            return axis
        own = [
            list(picks)[array._channel_axis]
            for array, picks in zip(self.arrays, self.picks, strict=True)
            if array._channel_axis is not None
        ]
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

    def _turned_strides(self, moves: Moves) -> dict[int, int]:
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
        """Of an output voxel."""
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
