"""Reads whole arrays into host memory, a piece at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.config import Config
from damacy.dlpack import host_view
from damacy.dtype import Dtype
from damacy.engine.planner import Request
from damacy.engine.reader import Reader
from damacy.errors import DamacyError
from damacy.plan.tables import Crops
from damacy.training.nodes import Array, StorageOptions
from damacy.training.progress import Progress

_SLAB_BYTES = 128 << 20
_SLAB_CHUNKS = 1 << 18
_AHEAD = 32


def read_slabs(
    arrays: Sequence[Array], options: StorageOptions
) -> Iterator[tuple[int, int, NDArray[Any]]]:
    """Yields an array's number, a position in C order, and voxels that last until the next."""
    slabs = [(n, *slab) for n, array in enumerate(arrays) for slab in _slabs(array)]
    if not slabs:
        return
    config = Config(
        samples_per_batch=1,
        sample_shape=(1,),
        device="cpu",
        storage_options=options,
        pop_timeout_s=None,
    )
    reader = Reader(config, max(request.nbytes for _, _, request in slabs))
    waiting = deque(request for _, _, request in slabs)
    with contextlib.closing(reader), Progress("Reading arrays") as progress:
        progress.total = len(slabs)
        for number, start, request in slabs:
            while waiting and reader.in_flight < _AHEAD:
                reader.submit(waiting.popleft())
            slot = reader.take()
            if isinstance(slot, DamacyError):
                raise slot
            yield number, start, host_view(slot.address, request.shape, arrays[number].dtype, slot)
            reader.give_back(slot)
            progress.advance(1)


def _slabs(array: Array) -> Iterator[tuple[int, Request]]:
    shape, chunks, size = array.shape or (1,), array.chunks or (1,), array.dtype.itemsize
    if not math.prod(shape):
        return
    extent, nbytes, touched = list(shape), size, 1
    for axis in reversed(range(len(shape))):
        fits = min(_SLAB_BYTES // nbytes, _SLAB_CHUNKS // touched * chunks[axis])
        if fits < shape[axis]:
            extent[: axis + 1] = [1] * axis + [fits // chunks[axis] * chunks[axis] or fits]
            break
        nbytes, touched = nbytes * shape[axis], touched * -(-shape[axis] // chunks[axis])
    strides = np.cumprod((1, *shape[:0:-1]))[::-1]
    for start in itertools.product(*map(range, [0] * len(shape), shape, extent)):
        box = np.minimum(extent, np.subtract(shape, start))
        crops = Crops(
            array=np.zeros(1, np.int64),
            start=np.array([start]),
            extent=np.array([box]),
            target=np.zeros(1, np.int64),
            stride=np.array([strides * size]),
            dtype=np.array([Dtype.coerce(array.dtype)], np.int64),
        )
        voxels = int(box.prod())
        request = Request([array.uri], crops, (voxels,), voxels * size, mixed_ranks=True)
        yield int(strides @ start), request
