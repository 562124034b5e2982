"""Reads whole arrays into host memory, a piece at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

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
from damacy.plan.subsets import Subset, SubsetAxis
from damacy.plan.tables import Crops

_SLAB_BYTES = 128 << 20
_SLAB_CHUNKS = 1 << 18

Box = tuple[slice, ...]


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
    boxes = [(number, *each) for number, array in enumerate(arrays) for each in _requests(array)]
    if not boxes:
        return
    reader = host_reader(max(request.nbytes for _, _, request in boxes), options)
    waiting = deque(request for _, _, request in boxes)
    with contextlib.closing(reader), Progress(task) as progress:
        progress.total = len(boxes)
        for number, box, request in boxes:
            while waiting and reader.in_flight < WHOLE_ARRAY_DEPTH:
                reader.submit(waiting.popleft())
            slot = reader.take()
            if isinstance(slot, DamacyError):
                raise slot
            voxels = host_view(slot.address, request.shape, arrays[number].dtype, slot)
            yield number, box, voxels.reshape([side.stop - side.start for side in box])
            reader.slots.give_back(slot)
            progress.advance(1)


def host_reader(batch_bytes: int, options: Mapping[str, object] | None) -> Reader:
    """An engine on the CPU, with no caches, for a few reads beside the job's own."""
    config = Config(
        samples_per_batch=1,
        sample_shape=(1,),
        device="cpu",
        storage_options=options,
        pop_timeout_s=None,
    )
    return Reader(config, batch_bytes)


def _boxes(array: StoredArray) -> Iterator[Box]:
    """Cover the array with boxes of whole chunks, so that none is read twice."""
    if not math.prod(array.shape):
        return iter(())
    axes = array._subset.axes
    chunk_voxels = math.prod(min(axis.chunk, len(axis.indices)) for axis in axes)
    most_chunks = min(_SLAB_BYTES // (chunk_voxels * array.dtype.itemsize), _SLAB_CHUNKS)
    sides: list[list[slice]] = []
    for axis in reversed(axes):
        starts = _chunk_starts(axis)
        chunks = max(min(most_chunks, len(starts)), 1)
        most_chunks //= chunks
        edges = [*starts[::chunks].tolist(), len(axis.indices)]
        sides.insert(0, list(itertools.starmap(slice, itertools.pairwise(edges))))
    return itertools.product(*sides)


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


def _requests(array: StoredArray) -> Iterator[tuple[Box, BatchRequest]]:
    view, size = (
        ViewCrops([(array.uri, array._subset)], len(array.shape) or 1),
        array.dtype.itemsize,
    )
    for box in _boxes(array):
        sides = box or (slice(0, 1),)  # an array of no axes is read as one of a single voxel
        extent = np.array([[side.stop - side.start for side in sides]])
        crops = Crops(
            array=np.zeros(1, np.int64),
            start=np.array([[side.start for side in sides]]),
            extent=extent,
            target=np.zeros(1, np.int64),
            stride=np.array([np.cumprod((size, *extent[0, :0:-1]))[::-1]]),
            dtype=np.array([Dtype.coerce(array.dtype)], np.int64),
            taken=extent,
            step=np.ones_like(extent),
        )
        uris, stored = view.stored(np.zeros(1, np.int64), crops)
        voxels = int(extent.prod())
        yield box, BatchRequest(uris, stored, (voxels,), voxels * size, mixed_ranks=True)
