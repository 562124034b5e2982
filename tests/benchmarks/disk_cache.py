"""Counts what a store sends to two jobs with a disk cache, and times that cache beside local files.

PYTHONPATH=tests python -m benchmarks.disk_cache --size full -w camera-blosc-zstd
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from loopback_http import RangeServer

import damacy
from benchmarks.alone import run_alone
from damacy.agent.workers import usable_cores
from damacy.cli.bench import datasets
from damacy.cli.bench.loaders import Running, popped
from damacy.cli.bench.measure import TIMED_BATCHES, probe_device, time_batches
from damacy.cli.bench.workloads import Size, Workload, WorkloadName, workload_of
from damacy.cli.consumer import Device, consumer_on
from damacy.cli.crops import CropStream, SpotCheck
from damacy.cli.options import DeviceOption, check_seconds, parse_device
from damacy.cli.terminal import bytes_text, print_line

_RANKS = 4
_LATENCY_S = 0.03
_ROUNDS = 3
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["damacy.engine.engine", "damacy.engine.sharing"])


def bench_disk_cache(
    name: Annotated[WorkloadName, typer.Option("--workload", "-w")] = WorkloadName.TILES_ZSTD,
    size: Size = Size.SMALL,
    arrays: Annotated[int, typer.Option(min=1)] = 8,
    data: Annotated[
        Path | None, typer.Option(help="A folder of the workload's arrays, to save writing them.")
    ] = None,
    device: DeviceOption = "auto",
    seconds: Annotated[float, typer.Option(callback=check_seconds, help="Of each turn.")] = 1,
) -> None:
    """Four ranks of a group read an epoch from a server 30 ms away. Then a second job is timed."""
    workload = replace(workload_of(name, size), n_arrays=arrays)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="damacy-bench-")))
        if not data:
            datasets.write(folder, workload)
            data = datasets.array_paths(folder, workload)[0].parent
        paths = sorted(filter(Path.is_dir, data.absolute().iterdir()))[:arrays]
        stored = sum(file.stat().st_size for path in paths for file in path.rglob("*"))
        url, take_sent = stack.enter_context(_served(data))
        uris, cache = [f"{url}/{path.name}" for path in paths], folder / "cache"

        epoch = functools.partial(_epoch, workload, uris, stored * 4 // (3 * _RANKS), cache)
        with ProcessPoolExecutor(_RANKS, _CONTEXT) as ranks:
            wanted = sum(ranks.map(epoch, range(_RANKS)))
        print_line(
            f"{name}, {bytes_text(stored)}: a group's cold epoch took {wanted / stored:.2f} times"
            f" the data, and the store sent {take_sent() / stored:.3f} times"
        )
        chosen, device_name = probe_device(parse_device(device))
        print_line(f"On {device_name} with {usable_cores()} cores:")
        _time_by_turns(workload, list(map(str, paths)), uris, cache, chosen, seconds)
        print_line(f"To the second job, the store sent {take_sent() / stored:.3f} times the data")


@contextmanager
def _served(folder: Path) -> Iterator[tuple[str, Callable[[], int]]]:
    """Its URL, and a call for the bytes sent since the last. It has a process, and so a GIL."""
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_serve, args=(folder, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv(), lambda: ours.send(None) or ours.recv()
    finally:
        process.kill()
        process.join()


def _serve(folder: Path, pipe: Any) -> None:
    sent: list[int] = []

    def note(request: Any, reply: Any) -> None:
        time.sleep(_LATENCY_S)
        sent.append(len(reply.body) * (request.method == "GET"))

    with RangeServer(folder, note) as server:
        server.content_of = functools.cache(Path.read_bytes)
        pipe.send(server.url)
        while pipe.recv() is None:
            pipe.send(sum(sent))
            sent.clear()


def _epoch(workload: Workload, uris: list[str], cache_bytes: int, cache: Path, rank: int) -> int:
    """Returns the stored bytes that this rank took, from whichever tier."""
    os.environ.update(NIXL_ETCD_ENDPOINTS="", LOCAL_WORLD_SIZE=str(_RANKS))
    with damacy.Loader(
        _shuffled_tiles(workload, uris),
        max(workload.batch_size // _RANKS, 1),
        device="cpu",
        output="numpy",
        drop_last=False,
        group=damacy.RankGroup(f"bench-{os.getppid()}", rank, _RANKS),
        host_cache_bytes=cache_bytes,
        disk_cache=cache,
    ) as loader:
        for _ in loader:
            pass
        stats = loader.stats()
    return stats.bytes_from_storage + stats.bytes_from_disk + stats.bytes_from_cache


def _shuffled_tiles(workload: Workload, uris: list[str]) -> list[damacy.Sample]:
    """They cover all the data, and overlap, so that ranks want the same chunks."""
    axes = []
    for extent, side in zip(workload.layout.shape, workload.crop_shape, strict=True):
        starts = *range(0, extent - side, side - side // 4), extent - side
        axes.append([(start, start + side) for start in starts])
    tiles = [damacy.Sample(uri, box) for uri in uris for box in itertools.product(*axes)]
    random.Random(0).shuffle(tiles)
    return tiles


def _time_by_turns(
    workload: Workload, paths: list[str], uris: list[str], cache: Path, on: Device, seconds: float
) -> None:
    files = CropStream(paths, workload.layout.shape, workload.crop_shape, workload.batch_size)
    consumer = consumer_on(on)
    config = damacy.Config(
        samples_per_batch=workload.batch_size,
        sample_shape=workload.crop_shape,
        max_gpu_memory_bytes=workload.budget_bytes,
        device=on,
    )
    jobs = {
        "local files": (config, files),
        "disk cache": (replace(config, disk_cache=cache), replace(files, uris=uris)),
    }
    rates: dict[str, list[float]] = {title: [] for title in jobs}
    reports = {}
    with ExitStack() as stack:
        running = {}
        for title, (its_config, stream) in jobs.items():
            pipeline = stack.enter_context(damacy.Pipeline(its_config))
            pipeline.push(itertools.starmap(damacy.Sample, stream))
            running[title] = Running(popped(pipeline, consumer), pipeline)
            check = SpotCheck(files, consumer)
            time_batches(running[title], check, (0, 0), (5, seconds / 2))
            check.verify()
        for _, (title, job) in itertools.product(range(_ROUNDS), running.items()):
            warm_up, timed = (5, seconds / 4), (TIMED_BATCHES, seconds)
            timing = time_batches(job, SpotCheck(files, consumer), warm_up, timed)
            rates[title].append(timing.batches * workload.batch_size / timing.seconds)
            reports[title] = f"on {timing.busy_cores:.1f} cores\n{job.pipeline.stats()}"
    for title, report in reports.items():
        print(f"{title}: {', '.join(f'{rate:,.0f}' for rate in rates[title])} samples/s {report}")
    ratio = statistics.median(warm / local for local, warm in zip(*rates.values(), strict=True))
    print_line(f"The warm disk cache ran at {ratio:.2f} times the rate of local files")


if __name__ == "__main__":
    run_alone(bench_disk_cache)
