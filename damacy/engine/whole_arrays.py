"""Reads whole arrays into host memory, a piece at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from damacy.agent.arrays import Ints
from damacy.config import Config
from damacy.devices.dlpack import host_view
from damacy.diagnostics.progress import Progress
from damacy.dtype import Dtype
from damacy.engine.read_ahead import WHOLE_ARRAY_DEPTH
from damacy.engine.reader import Reader
from damacy.engine.views import ViewCrops
from damacy.errors import DamacyError
from damacy.plan.request import BatchRequest
from damacy.plan.subsets import Indices, Subset, SubsetAxis
from damacy.plan.tables import Crops

_SLAB_BYTES = 128 << 20
_SLAB_CHUNKS = 1 << 18
_BATCH_CHUNKS = 1 << 19  # one that several views share counts for each

Box = tuple[slice, ...]


class _Side(NamedTuple):
    """The positions on an axis of a view that lie in one slab."""

    slab: int
    positions: slice
    chunks: int


class _ArrayBox(NamedTuple):
    array: int
    box: Box
    chunks: int

    @property
    def extent(self) -> list[int]:
        return [side.stop - side.start for side in self.box]


class StoredArray(Protocol):
    """What is needed of a `damacy.Array` to read it."""

    @property
    def uri(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def _subset(self) -> Subset: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def read_array(array: StoredArray, options: Mapping[str, object] | None) -> NDArray[Any]:
    values = np.empty(array.shape, array.dtype)
    for _, box, voxels in read_boxes([array], options):
        values[box] = voxels
    return values


def read_boxes(
    arrays: Sequence[StoredArray], options: Mapping[str, object] | None, task: str = "Reading"
) -> Iterator[tuple[int, Box, NDArray[Any]]]:
    """Yields an array's number, a box in it, and the box's voxels, which last until the next."""
    batches = [(boxes, _request(arrays, boxes)) for boxes in _batches(arrays)]
    if not batches:
        return
    reader = host_reader(max(request.nbytes for _, request in batches), options)
    waiting = deque(request for _, request in batches)
    with contextlib.closing(reader), Progress(task) as progress:
        progress.total = len(batches)
        for boxes, request in batches:
            while waiting and reader.in_flight < WHOLE_ARRAY_DEPTH:
                reader.submit(waiting.popleft())
            slot = reader.take()
            if isinstance(slot, DamacyError):
                raise slot
            voxels = host_view(slot.address, request.shape, arrays[boxes[0].array].dtype, slot)
            for each in boxes:
                own, voxels = np.split(voxels, [math.prod(each.extent)])
                yield each.array, each.box, own.reshape(each.extent)
            reader.slots.give_back(slot)
            progress.advance(1)


def host_reader(
    batch_bytes: int, options: Mapping[str, object] | None, box_bytes: int = 0
) -> Reader:
    """An engine on the CPU, with no caches, for a few reads beside the job's own."""
    config = Config(
        samples_per_batch=1,
        sample_shape=(1,),
        device="cpu",
        storage_options=options,
        pop_timeout_s=None,
    )
    return Reader(config, batch_bytes, box_bytes=box_bytes)


def _batches(arrays: Sequence[StoredArray]) -> Iterator[list[_ArrayBox]]:
    """A batch decodes each chunk once, so it has what all views of an array take of one slab."""
    by_uri: dict[object, list[int]] = defaultdict(list)
    for number, array in enumerate(arrays):
        if math.prod(array.shape):
            by_uri[array.uri, array.dtype, array._subset.shape].append(number)
    for numbers in by_uri.values():
        itemsize = arrays[numbers[0]].dtype.itemsize
        for boxes in _slabs({number: arrays[number]._subset for number in numbers}, itemsize):
            first = nbytes = chunks = 0
            for row, each in enumerate(boxes):  # views that overlap may hold many slabs' worth
                own = math.prod(each.extent) * itemsize
                nbytes, chunks = nbytes + own, chunks + each.chunks
                if row and (nbytes > _SLAB_BYTES or chunks > _BATCH_CHUNKS):
                    yield boxes[first:row]
                    first, nbytes, chunks = row, own, each.chunks
            yield boxes[first:]


def _slabs(views: Mapping[int, Subset], itemsize: int) -> Iterable[list[_ArrayBox]]:
    """Cut the chunks that views of one array touch into slabs, and give the boxes in each."""
    some = next(iter(views.values()))
    axes = [  # by stored axis, then by view
        [SubsetAxis(length, chunk, _kept(view.indices[axis])) for view in views.values()]
        for axis, (length, chunk) in enumerate(zip(some.shape, some.chunks, strict=True))
    ]
    voxels = (min(each[0].chunk, sum(len(axis.indices) for axis in set(each))) for each in axes)
    most_chunks = min(_SLAB_BYTES // (math.prod(voxels) * itemsize), _SLAB_CHUNKS)
    sides: list[dict[SubsetAxis, list[_Side]]] = []
    for each in reversed(axes):
        found, chunks = _sides(set(each), most_chunks)
        most_chunks //= chunks
        sides.insert(0, found)
    slabs: dict[tuple[int, ...], list[_ArrayBox]] = defaultdict(list)
    for row, (number, view) in enumerate(views.items()):
        kept = [axis for axis, each in enumerate(view.indices) if not isinstance(each, int)]
        for cut in itertools.product(*(by[a[row]] for by, a in zip(sides, axes, strict=True))):
            box, chunks = tuple(cut[a].positions for a in kept), math.prod(s.chunks for s in cut)
            slabs[tuple(side.slab for side in cut)].append(_ArrayBox(number, box, chunks))
    return slabs.values()


def _kept(indices: Indices) -> range | tuple[int, ...]:
    return range(indices, indices + 1) if isinstance(indices, int) else indices


def _sides(axes: set[SubsetAxis], most_chunks: int) -> tuple[dict[SubsetAxis, list[_Side]], int]:
    """Cut what views take of one stored axis. Also gives a slab's length in chunks."""
    starts = {axis: _chunk_starts(axis) for axis in axes}
    entered = {axis: _stored_indices(axis, at) // axis.chunk for axis, at in starts.items()}
    touched = np.unique(np.concatenate(list(entered.values())))
    chunks = max(min(most_chunks, len(touched)), 1)
    sides = {}
    for axis, at in starts.items():
        slab = touched.searchsorted(entered[axis]) // chunks
        positions = np.append(at, len(axis.indices))
        changes = [*np.flatnonzero(np.diff(slab, prepend=-1)).tolist(), len(at)]
        # A list may enter the same chunks again and again.
        cuts = [cut for pair in itertools.pairwise(changes) for cut in range(*pair, chunks)]
        sides[axis] = [
            _Side(int(slab[a]), slice(int(positions[a]), int(positions[b])), b - a)
            for a, b in itertools.pairwise([*cuts, len(at)])
        ]
    return sides, chunks


def _stored_indices(axis: SubsetAxis, positions: Ints) -> Ints:
    if isinstance(axis.indices, range):
        return axis.indices.start + positions * axis.indices.step
    return np.array(axis.indices, np.int64)[positions]


def _chunk_starts(axis: SubsetAxis) -> Ints:
    """The positions at which the axis enters a chunk."""
    indices, chunk = axis.indices, axis.chunk
    if not isinstance(indices, range):
        return np.flatnonzero(np.diff(np.array(indices) // chunk, prepend=-1))
    step = abs(indices.step)
    if step >= chunk:
        return np.arange(len(indices))
    passed = (indices.start if indices.step > 0 else -1 - indices.start) % chunk  # of the first
    borders = np.arange(chunk - passed, step * (len(indices) - 1) + 1, chunk)
    return np.concatenate([[0], -(-borders // step)])


def _request(arrays: Sequence[StoredArray], boxes: Sequence[_ArrayBox]) -> BatchRequest:
    """For boxes of one stored array, which come end to end."""
    views, numbers = np.unique([each.array for each in boxes], return_inverse=True)
    dtype = arrays[views[0]].dtype
    rank = max(1, *(len(each.box) for each in boxes))  # no axes count as one of a single voxel
    sides = [(slice(0, 1),) * (rank - len(each.box)) + each.box for each in boxes]
    start = np.array([[side.start for side in box] for box in sides])
    extent = np.array([[side.stop for side in box] for box in sides]) - start
    voxels = extent[:, ::-1].cumprod(axis=1)[:, ::-1]  # of each axis and those after it
    crops = Crops(
        array=numbers,
        start=start,
        extent=extent,
        target=(voxels[:, 0].cumsum() - voxels[:, 0]) * dtype.itemsize,
        stride=np.ascontiguousarray(voxels // extent * dtype.itemsize),
        dtype=np.full(len(boxes), Dtype.coerce(dtype), np.int64),
        taken=extent,
        step=np.ones_like(extent),
    )
    mapper = ViewCrops([(arrays[number].uri, arrays[number]._subset) for number in views], rank)
    uris, stored = mapper.stored(np.arange(len(views)), crops)
    total = int(voxels[:, 0].sum())
    return BatchRequest(uris, stored, (total,), total * dtype.itemsize, mixed_ranks=True)
