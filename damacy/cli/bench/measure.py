"""One loader timed on one workload. Each call needs a process of its own, for the peaks."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import damacy
from damacy.cli.bench.loaders import Running, TimedLoader, start
from damacy.cli.bench.workloads import Workload, WorkloadName
from damacy.cli.consumer import Device, consumer_on
from damacy.cli.crops import CropStream, SpotCheck
from damacy.cli.options import DeviceChoice
from damacy.cli.synthetic import VOXEL
from damacy.diagnostics.counts import Metric
from damacy.diagnostics.stats import Stats

# Both exceed what a loader holds ready, so batches made before the clock starts weigh little.
_WARM_UP_BATCHES = 5
TIMED_BATCHES = 6
WARM_UP_SHARE = 0.2


@dataclass(frozen=True)
class Result:
    workload: WorkloadName
    loader: TimedLoader
    batches: int
    seconds: float
    samples_per_s: float
    output_bytes_per_s: float
    busy_cores: float
    peak_host_bytes: int
    peak_gpu_bytes: int | None
    crops_checked: int
    stage_ms_per_batch: dict[str, float]


@dataclass(frozen=True)
class Failure:
    workload: WorkloadName
    loader: TimedLoader
    error: str


class Timing(NamedTuple):
    batches: int
    seconds: float
    busy_cores: float
    stats: Stats | None = None  # damacy's, of these batches

    @property
    def stage_ms_per_batch(self) -> dict[str, float]:
        metrics = vars(self.stats).values() if self.stats else ()
        timed = (each for each in metrics if isinstance(each, Metric) and each.count)
        return {metric.name: metric.ms / self.batches for metric in timed}


def probe_device(choice: DeviceChoice) -> tuple[Device, str]:
    """The device that damacy picks, and its name. This also fills the cache of kernels."""
    config = damacy.Config(samples_per_batch=1, sample_shape=(1,), device=choice)
    with damacy.Pipeline(config) as pipeline:
        device: Device = pipeline.device if isinstance(pipeline.device, int) else "cpu"
        return device, consumer_on(device).name


def measure(
    loader: TimedLoader, workload: Workload, uris: list[str], device: Device, seconds: float
) -> Result:
    stream = CropStream(uris, workload.layout.shape, workload.crop_shape, workload.batch_size)
    consumer = consumer_on(device)
    check = SpotCheck(stream, consumer)
    gpu_before = consumer.gpu_bytes_in_use()
    # tensorstore's cache holds too few chunks to spare it the decoding.
    memory = workload.budget_bytes, workload.decoded_bytes // 64
    with start(loader, stream, VOXEL, device, consumer, *memory) as running:
        warm_up = _WARM_UP_BATCHES, WARM_UP_SHARE * seconds
        timing = time_batches(running, check, warm_up, (TIMED_BATCHES, seconds))
        peak_host = _peak_resident_bytes()
        # Every loader's GPU memory is pooled, and only grows: its last size is its peak.
        peak_gpu = None if device == "cpu" else consumer.gpu_bytes_in_use() - gpu_before

    rate = timing.batches * workload.batch_size / timing.seconds
    return Result(
        workload=workload.name,
        loader=loader,
        batches=timing.batches,
        seconds=timing.seconds,
        samples_per_s=rate,
        output_bytes_per_s=rate * math.prod(workload.crop_shape) * np.float32().itemsize,
        busy_cores=timing.busy_cores,
        peak_host_bytes=peak_host,
        peak_gpu_bytes=peak_gpu,
        crops_checked=check.verify(),
        stage_ms_per_batch=timing.stage_ms_per_batch,
    )


def time_calls(call: Callable[[], object], at_least: int, seconds: float) -> Timing:
    """Repeat the call for so many times, and for so long."""
    count, started, cpu = 0, time.perf_counter(), time.process_time()
    while count < at_least or time.perf_counter() < started + seconds:
        call()
        count += 1
    wall = time.perf_counter() - started
    return Timing(count, wall, (time.process_time() - cpu) / wall)


def time_batches(
    running: Running, check: SpotCheck, warm_up: tuple[int, float], timed: tuple[int, float]
) -> Timing:
    """Take batches as fast as they come. Each pair has the least batches and seconds."""
    numbered = enumerate(running.batches)

    def take() -> None:
        check.offer(*next(numbered))
        check.consumer.wait()

    take()  # opens the arrays, which may take any time
    time_calls(take, *warm_up)
    if not running.pipeline:
        return time_calls(take, *timed)
    running.pipeline.stats_reset()
    return time_calls(take, *timed)._replace(stats=running.pipeline.stats())


def _peak_resident_bytes() -> int:
    """Not getrusage, whose peak starts at the parent's. Sandboxes may report no peak at all."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak[1]) * 1024 if peak else psutil.Process().memory_info().rss
