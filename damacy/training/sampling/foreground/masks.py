"""Where a foreground mask lies in its source, and which of its voxels a crop can cover."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from damacy.agent.arrays import Ints
from damacy.errors import InvalidArgument
from damacy.hierarchy.array import is_packed, packing_of
from damacy.plan.subsets import SubsetAxis
from damacy.training.fields.layout import BatchLayout
from damacy.training.fields.positions import REMEDY, Position, bases_of
from damacy.training.sampling.foreground.parts import MaskPart

_ROUNDING = 1e-6  # of a mask's voxel


def _ends(axis: SubsetAxis) -> tuple[float, float]:
    """Where a view starts and stops, as shares of the stored axis."""
    first, last = axis.indices[0], axis.indices[-1]
    start, stop = (first, last + 1) if first <= last else (first + 1, last)
    return start / axis.stored_length, stop / axis.stored_length


class Mask:
    """Places one source's mask. The lists have an entry for each axis of the frame."""

    def __init__(self, layout: BatchLayout, source: int, name: str, part: MaskPart) -> None:
        self.array, self.scanned = part.placed, part.scanned
        self._layout, self._source, self._name = layout, source, name
        self._kind = layout.kind_of(source)
        self._positions = layout.positions[source] | layout.grids[source].mask_positions
        readers = [use.picker.field for use in self._kind.uses if use.name == name]
        is_decoded = is_packed(self.array) and all(each.decode_cf is not False for each in readers)
        self._packing = packing_of(self.array) if is_decoded else None
        rank, lengths = layout.frame.rank, layout.bounds.length[source].tolist()
        self.shape, self.strides = [1] * rank, [1] * rank
        self.starts, self.steps = [0.0] * rank, [float(length) for length in lengths]
        self.tells_places = [False] * rank
        self._reach: dict[int, tuple[Ints, Ints]] = {}  # stretches of voxels, as starts and stops
        for own, axis in enumerate(layout.frame.axes_of(self.array)):
            length = self.shape[axis] = max(self.array.shape[own], 1)
            self.strides[axis] = max(math.prod(self.array.shape[own + 1 :]), 1)
            self.steps[axis] /= length  # with no position, it is stretched over the data
            is_place = layout.window[axis] and own != self.array._channel_axis
            if part.placed_axes[own] in part.selected and not is_place:
                continue
            if position := self._position(axis):
                if any(use.follows(axis) for use in self._kind.uses):
                    self.starts[axis], self.steps[axis] = position.start, position.step
            elif length == 1:
                continue
            elif own != self.array._channel_axis:
                self._check_stretch(own, axis)
                self._check_views(own, axis)
            self.tells_places[axis] = True
            self._limit(axis, own == self.array._channel_axis, position)
        self._offsets = part.offsets()
        # Where its voxels cut through those of a grid, an output voxel has the value at its centre.
        self.cuts_voxels = [
            (name, axis) in layout.grids[source].mask_positions and bool(start % 1 or step % 1)
            for axis, (start, step) in enumerate(zip(self.starts, self.steps, strict=True))
        ]

    @property
    def settings(self) -> tuple[object, ...]:
        """All that a scan of it depends on, but for what is stored."""
        scanned = self.scanned.uri, str(self.scanned.dtype), self.scanned._subset, self._packing
        return scanned, self.shape, self.strides, self._offsets, list(self._reach.items())

    @property
    def is_limited(self) -> bool:
        return bool(self._reach)

    def decoded(self, stored: Any) -> Any:
        return self._packing.decode(stored) if self._packing else stored

    def from_scanned(self, voxels: Ints) -> Ints:
        """Flat indices in the part that is scanned, as flat indices in the mask."""
        if not self._offsets:
            return voxels
        indices = np.unravel_index(voxels, self.scanned.shape)
        placed: Ints = np.sum([by[i] for by, i in zip(self._offsets, indices, strict=True)], axis=0)
        return placed

    def is_in_reach(self, voxels: Ints) -> Any:
        """Whether a crop can cover the voxel, for each flat index."""
        inside = np.full(len(voxels), True)
        for axis, (starts, stops) in self._reach.items():
            index = voxels // self.strides[axis] % self.shape[axis]
            stretch = starts.searchsorted(index, side="right") - 1
            inside &= (stretch >= 0) & (index < stops[stretch])
        return inside

    def _position(self, axis: int) -> Position | None:
        position = self._positions.get((self._name, axis))
        if position is None:
            return None
        length = self._kind.lengths[axis]
        if (
            self.shape[axis] == 1
            and position.start <= 0
            and position.start + position.step >= length
        ):
            return None
        covers = position.covers(self.shape[axis], length)
        if not (math.isfinite(position.start) and (position.is_stated or covers)):
            frame = self._layout.frame
            raise InvalidArgument(
                f"by its OME-Zarr scale, the mask {self.array.uri} does not span its source on"
                f" {frame.label(axis)}, and no translation says which part it covers; {REMEDY}",
                "create",
            )
        return position

    def _check_stretch(self, own: int, axis: int) -> None:
        """Refuse a translated mask of another size than the data, where that has no placement."""
        if not (placement := self.array.placement) or not placement.scale[own]:
            return
        scale, finest = placement.scale[own], (placement.finest_scale or placement.scale)[own]
        position = Position(0.0, scale / (finest or scale))
        length = self._kind.lengths[axis]
        fits = self.shape[axis] == length or position.covers(self.shape[axis], length)
        if abs(placement.translation[own]) >= abs(scale) / 2 and not fits:
            raise InvalidArgument(
                f"the mask {self.array.uri} has a translation, but the arrays of its source have no"
                " OME-Zarr scale to place it by; give them one, or stretch the mask over them"
                " with array.without_placement()",
                "create",
            )

    def _check_views(self, own: int, axis: int) -> None:
        """Refuse to stretch a mask over a view of another part of the data."""
        source, frame = self._layout.sources[self._source], self._layout.frame
        if not (base := bases_of(source, frame).get(axis)):
            return
        data = source[base[0]]
        ours, theirs = (
            self.array._subset.axes[own],
            data._subset.axes[frame.axes_of(data).index(axis)],
        )
        is_cut_out = ours.stored_length != theirs.stored_length and self.shape[axis] == base[1]
        if is_cut_out or (ours.is_whole and theirs.is_whole):  # the first lines up by index
            return
        misfit = np.abs(np.subtract(_ends(ours), _ends(theirs))).max()
        if misfit * min(ours.stored_length, theirs.stored_length) >= 1 - _ROUNDING:
            raise InvalidArgument(
                f"the mask ({self.array._label}) and {data._label} show different parts of"
                f" {frame.label(axis)}; select the same part of both",
                "create",
            )

    def _limit(self, axis: int, is_channel: bool, position: Position | None) -> None:
        uses = [use for use in self._kind.uses if axis in use.picks]
        uses = [use for use in uses if not use.picks[axis].repeats]
        own = [use for use in uses if use.array._voxels == self.array._voxels]
        length, ends = self.shape[axis], []
        if own and not any(use.follows(axis) for use in own):
            indices = np.concatenate([use.picks[axis].indices for use in own])
            ends.append([indices, indices + 1])
        elif not uses or is_channel or any(use.channel_axis == axis for use in uses):
            return  # its channels are not those of the data
        elif any(use.follows(axis) for use in uses):
            if not (position or self._layout.window[axis]):
                return
            window = np.array(self._layout.covered(self._source, axis))[:, None]
            ends.append((window - self.starts[axis]) / self.steps[axis])
        else:
            for use in uses:
                pick, at = use.picks[axis], self._positions.get((use.name, axis))
                selected = np.array(pick.indices) + np.array([[0], [1]])
                if position and at:
                    ends.append((at.start + at.step * selected - position.start) / position.step)
                else:
                    ends.append(selected * (length / pick.length))
        low, high = np.sort(np.hstack(ends), axis=0).clip(0, length)
        order = low.argsort()
        starts = np.floor(low[order] + _ROUNDING).astype(np.int64)
        stops = np.maximum.accumulate(np.ceil(high[order] - _ROUNDING).astype(np.int64))
        if starts[0] > 0 or stops[-1] < length or (starts[1:] > stops[:-1]).any():
            self._reach[axis] = starts, stops
