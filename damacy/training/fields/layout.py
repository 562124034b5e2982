"""Where each field lies in a batch, and where samples may lie in each source.

Sources that are alike share their boxes, so a batch is made from a few tables in one call.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from damacy.dtype import ITEMSIZES, NUMPY_DTYPES, Dtype, can_deliver
from damacy.engine.planner import MAX_PLACEMENTS
from damacy.engine.views import ViewCrops
from damacy.errors import BudgetExceeded, DtypeMismatch, RankMismatch
from damacy.hierarchy.array import is_packed, packing_of
from damacy.plan.request import BatchRequest
from damacy.plan.tables import ADJUSTMENT, Crops
from damacy.training.compiled import expand
from damacy.training.fields.bounds import OriginBounds, origin_bounds
from damacy.training.fields.channels import align_channels
from damacy.training.fields.coordinates import check_coordinates
from damacy.training.fields.drawn import Drawn
from damacy.training.fields.expand import BOX, SIDE, Tables
from damacy.training.fields.field import Field, is_scaled
from damacy.training.fields.frame import Frame
from damacy.training.fields.kinds import SourceKind, free_axes
from damacy.training.fields.recipe import Box, FieldRecipe, FlipsAndTurns
from damacy.training.fields.selection import Picker, Use
from damacy.training.fields.sources import Source
from damacy.training.fields.statistics import Statistics, statistics_of
from damacy.training.fields.world.grid import SourceGrid
from damacy.training.fields.world.transforms import Transforms

_FIELD_ALIGNMENT = 256  # JAX copies what is less aligned


class Output(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of a sample
    dtype: Dtype
    axes: tuple[int, ...]  # of the frame; -1 for a new one, along which arrays are stacked
    channel: int | None  # which of `axes` has the channels
    start: int = 0  # in the batch

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZES[self.dtype]


class Resampling(Protocol):
    """Makes the requests instead, if samples are resampled. See resampling/resampler.py."""

    def request(self, layout: BatchLayout, drawn: Drawn) -> BatchRequest: ...

    def box_bytes(self, batch_size: int) -> int: ...


class BatchLayout:
    """Lays the fields out in a batch, and turns drawn samples into requests for the engine.

    `origins_are_given` is true for the user's own samples.
    """

    def __init__(
        self,
        grids: Sequence[SourceGrid],
        fields: Mapping[str, Field],
        frame: Frame,
        window: list[int | None],
        moves: FlipsAndTurns,
        batch_size: int,
        origins_are_given: bool,
    ) -> None:
        self.grids, self.frame, self.moves = grids, frame, moves
        self.sources = sources = [grid.stand_ins for grid in grids]
        self.resampler: Resampling | None = None
        self.pickers = {name: Picker(name, each, frame, window) for name, each in fields.items()}
        for picker in self.pickers.values():
            _check_unpacked(picker, sources)
        self.positions = [grid.positions for grid in grids]
        pickers = self.pickers.values()
        decoded = {name for each in pickers if each.field.decode_cf for name in each.arrays}
        self._packings = {s[n].uri: s[n]._stated_packing for s in sources for n in decoded}
        self._kinds, self._kind_numbers = self._sort_into_kinds(decoded)
        dtypes = {name: self._dtype(picker) for name, picker in self.pickers.items()}

        self.free_axes = free = free_axes(self._kinds, frame, window)
        self.window = [1 if axis in free else extent for axis, extent in enumerate(window)]
        for use in self._kinds[0].uses:
            frame.check_cropped(use.array, self.window, {*use.picker.select, *use.picker.offsets})
        align_channels([kind.uses for kind in self._kinds], self.window, origins_are_given)
        self._windows = [kind.align(self.window) for kind in self._kinds]
        bounds = [
            origin_bounds(kind.uses, frame, its_window, kind.lengths)
            for kind, its_window in zip(self._kinds, self._windows, strict=True)
        ]
        kinds = self._kind_numbers
        self.bounds = OriginBounds(
            *(np.array(column)[kinds] for column in zip(*bounds, strict=True))
        )
        self._keep_within()
        labelled = ((g.stored, self.kind_of(n), g.by_coordinates) for n, g in enumerate(grids))
        check_coordinates(labelled, frame, self.window)
        extents = [
            [extent or kind.lengths.get(axis, 1) for axis, extent in enumerate(its_window)]
            for kind, its_window in zip(self._kinds, self._windows, strict=True)
        ]
        self.transforms = Transforms(np.array(extents, float)[kinds], moves.turn, grids)
        recipes = [self._recipes(self._kinds[0], dtypes, {})]
        recipes += [self._recipes(kind, dtypes, recipes[0]) for kind in self._kinds[1:]]

        outputs = [
            Output(
                name, self._shape(name, [r[name] for r in recipes]), dtype, *recipes[0][name].axes
            )
            for name, dtype in dtypes.items()
        ]
        self.outputs, self.nbytes = _laid_out(outputs, batch_size)
        self._sample_bytes = sum(output.sample_bytes for output in outputs)

        array_of = self._number_arrays()
        statistics = {
            name: statistics_of(
                picker, [r[name] for r in recipes], frame, self.bounds, origins_are_given
            )
            for name, picker in self.pickers.items()
        }
        self._channel_starts: dict[tuple[str, int], dict[int, int]] = {
            (name, each.fixed_axis): {}
            for name, each in statistics.items()
            if each.fixed_axis is not None
        }
        boxes, ends = self._boxes(recipes, list(statistics.values()))
        mean, std, low, high = np.concatenate([s.values for s in statistics.values()], axis=2)
        self.tables = Tables(
            np.array([box.row for box in boxes], BOX),
            np.array([side for box in boxes for side in box.sides], SIDE),
            _missing_values(boxes),
            np.column_stack([ends[:-1], ends[1:]])[kinds],
            np.array(array_of),
            mean,
            std,
            low,
            high,
            np.array([output.start for output in self.outputs]),
            np.array([output.sample_bytes for output in self.outputs]),
        )
        self._crops_per_sample = int(np.diff(ends).max())

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets new room for what `request` writes, which may be running meanwhile."""
        return vars(self) | {
            "_local": np.full_like(self._local, -1),
            "_used": np.empty_like(self._used),
            "_channel_starts": {key: {} for key in self._channel_starts},
        }

    def with_batch_size(self, batch_size: int) -> BatchLayout:
        """A copy, which another thread may use."""
        other = copy.copy(self)
        other.outputs, other.nbytes = _laid_out(self.outputs, batch_size)
        starts = np.array([output.start for output in other.outputs])
        other.tables = self.tables._replace(field_start=starts)
        return other

    def request(self, drawn: Drawn) -> BatchRequest:
        self._check_channels(drawn)
        if self.resampler:
            return self.resampler.request(self, drawn)
        return self.expanded(self.tables, drawn)

    def box_bytes(self, batch_size: int) -> int:
        """The scratch that a batch is resampled from; 0 if it is not."""
        return self.resampler.box_bytes(batch_size) if self.resampler else 0

    def expanded(self, tables: Tables, drawn: Drawn) -> BatchRequest:
        """The crops of these samples, whose boxes are in `tables`."""
        count, rank = drawn.origin.shape
        samples = drawn.source, drawn.origin, drawn.mirrored, drawn.exchanged
        more_missing = tables.missing.shape[1] - 1
        while True:
            capacity = min(count * self._crops_per_sample, MAX_PLACEMENTS)
            array, target, dtype = np.empty((3, capacity), np.int64)
            start, extent, stride, taken, step = np.empty((5, capacity, rank), np.int64)
            adjustment = np.empty((capacity, len(ADJUSTMENT) + more_missing), np.int64)
            crops = Crops(array, start, extent, target, stride, dtype, taken, step, adjustment)
            rows, arrays = expand(tables, *samples, crops, self._local, self._used)
            if rows <= capacity:
                break
            if capacity == MAX_PLACEMENTS:
                raise BudgetExceeded(
                    f"index lists and padding cut one batch into more than {capacity} pieces;"
                    " use smaller batches, ranges in place of lists, or less padding"
                )
            self._crops_per_sample *= 2
        crops = Crops(*(column[:rows] for column in crops))
        if self._views:
            uris, crops = self._views.stored(self._used[:arrays], crops)
        else:
            uris = [self._uris[number] for number in self._used[:arrays].tolist()]
        nbytes = count * self._sample_bytes
        return BatchRequest(
            uris, crops, (count,), nbytes, mixed_ranks=True, packings=self._packings
        )

    @property
    def starts(self) -> dict[str, list[int]]:
        """By URI, where the first voxel of each shifted array lies on the axes of origins."""
        starts: dict[str, list[int]] = {}
        for source, positions in zip(self.sources, self.positions, strict=True):
            firsts = {array.uri: array._voxels for array in reversed(source.values())}
            for (name, axis), position in positions.items():
                if position.shift and firsts[source[name].uri] == source[name]._voxels:
                    starts.setdefault(source[name].uri, [0] * self.frame.rank)[axis] = (
                        position.shift
                    )
        return starts

    @property
    def subsets(self) -> tuple[Any, ...]:
        """What the sources' views take of their arrays, for a state's digest. Empty if none do."""
        taken = tuple(
            [a._view and a._view.listed() for a in each.stored.values()] for each in self.grids
        )
        return taken if any(map(any, taken)) else ()

    def kind_of(self, source: int) -> SourceKind:
        return self._kinds[self._kind_numbers[source]]

    def covered(self, source: int, axis: int) -> tuple[int, int]:
        """The first voxel that a window can hold, and that after the last."""
        low, high, length, wraps = (int(column[source, axis]) for column in self.bounds)
        extent = self._windows[self._kind_numbers[source]][axis]
        if not extent:
            return 0, self.kind_of(source).lengths[axis]
        return low, length if wraps else min(high + extent, length)

    def _keep_within(self) -> None:
        """Narrow the bounds to the array that `within` names. A longer window starts with it."""
        low, high, length, wraps = self.bounds
        for source, grid in enumerate(self.grids):
            for axis, voxels in grid.within.items():
                at = source, axis
                if (extent := self.window[axis]) and voxels != range(length[at]):
                    longer = max(extent - len(voxels), 0)
                    low[at] = max(low[at], min(voxels.start, max(high[at], voxels.start - longer)))
                    high[at] = min(high[at], voxels.stop - extent + longer)
                    wraps[at] = False

    def _number_arrays(self) -> list[list[int]]:
        """Number the distinct arrays and views. Gives the numbers by source and member."""
        members = [[grid.stored[name] for name in self.frame.members] for grid in self.grids]
        arrays = {array._voxels: array for of_source in members for array in of_source}
        numbers = {voxels: number for number, voxels in enumerate(arrays)}
        self._uris = [array.uri for array in arrays.values()]
        self._local, self._used = np.full(len(arrays), -1), np.empty(len(arrays), np.int64)
        self._views = None
        if any(array._view for array in arrays.values()):
            self._views = ViewCrops([(a.uri, a._subset) for a in arrays.values()], self.frame.rank)
        return [[numbers[array._voxels] for array in of_source] for of_source in members]

    def _sort_into_kinds(self, decoded: set[str]) -> tuple[list[SourceKind], list[int]]:
        """Group the sources that are alike. Gives the kinds, and the number of each source's."""
        pickers = self.pickers.values()
        known: dict[Hashable, int] = {}
        kinds: list[SourceKind] = []
        numbers = []
        for source, positions in zip(self.sources, self.positions, strict=True):
            packings = [packing_of(source[name]) for name in decoded]
            key = SourceKind.key(source, positions, self.frame), *packings
            numbers.append(known.setdefault(key, len(kinds)))
            if numbers[-1] == len(kinds):
                self._check_axes(source)
                kinds.append(SourceKind(source, positions, pickers, self.frame))
        return kinds, numbers

    def _check_axes(self, source: Source) -> None:
        for name in self.frame.members:
            array, first = source[name], self.sources[0][name]
            if set(self.frame.axes_of(array)) != set(self.frame.axes_of(first)):
                raise RankMismatch(
                    f"{array.uri} has the axes {array.dims or array.shape}, but {first.uri}"
                    f" has {first.dims or first.shape}; give sources the same axes",
                    "create",
                )

    def _dtype(self, picker: Picker) -> Dtype:
        name, field = picker.name, picker.field
        arrays = [kind.source[each] for kind in self._kinds for each in picker.arrays]
        held = {Dtype.coerce(array.dtype): array for array in arrays}
        if field.dtype is not None:
            dtype = Dtype.coerce(field.dtype)
            unfit = [array for own, array in held.items() if not can_deliver(own, dtype)]
        else:
            dtype = Dtype.F32 if is_scaled(field) else next(iter(held))
            unfit = [] if is_scaled(field) else list(held.values())[1:]
        if unfit:
            raise DtypeMismatch(
                f"{unfit[0].uri} holds {unfit[0].dtype}, but the field {name!r} is"
                f" {NUMPY_DTYPES[dtype].name}; give its Field a dtype that holds all its arrays'"
                " values exactly, or a float",
                "create",
            )
        return dtype

    def _recipes(
        self, kind: SourceKind, dtypes: dict[str, Dtype], like: Mapping[str, FieldRecipe]
    ) -> dict[str, FieldRecipe]:
        uses: dict[str, list[Use]] = {name: [] for name in dtypes}
        for use in kind.uses:
            uses[use.picker.name].append(use)
        return {n: FieldRecipe(uses[n], self.frame, dtypes[n], like.get(n)) for n in dtypes}

    def _shape(self, name: str, recipes: Sequence[FieldRecipe]) -> tuple[int, ...]:
        first = recipes[0]
        for other in recipes:
            if other.shape != first.shape:
                raise self.pickers[name].refusal(
                    f"has the shape {first.shape} for {first.arrays[0].uri}, and {other.shape} for"
                    f" {other.arrays[0].uri}; give each axis that differs an extent in `shape`"
                )
        return first.shape

    def _boxes(
        self, recipes: Sequence[dict[str, FieldRecipe]], statistics: Sequence[Statistics]
    ) -> tuple[list[Box], list[int]]:
        """List the boxes of all kinds of source, and where each kind's end."""
        boxes: list[Box] = []
        ends = [0]
        for of_kind in recipes:
            column = 0
            for number, (recipe, each) in enumerate(zip(of_kind.values(), statistics, strict=True)):
                boxes += recipe.boxes(number, column, each.columns, self.moves)
                column += each.values.shape[2]
            ends.append(len(boxes))
        return boxes, ends

    def _check_channels(self, drawn: Drawn) -> None:
        """Refuse samples that start at other channels than those that the statistics are for."""
        for (name, axis), firsts in self._channel_starts.items():
            starts = zip(drawn.source.tolist(), drawn.origin[:, axis].tolist(), strict=True)
            if any(firsts.setdefault(source, start) != start for source, start in starts):
                raise self.pickers[name].refusal(
                    "has a mean, std or clip for each channel of a sample, but the samples start at"
                    f" different places on {self.frame.label(axis)}; give a value for each channel"
                    " of the arrays"
                )


def _laid_out(outputs: Sequence[Output], batch_size: int) -> tuple[list[Output], int]:
    """Give each its start. Also gives the bytes of a batch."""
    placed, nbytes = [], 0
    for output in outputs:
        start = -(-nbytes // _FIELD_ALIGNMENT) * _FIELD_ALIGNMENT
        placed.append(output._replace(start=start))
        nbytes = start + batch_size * output.sample_bytes
    return placed, nbytes


def _check_unpacked(picker: Picker, sources: Sequence[Source]) -> None:
    """Demand `decode_cf` on a packed array: statistics may be of stored or decoded values."""
    if picker.field.decode_cf is None and is_scaled(picker.field):
        arrays = (source[name] for source in sources for name in picker.arrays)
        if packed := next(filter(is_packed, arrays), None):
            raise picker.refusal(
                f"has mean, std, clip or missing, and {packed.uri} is packed or masked by the CF"
                " conventions; pass decode_cf=True to apply them to the decoded values, or"
                " decode_cf=False for the stored ones"
            )


def _missing_values(boxes: Sequence[Box]) -> Any:
    width = max(1, *(len(box.missing) for box in boxes))
    return np.array([box.missing + (math.nan,) * (width - len(box.missing)) for box in boxes])
