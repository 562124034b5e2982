"""Where each field lies in a batch, and where samples may lie in each source.

Sources that are alike share their boxes, so a batch is made from a few tables in one call.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from damacy.dtype import ITEMSIZES, NUMPY_DTYPES, Dtype, can_deliver
from damacy.engine.planner import MAX_PLACEMENTS, Request
from damacy.errors import BudgetExceeded, DtypeMismatch, InvalidArgument, RankMismatch
from damacy.plan.tables import ADJUSTMENT, Crops
from damacy.training.cf import is_packed, packing_of
from damacy.training.expand import BOX, SIDE, Tables, expand
from damacy.training.field import Field, is_scaled
from damacy.training.frame import Frame
from damacy.training.picks import Picker
from damacy.training.recipe import Box, FieldRecipe, Moves
from damacy.training.room import Room, room_in
from damacy.training.sources import Source

if TYPE_CHECKING:
    from damacy.training.draws import Drawn

_FIELD_ALIGNMENT = 256  # JAX copies what is less aligned


class Output(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of a sample
    dtype: Dtype
    start: int  # in the batch


def names_in(fields: Mapping[str, Field]) -> dict[str, Sequence[str]]:
    """The arrays of each field."""
    given = {name: field.arrays or name for name, field in fields.items()}
    return {name: [each] if isinstance(each, str) else each for name, each in given.items()}


class Layout:
    def __init__(
        self,
        sources: Sequence[Source],
        fields: Mapping[str, Field],
        frame: Frame,
        window: list[int | None],
        moves: Moves,
        batch_size: int,
    ) -> None:
        self.sources, self.frame, self.window, self.moves = sources, frame, window, moves
        self._fields, self._names = fields, names_in(fields)
        self._members = list(dict.fromkeys(n for names in self._names.values() for n in names))
        self._pickers = {name: Picker(name, each, frame, window) for name, each in fields.items()}
        self._packed = {n for name, f in fields.items() if f.decode_cf for n in self._names[name]}

        self._check_unpacked()

        numbers: dict[Hashable, tuple[int, Source]] = {}
        kinds = [numbers.setdefault(self._kind(s), (len(numbers), s))[0] for s in sources]
        examples = [source for _, source in numbers.values()]
        self._check_ranks(examples)
        dtypes = {name: self._dtype(name, examples) for name in fields}
        recipes = [self._recipes(source, dtypes) for source in examples]
        rooms = [room_in(each.values(), frame, window) for each in recipes]
        self.room = Room(*(np.array(column)[kinds] for column in zip(*rooms, strict=True)))

        self.outputs: list[Output] = []
        self.nbytes = 0
        sample_bytes = []
        for name, dtype in dtypes.items():
            shape = self._shape(name, [each[name] for each in recipes])
            start = -(-self.nbytes // _FIELD_ALIGNMENT) * _FIELD_ALIGNMENT
            self.outputs.append(Output(name, shape, dtype, start))
            sample_bytes.append(math.prod(shape) * ITEMSIZES[dtype])
            self.nbytes = start + batch_size * sample_bytes[-1]
        self._sample_bytes = sum(sample_bytes)

        uris: dict[str, int] = {}
        array_of = [[uris.setdefault(s[n].uri, len(uris)) for n in self._members] for s in sources]
        self._uris = list(uris)
        self._local, self._used = np.full(len(uris), -1), np.empty(len(uris), np.int64)
        means, stds = zip(*(self._statistics(*each) for each in recipes[0].items()), strict=True)
        boxes, ends = self._boxes(recipes, [mean.shape[1] for mean in means])
        self._tables = Tables(
            np.array([box.row for box in boxes], BOX),
            np.array([side for box in boxes for side in box.sides], SIDE),
            _missing_values(boxes),
            np.column_stack([ends[:-1], ends[1:]])[kinds],
            np.array(array_of),
            np.ascontiguousarray(np.hstack(means)),
            np.ascontiguousarray(np.hstack(stds)),
            np.array([output.start for output in self.outputs]),
            np.array(sample_bytes),
        )
        self._crops_per_sample = int(np.diff(ends).max())

    def request(self, drawn: Drawn) -> Request:
        count, rank = drawn.origin.shape
        samples = drawn.source, drawn.origin, drawn.mirrored, drawn.exchanged
        more_missing = self._tables.missing.shape[1] - 1
        while True:
            room = min(count * self._crops_per_sample, MAX_PLACEMENTS)
            array, target, dtype = np.empty((3, room), np.int64)
            start, extent, stride, taken, step = np.empty((5, room, rank), np.int64)
            adjustment = np.empty((room, len(ADJUSTMENT) + more_missing), np.int64)
            crops = Crops(array, start, extent, target, stride, dtype, taken, step, adjustment)
            rows, arrays = expand(self._tables, *samples, crops, self._local, self._used)
            if rows <= room:
                break
            if room == MAX_PLACEMENTS:
                raise BudgetExceeded(
                    f"index lists and padding cut one batch into more than {room} pieces;"
                    " use smaller batches, ranges in place of lists, or less padding"
                )
            self._crops_per_sample *= 2
        uris = [self._uris[number] for number in self._used[:arrays].tolist()]
        crops = Crops(*(column[:rows] for column in crops))
        return Request(uris, crops, (count,), count * self._sample_bytes, mixed_ranks=True)

    def _check_unpacked(self) -> None:
        """Statistics may be of stored values or of decoded ones, and only the user knows."""
        for name, field in self._fields.items():
            if field.decode_cf is None and is_scaled(field):
                arrays = (source[each] for source in self.sources for each in self._names[name])
                if packed := next(filter(is_packed, arrays), None):
                    raise self._pickers[name].refusal(
                        f"has mean, std or missing, and {packed.uri} is packed or masked by the CF"
                        " conventions; pass decode_cf=True to apply them to the decoded values, or"
                        " decode_cf=False for the stored ones"
                    )

    def _kind(self, source: Source) -> Hashable:
        arrays = [source[name] for name in self._members]
        packings = [packing_of(source[name]) for name in self._packed]
        return *((a.shape, a.dtype, a.dims, a.channels, a._channel_axis) for a in arrays), *packings

    def _check_ranks(self, examples: Sequence[Source]) -> None:
        for name in self._members:
            first = examples[0][name]
            for array in (source[name] for source in examples):
                if self.frame.axes_of(array) != self.frame.axes_of(first):
                    raise RankMismatch(
                        f"{array.uri} has the axes {array.dims or array.shape}, but {first.uri}"
                        f" has {first.dims or first.shape}; give sources the same axes",
                        "create",
                    )

    def _dtype(self, name: str, examples: Sequence[Source]) -> Dtype:
        field = self._fields[name]
        held = {Dtype.coerce(s[n].dtype): s[n] for s in examples for n in self._names[name]}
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

    def _recipes(self, source: Source, dtypes: dict[str, Dtype]) -> dict[str, FieldRecipe]:
        longest = [1] * self.frame.rank
        for array in (source[name] for name in self._members):
            for axis, length in zip(self.frame.axes_of(array), array.shape, strict=True):
                longest[axis] = max(longest[axis], length)
        recipes = {}
        for name, field in self._fields.items():
            arrays, picker = [source[each] for each in self._names[name]], self._pickers[name]
            recipes[name] = FieldRecipe(field, picker, arrays, self.frame, longest, dtypes[name])
        return recipes

    def _shape(self, name: str, recipes: Sequence[FieldRecipe]) -> tuple[int, ...]:
        first = recipes[0]
        for other in recipes:
            if other.shape != first.shape:
                raise self._pickers[name].refusal(
                    f"has the shape {first.shape} for {first.arrays[0].uri}, and {other.shape} for"
                    f" {other.arrays[0].uri}; give each axis that differs an extent in `shape`"
                )
        return first.shape

    def _statistics(self, name: str, recipe: FieldRecipe) -> tuple[Any, Any]:
        """By source, and by channel or for all."""
        field, count = self._fields[name], len(self.sources)
        given = {"mean": field.mean, "std": field.std}
        tables = {
            option: np.atleast_2d(float(option == "std") if value is None else value)
            for option, value in given.items()
        }
        for option, table in tables.items():
            rows, columns = table.shape
            if rows not in (1, count) or columns not in (1, recipe.channels):
                raise InvalidArgument(
                    f"{option} of the field {name!r} has {rows} rows of {columns}, for {count}"
                    f" sources and {recipe.channels} channels; give a value for each channel (see"
                    " channel_axis), a row for each source, or both",
                    "create",
                )
        shape = count, max(table.shape[1] for table in tables.values())
        return np.broadcast_to(tables["mean"], shape), np.broadcast_to(tables["std"], shape)

    def _boxes(
        self, recipes: Sequence[dict[str, FieldRecipe]], widths: Sequence[int]
    ) -> tuple[list[Box], list[int]]:
        """Those of all kinds of source, and the bounds between the kinds."""
        boxes: list[Box] = []
        ends = [0]
        for of_source in recipes:
            for number, (name, recipe) in enumerate(of_source.items()):
                members = [self._members.index(each) for each in self._names[name]]
                column, per_channel = sum(widths[:number]), widths[number] > 1
                boxes += recipe.boxes(number, members, column, per_channel, self.moves)
            ends.append(len(boxes))
        return boxes, ends


def _missing_values(boxes: Sequence[Box]) -> Any:
    width = max(1, *(len(box.missing) for box in boxes))
    return np.array([box.missing + (math.nan,) * (width - len(box.missing)) for box in boxes])
