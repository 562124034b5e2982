"""Times ranks that share one warm cache, beside ranks that each cache all the data.

PYTHONPATH=tests python -m benchmarks.node_cache --size full -w camera-blosc-zstd
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import damacy
from benchmarks.alone import run_alone
from damacy.agent.workers import usable_cores
from damacy.cli.bench import datasets
from damacy.cli.bench.measure import TIMED_BATCHES, Timing, probe_device, time_calls
from damacy.cli.bench.workloads import Size, Workload, WorkloadName, workload_of
from damacy.cli.consumer import Device
from damacy.cli.options import DeviceOption, check_seconds, parse_device
from damacy.cli.terminal import bytes_text, print_line

_RANKS = 4
_ROUNDS = 3
_ENDLESS = 2**50
_TITLES = "a cache for each rank", "one cache for all"
_WAIT_S = 120


def bench_node_cache(
    name: Annotated[WorkloadName, typer.Option("--workload", "-w")] = WorkloadName.TILES_ZSTD,
    size: Size = Size.SMALL,
    arrays: Annotated[int, typer.Option(min=1)] = 8,
    device: DeviceOption = "auto",
    seconds: Annotated[float, typer.Option(callback=check_seconds, help="Of each turn.")] = 1,
) -> None:
    """Four ranks on one device read random crops, by turns from the two kinds of cache."""
    workload = replace(workload_of(name, size), n_arrays=arrays)
    workload = replace(workload, batch_size=max(workload.batch_size // _RANKS, 1))
    chosen, device_name = probe_device(parse_device(device))
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="damacy-bench-") as folder, context.Manager() as shared:
        datasets.write(Path(folder), workload)
        paths = datasets.array_paths(Path(folder), workload)
        stored = sum(file.stat().st_size for path in paths for file in path.rglob("*"))
        wait_for_all = shared.Barrier(_RANKS, timeout=_WAIT_S).wait
        run = functools.partial(_run_rank, workload, paths, stored, chosen, seconds, wait_for_all)
        with ProcessPoolExecutor(_RANKS, context) as pool:
            turns = list(zip(*pool.map(run, range(_RANKS)), strict=True))

    print_line(f"{name}, {bytes_text(stored)}, on {device_name} with {usable_cores()} cores:")
    rates = [workload.batch_size * sum(t.batches / t.seconds for t in turn) for turn in turns]
    cores = [sum(timing.busy_cores for timing in turn) for turn in turns]
    for number, title in enumerate(_TITLES):
        rate, busy = (statistics.median(each[number :: len(_TITLES)]) for each in (rates, cores))
        print_line(f"With {title}: {rate:,.0f} samples/s in all, on {busy:.1f} cores")


def _run_rank(
    workload: Workload,
    paths: list[Path],
    stored_bytes: int,
    device: Device,
    seconds: float,
    wait_for_all: Callable[[], object],
    rank: int,
) -> list[Timing]:
    os.environ.update(NIXL_ETCD_ENDPOINTS="", LOCAL_WORLD_SIZE=str(_RANKS))
    crops = damacy.RandomCrops(paths, workload.crop_shape, _ENDLESS)
    new_loader = functools.partial(
        damacy.Loader, crops, workload.batch_size, device=device, rank=rank, world_size=_RANKS
    )
    group, room = damacy.RankGroup(f"bench-{os.getppid()}"), stored_bytes * 5 // 4
    with ExitStack() as stack:
        own = stack.enter_context(new_loader(host_cache_bytes=room))
        shared = stack.enter_context(new_loader(host_cache_bytes=room // _RANKS, group=group))
        takers = [iter(loader).__next__ for loader in (own, shared)]
        for loader, take in zip((own, shared), takers, strict=True):
            _fill_cache(loader, take)
        timings = []
        for _, take in itertools.product(range(_ROUNDS), takers):
            wait_for_all()
            time_calls(take, TIMED_BATCHES, seconds / 4)
            timings.append(time_calls(take, TIMED_BATCHES, seconds))
        wait_for_all()
    return timings


def _fill_cache(loader: damacy.Loader, take: Callable[[], object]) -> None:
    """Read until a hundredth of the bytes at most comes from storage."""
    while True:
        before = loader.stats()
        time_calls(take, 4 * TIMED_BATCHES, 0)
        after = loader.stats()
        missed = after.bytes_from_storage - before.bytes_from_storage
        if 99 * missed < after.bytes_from_cache - before.bytes_from_cache:
            return


if __name__ == "__main__":
    run_alone(bench_node_cache)
