"""One loader timed on one workload. Each call needs a process of its own, for the peaks."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import damacy
from damacy.cli.bench.loaders import TimedLoader, start
from damacy.cli.bench.workloads import Workload, WorkloadName
from damacy.cli.consumer import Device, consumer_on
from damacy.cli.crops import CropStream, SpotCheck
from damacy.cli.options import DeviceChoice
from damacy.diagnostics.counts import Metric
from damacy.diagnostics.stats import Stats

# Both exceed what a loader holds ready, so batches made before the clock starts weigh little.
_WARM_UP_BATCHES = 5
_TIMED_BATCHES = 6
_WARM_UP_SHARE = 0.2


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

    def consume(batches: Iterator[tuple[int, Any]], at_least: int, duration: float) -> int:
        count, deadline = 0, time.perf_counter() + duration
        while count < at_least or time.perf_counter() < deadline:
            check.offer(*next(batches))
            consumer.wait()
            count += 1
        return count

    with start(loader, workload, stream, device, consumer) as running:
        numbered = enumerate(running.batches)
        consume(numbered, 1, 0)  # opens the arrays, which may take any time
        consume(numbered, _WARM_UP_BATCHES, _WARM_UP_SHARE * seconds)
        if running.pipeline:
            running.pipeline.stats_reset()
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        count = consume(numbered, _TIMED_BATCHES, seconds)
        cpu, wall = time.process_time() - cpu_start, time.perf_counter() - wall_start
        stages = _stage_ms(running.pipeline.stats(), count) if running.pipeline else {}
        peak_host = _peak_resident_bytes()
        # Every loader's GPU memory is pooled, and only grows: its last size is its peak.
        peak_gpu = None if device == "cpu" else consumer.gpu_bytes_in_use() - gpu_before

    rate = count * workload.batch_size / wall
    return Result(
        workload=workload.name,
        loader=loader,
        batches=count,
        seconds=wall,
        samples_per_s=rate,
        output_bytes_per_s=rate * math.prod(workload.crop_shape) * np.float32().itemsize,
        busy_cores=cpu / wall,
        peak_host_bytes=peak_host,
        peak_gpu_bytes=peak_gpu,
        crops_checked=check.verify(),
        stage_ms_per_batch=stages,
    )


def _stage_ms(stats: Stats, batches: int) -> dict[str, float]:
    metrics = [each for each in vars(stats).values() if isinstance(each, Metric)]
    return {metric.name: metric.ms / batches for metric in metrics if metric.count}


def _peak_resident_bytes() -> int:
    """Not getrusage, whose peak starts at the parent's. Sandboxes may report no peak at all."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak[1]) * 1024 if peak else psutil.Process().memory_info().rss
