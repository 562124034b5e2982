"""damacy bench: damacy beside tensorstore and zarr-python."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from damacy.cli.bench import datasets, report
from damacy.cli.bench.cells import Cell, matching_cells
from damacy.cli.bench.loaders import TimedLoader
from damacy.cli.bench.measure import Failure, Result, measure, probe_device
from damacy.cli.bench.rotation import RotationMethod, measure_rotation
from damacy.cli.bench.step import measure_step
from damacy.cli.bench.sweep import time_cells
from damacy.cli.bench.workloads import Size, Workload, WorkloadName, workload_of
from damacy.cli.consumer import Device
from damacy.cli.isolation import call_isolated
from damacy.cli.options import DeviceChoice, DeviceOption, check_seconds, parse_device
from damacy.cli.terminal import STARTING, CommandError, print_line, spinner

_SECONDS = {Size.SMALL: 1.0, Size.FULL: 3.0}
_MAX_BATCH_SIZE, _MAX_BUDGET_MIB = 1 << 16, 1 << 20
_NO_TENSORSTORE = "tensorstore is not installed; the extra `bench` has it: pip install tensorstore"


def _some_of(names: Iterable[str]) -> str:
    return f"One of {', '.join(names)}. May be repeated; all by default."


def bench(
    size: Annotated[
        Size, typer.Option(help="small suits a laptop; full needs tens of GiB of memory.")
    ] = Size.SMALL,
    workload_names: Annotated[
        list[WorkloadName] | None,
        typer.Option("--workload", "-w", metavar="NAME", help=_some_of(WorkloadName)),
    ] = None,
    loaders: Annotated[
        list[TimedLoader] | None,
        typer.Option("--loader", "-l", metavar="NAME", help=_some_of(TimedLoader)),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, max=_MAX_BATCH_SIZE, help="Of every loader.", show_default="the workload's"
        ),
    ] = None,
    budget_mib: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MAX_BUDGET_MIB,
            help="damacy's max_gpu_memory_bytes, in MiB.",
            show_default="its default for small, 6144 for full",
        ),
    ] = None,
    device: DeviceOption = "auto",
    seconds: Annotated[
        float | None,
        typer.Option(
            callback=check_seconds,
            help="How long to time each loader on each workload.",
            show_default=", ".join(f"{value:g} for {key}" for key, value in _SECONDS.items()),
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="Keep the data in this folder, and reuse what is there.",
            show_default="a temporary folder",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep",
            help="In place of the workloads, time damacy and tensorstore on each codec, size of"
            " chunk, content and crop. It takes 8 GiB of memory, and ten minutes or more.",
        ),
    ] = False,
    cells: Annotated[
        list[str] | None,
        typer.Option(
            "--cell",
            metavar="PATTERN",
            help="Sweep only these cells, such as gzip or '*/150M/labels'. May be repeated.",
        ),
    ] = None,
    rotate: Annotated[
        bool,
        typer.Option(
            "--rotate",
            help="In place of the workloads, time rotated and zoomed crops of camera-blosc-zstd"
            " beside margins that go through torch's grid_sample.",
        ),
    ] = False,
    step: Annotated[
        bool,
        typer.Option(
            "--step",
            help="In place of rates, measure how much slower a Loader makes a training step in"
            " torch. The workload is camera-zstd, unless some are named.",
        ),
    ] = False,
) -> None:
    """Time damacy beside tensorstore and zarr-python, on the same crops of the same arrays."""
    choice = parse_device(device)
    seconds, data = seconds or _SECONDS[size], data and data.expanduser().absolute()
    if (batch_size or budget_mib) and (step or rotate or sweep or cells):
        raise CommandError(
            "--batch-size and --budget-mib do not go with --step, --rotate, --sweep or --cell"
        )
    if step:
        if loaders or sweep or cells or rotate:
            raise CommandError("--step takes no --loader, --sweep, --cell or --rotate")
        names = dict.fromkeys(workload_names or [WorkloadName.CAMERA_ZSTD])
        _step([workload_of(name, size) for name in names], choice, seconds, data, as_json)
        return
    if rotate:
        if workload_names or loaders or sweep or cells:
            raise CommandError("--rotate takes no --workload, --loader, --sweep or --cell")
        _rotate(size, choice, seconds, data, as_json)
        return
    if sweep or cells:
        if workload_names or loaders:
            raise CommandError("a sweep takes no --workload or --loader; narrow it with --cell")
        _sweep(matching_cells(cells or []), choice, seconds, data, as_json)
        return
    workloads = [workload_of(name, size) for name in dict.fromkeys(workload_names or WorkloadName)]
    if batch_size:
        workloads = [replace(each, batch_size=batch_size) for each in workloads]
    if budget_mib:
        workloads = [replace(each, budget_bytes=budget_mib << 20) for each in workloads]
    loaders = _installed(loaders)
    chosen, device_name = _get_ready(workloads, choice, data)
    outcomes: list[Result | Failure] = []
    for workload in workloads:
        with _written(workload, data) as uris:
            outcomes += [_run(loader, workload, uris, chosen, seconds) for loader in loaders]

    run = report.BenchRun(size, seconds, chosen, device_name, workloads, outcomes)
    if as_json:
        report.print_json(run)
    else:
        report.print_tables(run)
    if failures := [each for each in outcomes if isinstance(each, Failure)]:
        raise CommandError("; ".join(f"{f.loader} on {f.workload}: {f.error}" for f in failures))


def _sweep(
    cells: list[Cell], choice: DeviceChoice, seconds: float, data: Path | None, as_json: bool
) -> None:
    _installed([TimedLoader.TENSORSTORE])
    if data:
        data.mkdir(parents=True, exist_ok=True)
    with spinner(STARTING):
        device, device_name = probe_device(choice)
    run = report.SweepRun(
        seconds, device, device_name, list(time_cells(cells, device, seconds, data))
    )
    if as_json:
        report.print_json(run)
    else:
        report.print_sweep(run)


def _rotate(
    size: Size, choice: DeviceChoice, seconds: float, data: Path | None, as_json: bool
) -> None:
    _require_torch("--rotate")
    workload = workload_of(WorkloadName.CAMERA_BLOSC_ZSTD, size)
    device, device_name = _get_ready([workload], choice, data)
    with _written(workload, data) as uris, spinner("Timing rotated crops"):
        timed = workload, uris, device, seconds
        results = [call_isolated(measure_rotation, method, *timed) for method in RotationMethod]
    run = report.RotationRun(seconds, device, device_name, workload, results)
    if as_json:
        report.print_json(run)
    else:
        report.print_rotation(run)


def _step(
    workloads: list[Workload],
    choice: DeviceChoice,
    seconds: float,
    data: Path | None,
    as_json: bool,
) -> None:
    _require_torch("--step")
    device, device_name = _get_ready(workloads, choice, data)
    run = report.StepRun(seconds, device, device_name, [])
    for workload in workloads:
        with _written(workload, data) as uris, spinner(f"Training on {workload.name}"):
            run.results.append(call_isolated(measure_step, workload, uris, device, seconds))
    if as_json:
        report.print_json(run)
    else:
        report.print_steps(run)


def _require_torch(option: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise CommandError(f"{option} needs torch, which is not installed")


def _get_ready(
    workloads: list[Workload], choice: DeviceChoice, data: Path | None
) -> tuple[Device, str]:
    """Check that the data has room, and return the device with its name."""
    if data:
        datasets.check_room(data, [each for each in workloads if datasets.is_missing(data, each)])
    else:
        largest = max(workloads, key=lambda each: each.decoded_bytes)
        datasets.check_room(Path(tempfile.gettempdir()), [largest])
    with spinner(STARTING):
        return call_isolated(probe_device, choice)


def _installed(asked: list[TimedLoader] | None) -> list[TimedLoader]:
    loaders = list(dict.fromkeys(asked or TimedLoader))
    if TimedLoader.TENSORSTORE in loaders and importlib.util.find_spec("tensorstore") is None:
        if asked:
            raise CommandError(_NO_TENSORSTORE)
        print_line(_NO_TENSORSTORE, stderr=True)
        loaders.remove(TimedLoader.TENSORSTORE)
    return loaders


@contextmanager
def _written(workload: Workload, data: Path | None) -> Iterator[list[str]]:
    """The workload's arrays, in the page cache. Temporary ones last only for the context."""
    if data is None:
        with (
            tempfile.TemporaryDirectory(prefix="damacy-bench-") as temporary,
            _written(workload, Path(temporary)) as uris,
        ):
            yield uris
        return
    if datasets.is_missing(data, workload):
        with spinner(f"Writing {workload.name}"):
            call_isolated(datasets.write, data, workload)
    else:
        with spinner(f"Reusing {workload.name}"):
            datasets.load_into_page_cache(datasets.files_of(data, workload))
    yield [str(path) for path in datasets.array_paths(data, workload)]


def _run(
    loader: TimedLoader, workload: Workload, uris: list[str], device: Device, seconds: float
) -> Result | Failure:
    try:
        with spinner(f"Timing {loader} on {workload.name}"):
            return call_isolated(measure, loader, workload, uris, device, seconds)
    except CommandError as error:
        return Failure(workload.name, loader, str(error))
