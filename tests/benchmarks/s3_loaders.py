"""The loaders that are compared on S3, and the timing of one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import damacy
from benchmarks.s3_server import S3Server
from damacy.cli.bench.loaders import ReadCrop, popped, prefetched
from damacy.cli.bench.measure import time_calls
from damacy.cli.bench.workloads import Workload
from damacy.cli.consumer import Consumer, Device, consumer_on
from damacy.cli.crops import CropStream, SpotCheck, as_slices
from damacy.sample import Box

BUCKET = "bench"
_WARM_UP_SHARE = 0.3
_LEAST_BATCHES = 4  # more than the other loaders hold ready


class S3Loader(StrEnum):
    DAMACY = "damacy"
    DAMACY_OBSTORE = "damacy-obstore"
    TENSORSTORE = "tensorstore"
    ZARR = "zarr"


@dataclass(frozen=True)
class Trial:
    server: S3Server
    max_requests: int
    workload: Workload
    paths: list[Path]  # each is in the bucket, under its name
    device: Device
    seconds: float


@dataclass(frozen=True)
class Timing:
    samples_per_s: float
    busy_cores: float
    samples: int  # with the warm-up
    crops_checked: int
    movers: list[str]


def measure(loader: S3Loader, trial: Trial) -> Timing:
    """In a process of its own. The crops are checked against the arrays on disk."""
    workload, consumer = trial.workload, consumer_on(trial.device)
    names = [path.name for path in trial.paths]
    stream = CropStream(names, workload.layout.shape, workload.crop_shape, workload.batch_size)
    check = SpotCheck(replace(stream, uris=[str(path) for path in trial.paths]), consumer)
    movers: list[str] = []

    def take() -> None:
        check.offer(*next(numbered))
        consumer.wait()

    with _start(loader, trial, stream, consumer, movers) as batches:
        numbered = enumerate(batches)
        durations = 0, _WARM_UP_SHARE * trial.seconds, trial.seconds
        parts = [time_calls(take, _LEAST_BATCHES, duration) for duration in durations]
    timed, samples = parts[-1], workload.batch_size * sum(part.batches for part in parts)
    rate = workload.batch_size * timed.batches / timed.seconds
    return Timing(rate, timed.busy_cores, samples, check.verify(), movers)


@contextmanager
def _start(
    loader: S3Loader, trial: Trial, stream: CropStream, consumer: Consumer, movers: list[str]
) -> Iterator[Iterator[Any]]:
    server = trial.server
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=server.access_key,
        AWS_SECRET_ACCESS_KEY=server.secret_key,
        AWS_REGION=server.region,
        AWS_ENDPOINT_URL=server.endpoint,
        AWS_EC2_METADATA_DISABLED="true",
    )
    if loader in (S3Loader.TENSORSTORE, S3Loader.ZARR):
        read = (_zarr if loader is S3Loader.ZARR else _tensorstore)(trial, stream)
        pool = ThreadPoolExecutor(2 * trial.max_requests)  # so that the limit is what binds
        try:
            yield prefetched(read, stream, consumer, pool)
        finally:
            pool.shutdown(cancel_futures=True)
        return
    nixl = False if loader is S3Loader.DAMACY_OBSTORE else None
    config = damacy.Config(
        samples_per_batch=stream.batch_size,
        sample_shape=stream.crop_shape,
        max_gpu_memory_bytes=trial.workload.budget_bytes,
        device=trial.device,
        pop_timeout_s=None,
        storage_options={"max_requests": trial.max_requests, "nixl": nixl},
    )
    with damacy.Pipeline(config) as pipeline:
        pipeline.push(damacy.Sample(f"s3://{BUCKET}/{name}", box) for name, box in stream)
        yield popped(pipeline, consumer)
        moved = pipeline.stats().bytes_by_backend
        movers += [f"{name} {n / sum(moved.values()):.1%}" for name, n in sorted(moved.items())]


def _tensorstore(trial: Trial, stream: CropStream) -> ReadCrop:
    import tensorstore as ts

    resources = {
        # Room for the shard indexes, and for too few chunks to spare it the reading.
        "cache_pool": {"total_bytes_limit": trial.workload.decoded_bytes // 64},
        "s3_request_concurrency": {"limit": trial.max_requests},
        "aws_credentials": {"type": "environment"},
    }
    context = ts.Context(resources)
    bucket = {
        "driver": "s3",
        "bucket": BUCKET,
        "endpoint": trial.server.endpoint,
        "aws_region": trial.server.region,
    }
    arrays = {
        name: ts.open(
            {"driver": "zarr3", "kvstore": bucket | {"path": f"{name}/"}},
            context=context,
            recheck_cached=False,
        ).result()
        for name in stream.uris
    }

    def read(name: str, box: Box, out: NDArray[Any]) -> None:
        # Unlike a copy into `out`, this reads in one batch, which merges neighbouring chunks.
        with ts.Batch() as batch:
            crop = arrays[name][as_slices(box)].read(batch=batch)
        np.copyto(out, crop.result())

    return read


def _zarr(trial: Trial, stream: CropStream) -> ReadCrop:
    import zarr

    zarr.config.set({"async.concurrency": trial.max_requests})
    store = zarr.storage.ObjectStore(trial.server.store(BUCKET), read_only=True)
    arrays = {name: zarr.open_array(store, path=name, mode="r") for name in stream.uris}
    return lambda name, box, out: np.copyto(out, arrays[name][as_slices(box)])
