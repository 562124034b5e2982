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

from damacy.config import Config
from damacy.devices.dlpack import host_view
from damacy.diagnostics.progress import Progress
from damacy.dtype import Dtype
from damacy.engine.read_ahead import WHOLE_ARRAY_DEPTH
from damacy.engine.reader import Reader
from damacy.errors import DamacyError
from damacy.plan.request import BatchRequest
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
    def chunks(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def read_array(array: StoredArray, options: Mapping[str, object] | None) -> NDArray[Any]:
    values = np.empty(array.shape, array.dtype)
    for _, box, voxels in read_boxes([array], options):
        values[box] = voxels
    return values


def read_boxes(
    arrays: Sequence[StoredArray], options: Mapping[str, object] | None
) -> Iterator[tuple[int, Box, NDArray[Any]]]:
    """Yields an array's number, a box in it, and the box's voxels, which last until the next."""
    boxes = [(n, box, _request(a, box)) for n, a in enumerate(arrays) for box in _boxes(a)]
    if not boxes:
        return
    config = Config(
        samples_per_batch=1,
        sample_shape=(1,),
        device="cpu",
        storage_options=options,
        pop_timeout_s=None,
    )
    reader = Reader(config, max(request.nbytes for _, _, request in boxes))
    waiting = deque(request for _, _, request in boxes)
    with contextlib.closing(reader), Progress("Reading arrays") as progress:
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


def _boxes(array: StoredArray) -> Iterator[Box]:
    """Cover the array with boxes of whole chunks, so that none is read twice."""
    shape = array.shape
    if not math.prod(shape):
        return
    extent = list(map(min, array.chunks, shape))
    most_chunks = min(_SLAB_BYTES // (math.prod(extent) * array.dtype.itemsize), _SLAB_CHUNKS)
    for axis in reversed(range(len(shape))):
        chunks = max(min(most_chunks, -(-shape[axis] // extent[axis])), 1)
        extent[axis] *= chunks
        most_chunks //= chunks
    for start in itertools.product(*map(range, [0] * len(shape), shape, extent)):
        yield tuple(map(slice, start, np.minimum(np.add(start, extent), shape).tolist()))


def _request(array: StoredArray, box: Box) -> BatchRequest:
    sides = box or (slice(0, 1),)  # an array of no axes is read as one of a single voxel
    extent, size = [side.stop - side.start for side in sides], array.dtype.itemsize
    crops = Crops(
        array=np.zeros(1, np.int64),
        start=np.array([[side.start for side in sides]]),
        extent=np.array([extent]),
        target=np.zeros(1, np.int64),
        stride=np.array([np.cumprod((size, *extent[:0:-1]))[::-1]]),
        dtype=np.array([Dtype.coerce(array.dtype)], np.int64),
    )
    voxels = math.prod(extent)
    return BatchRequest([array.uri], crops, (voxels,), voxels * size, mixed_ranks=True)
