"""The loaders that are compared. Each yields float32 batches of one stream, on one device."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

import damacy
from damacy.agent.workers import usable_cores
from damacy.cli.consumer import Consumer, Device
from damacy.cli.crops import CropStream, as_slices, open_with_zarr
from damacy.cli.synthetic import VOXEL
from damacy.sample import Box

_BATCHES_AHEAD = 3
ReadCrop = Callable[[str, Box, NDArray[Any]], None]


class TimedLoader(StrEnum):
    DAMACY = "damacy"
    TENSORSTORE = "tensorstore"
    ZARR = "zarr"


@dataclass(frozen=True)
class Running:
    batches: Iterator[Any]
    pipeline: damacy.Pipeline | None = None


@contextmanager
def start(
    loader: TimedLoader,
    stream: CropStream,
    stored: np.dtype[Any],
    device: Device,
    consumer: Consumer,
    budget_bytes: int | None,
    cache_bytes: int,
) -> Iterator[Running]:
    """`budget_bytes` is damacy's. `cache_bytes` is tensorstore's, for the shard indexes."""
    if loader is TimedLoader.DAMACY:
        config = damacy.Config(
            samples_per_batch=stream.batch_size,
            sample_shape=stream.crop_shape,
            max_gpu_memory_bytes=budget_bytes,
            device=device,
        )
        with damacy.Pipeline(config) as pipeline:
            pipeline.push(itertools.starmap(damacy.Sample, stream))
            yield Running(popped(pipeline, consumer), pipeline)
        return
    read = _zarr(stream) if loader is TimedLoader.ZARR else _tensorstore(stream, cache_bytes)
    # Twice the cores: these threads mostly wait for the library's own.
    pool = ThreadPoolExecutor(2 * usable_cores())
    try:
        yield Running(prefetched(read, stream, consumer, pool, stored))
    finally:
        pool.shutdown(cancel_futures=True)


def popped(pipeline: damacy.Pipeline, consumer: Consumer) -> Iterator[Any]:
    while True:
        with pipeline.pop() as batch:
            yield consumer.view(batch)


def prefetched(
    read: ReadCrop,
    stream: CropStream,
    consumer: Consumer,
    pool: ThreadPoolExecutor,
    stored: np.dtype[Any] = VOXEL,
) -> Iterator[Any]:
    """Crops are read straight into reused batch buffers, several batches ahead."""
    numbers = itertools.count()

    def fill(buffer: NDArray[Any]) -> tuple[NDArray[Any], list[Future[None]]]:
        rows = zip(stream.batch(next(numbers)), buffer, strict=True)
        return buffer, [pool.submit(read, uri, box, row) for (uri, box), row in rows]

    shape = (stream.batch_size, *stream.crop_shape)
    ahead = deque(fill(consumer.staging_buffer(shape, stored)) for _ in range(_BATCHES_AHEAD))
    while True:
        buffer, reads = ahead.popleft()
        for each in reads:
            each.result()
        yield consumer.upload(buffer)
        ahead.append(fill(buffer))


def _tensorstore(stream: CropStream, cache_bytes: int) -> ReadCrop:
    import tensorstore as ts

    context = ts.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    arrays = {
        uri: ts.open(
            {"driver": "zarr3", "kvstore": {"driver": "file", "path": uri}},
            context=context,
            recheck_cached=False,
        ).result()
        for uri in stream.uris
    }

    def read(uri: str, box: Box, out: NDArray[Any]) -> None:
        source = arrays[uri][as_slices(box)].astype(out.dtype)
        ts.array(out, copy=False, write=True).write(source).result()

    return read


def _zarr(stream: CropStream) -> ReadCrop:
    arrays = {uri: open_with_zarr(uri) for uri in stream.uris}
    return lambda uri, box, out: np.copyto(out, arrays[uri][as_slices(box)])
