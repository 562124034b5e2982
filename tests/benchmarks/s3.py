"""Times damacy beside tensorstore and zarr-python, on distant S3.

PYTHONPATH=tests python -m benchmarks.s3
"""

from __future__ import annotations

import importlib.util
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Column, Table

from benchmarks.alone import run_alone
from benchmarks.latency import distant
from benchmarks.s3_loaders import BUCKET, S3Loader, Trial, measure
from benchmarks.s3_server import S3Server, seaweedfs
from damacy.agent.workers import usable_cores
from damacy.cli.bench import datasets
from damacy.cli.bench.measure import probe_device
from damacy.cli.bench.workloads import Size, WorkloadName, workload_of
from damacy.cli.group.etcd_server import find_server
from damacy.cli.isolation import call_isolated
from damacy.cli.options import DeviceOption, check_seconds, parse_device
from damacy.cli.terminal import (
    STARTING,
    CommandError,
    console,
    print_line,
    spinner,
)
from damacy.plugins.objects.options import MAX_REQUESTS

_FIGURES = "samples/s", "cores", "requests\na sample", "KiB\na sample", "crops\nchecked"


def bench_s3(
    workload_name: Annotated[
        WorkloadName, typer.Option("--workload", "-w")
    ] = WorkloadName.TILES_ZSTD,
    size: Size = Size.SMALL,
    loaders: Annotated[
        list[S3Loader] | None,
        typer.Option("--loader", "-l", help="May be repeated; all by default."),
    ] = None,
    latency_ms: Annotated[int, typer.Option(min=0, max=1000, help="Added to each request.")] = 30,
    max_requests: Annotated[
        int, typer.Option(min=1, max=MAX_REQUESTS, help="In flight, for each loader.")
    ] = 32,
    device: DeviceOption = "auto",
    seconds: Annotated[
        float, typer.Option(callback=check_seconds, help="How long to time each loader.")
    ] = 10,
) -> None:
    """Time the loaders on SeaweedFS, behind a proxy that delays requests and limits them."""
    choice, workload = parse_device(device), workload_of(workload_name, size)
    loaders = list(dict.fromkeys(loaders or S3Loader))
    if S3Loader.TENSORSTORE in loaders and not importlib.util.find_spec("tensorstore"):
        raise CommandError("tensorstore is not installed; run: pip install tensorstore")
    weed = find_server("weed")
    datasets.check_room(Path(tempfile.gettempdir()), [workload] * 2)  # on disk, and in the server
    with spinner(STARTING):
        chosen, device_name = call_isolated(probe_device, choice)

    columns = Column("loader", no_wrap=True), *(Column(each, justify="right") for each in _FIGURES)
    table, notes = Table(*columns, box=box.SIMPLE_HEAD), []
    with tempfile.TemporaryDirectory(prefix="damacy-bench-") as temporary:
        folder = Path(temporary)
        with spinner(f"Writing {workload.name}"):
            call_isolated(datasets.write, folder, workload)
        paths = datasets.array_paths(folder, workload)
        with seaweedfs(weed, folder) as server:
            with spinner("Uploading"):
                _upload(server, paths)
            for loader in loaders:
                with (
                    spinner(f"Timing {loader}"),
                    distant(server.port, latency_ms / 1e3, max_requests) as traffic,
                ):
                    far = replace(server, port=traffic.port)
                    trial = Trial(far, max_requests, workload, paths, chosen, seconds)
                    timing = call_isolated(measure, loader, trial)
                table.add_row(
                    loader,
                    f"{timing.samples_per_s:,.0f}",
                    f"{timing.busy_cores:.2f}",
                    f"{traffic.requests / timing.samples:.2f}",
                    f"{traffic.reply_bytes / timing.samples / 1024:.0f}",
                    f"{timing.crops_checked}",
                )
                if timing.movers:
                    notes.append(f"Bytes of {loader} by backend: {', '.join(timing.movers)}")
    print_line(
        f"{workload.name}, size {size}, on {device_name} with {usable_cores()} cores;"
        f" {latency_ms} ms added to each request, {max_requests} in flight"
    )
    console().print(table)
    for note in notes:
        print_line(note)


def _upload(server: S3Server, paths: list[Path]) -> None:
    store = server.store(BUCKET)
    for array in paths:
        for file in filter(Path.is_file, array.rglob("*")):
            store.put(str(file.relative_to(array.parent)), file.read_bytes(), use_multipart=False)


if __name__ == "__main__":
    run_alone(bench_s3)
