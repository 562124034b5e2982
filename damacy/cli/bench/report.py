"""The results of a run, as tables or as JSON."""

from __future__ import annotations

import json
import platform
from dataclasses import asdict, dataclass

from rich import box
from rich.table import Column, Table

from damacy.agent.workers import usable_cores
from damacy.cli.bench.loaders import TimedLoader
from damacy.cli.bench.measure import Failure, Result
from damacy.cli.bench.rotation import ZOOM, RotationResult
from damacy.cli.bench.step import StepResult
from damacy.cli.bench.sweep import CellResult
from damacy.cli.bench.workloads import Size, Workload
from damacy.cli.consumer import Device
from damacy.cli.terminal import bytes_text, console, print_line
from damacy.version import __version__, installed

_PROFILED_CELLS = 8  # the worst of a sweep


@dataclass(frozen=True)
class BenchRun:
    size: Size
    seconds: float
    device: Device
    device_name: str
    workloads: list[Workload]
    outcomes: list[Result | Failure]

    @property
    def results(self) -> list[Result]:
        return [each for each in self.outcomes if isinstance(each, Result)]


@dataclass(frozen=True)
class SweepRun:
    seconds: float
    device: Device
    device_name: str
    cells: list[CellResult]


@dataclass(frozen=True)
class RotationRun:
    seconds: float
    device: Device
    device_name: str
    workload: Workload
    results: list[RotationResult]  # damacy's own first


@dataclass(frozen=True)
class StepRun:
    seconds: float
    device: Device
    device_name: str
    results: list[StepResult]


def print_json(run: BenchRun | SweepRun | RotationRun | StepRun) -> None:
    versions = {"python": platform.python_version(), "damacy": __version__}
    versions |= installed(TimedLoader.TENSORSTORE, TimedLoader.ZARR)
    print(json.dumps({"versions": versions, "cores": usable_cores(), **asdict(run)}, indent=2))


def print_tables(run: BenchRun) -> None:
    print_line(f"Size {run.size}: float32 batches on {run.device_name}, {usable_cores()} cores")
    _print(_rates(run))
    if staged := [result for result in run.results if result.stage_ms_per_batch]:
        print_line("damacy's stages in ms per batch, summed over threads; stages overlap")
        _print(_stages(staged))
    if checked := sum(result.crops_checked for result in run.results):
        print_line(f"Behind these rates, {checked} crops were checked: all equal zarr-python's.")


def print_sweep(run: SweepRun) -> None:
    print_line(f"Samples/s, as float32 on {run.device_name}, with {usable_cores()} cores")
    table = _table(["codec/chunk/content/crop"], ["damacy", "tensorstore", "ratio", "host stage"])
    for each in run.cells:
        rates = (f"{rate:,.0f}" for rate in each.samples_per_s.values())
        table.add_row(each.cell, *rates, f"{each.ratio:.2f}", f"{each.host_share:.0%}")
    _print(table)
    ranked = sorted(run.cells, key=lambda each: each.ratio)
    for each in ranked[:_PROFILED_CELLS]:
        print_line(cell_profile(each))
    worst, best = ranked[0], ranked[-1]
    print_line(f"Worst: {worst.cell}, {worst.ratio:.2f}. Best: {best.cell}, {best.ratio:.2f}.")
    checked = sum(each.crops_checked for each in run.cells)
    print_line(f"Behind these rates, {checked} crops were checked: all equal what was written.")


def cell_profile(result: CellResult) -> str:
    """What bounds damacy: the cores, a rate, or a stage whose time is near the batch's."""
    rates = ", ".join(f"{name} {rate / 1e9:.1f}" for name, rate in result.bytes_per_s.items())
    stages = ", ".join(f"{name} {ms:.1f}" for name, ms in result.stage_ms_per_batch.items())
    return (
        f"{result.cell}: {result.busy_cores[TimedLoader.DAMACY]:.1f} busy cores; GB/s {rates};"
        f" {result.ms_per_batch:.1f} ms a batch, and in overlapping stages {stages}"
    )


def print_rotation(run: RotationRun) -> None:
    ours, theirs = run.results
    print_line(
        f"Crops of {run.workload.crop_shape} in batches of {ours.batch_size}, rotated in one plane"
        f" and zoomed by {ZOOM[0]} to {ZOOM[1]}, on {run.device_name}"
    )
    table = _table(["method"], ["samples/s", *["peak GPU"] * (run.device != "cpu")])
    for each in run.results:
        peak = [] if each.peak_gpu_bytes is None else [bytes_text(each.peak_gpu_bytes)]
        table.add_row(each.method, f"{each.samples_per_s:,.0f}", *peak)
    _print(table)
    ratio = ours.samples_per_s / theirs.samples_per_s
    print_line(f"Ratio: {ratio:.2f}. One of damacy's crops was checked: it matches grid_sample's.")


def print_steps(run: StepRun) -> None:
    print_line(f"What a Loader adds to a step on {run.device_name}, with {usable_cores()} cores")
    table = _table(["workload"], ["batch", "step ms", "added", "cores"])
    for each in run.results:
        figures = f"{each.step_ms:.1f}", f"{each.added:z.1%}", f"{each.busy_cores:z.1f}"
        table.add_row(each.workload, str(each.batch_size), *figures)
    _print(table)


def _rates(run: BenchRun) -> Table:
    on_gpu = run.device != "cpu"
    figures = ["samples/s", "GB/s", "cores", "peak host", *(["peak GPU"] if on_gpu else [])]
    table = _table(["workload", "loader"], figures)
    for workload in run.workloads:
        outcomes = [each for each in run.outcomes if each.workload is workload.name]
        for row, each in enumerate(outcomes):
            cells = _figures(each) if isinstance(each, Result) else ["failed"]
            table.add_row("" if row else workload.name, each.loader, *cells)
    return table


def _figures(result: Result) -> list[str]:
    peaks = [result.peak_host_bytes, result.peak_gpu_bytes]
    return [
        f"{result.samples_per_s:,.0f}",
        f"{result.output_bytes_per_s / 1e9:.2f}",
        f"{result.busy_cores:.1f}",
        *(bytes_text(peak) for peak in peaks if peak is not None),
    ]


def _stages(results: list[Result]) -> Table:
    stages = list(dict.fromkeys(stage for each in results for stage in each.stage_ms_per_batch))
    table = _table(["workload"], [stage.replace("_", "\n") for stage in stages])
    for result in results:
        times = (result.stage_ms_per_batch.get(stage, 0) for stage in stages)
        table.add_row(result.workload, *(f"{ms:.2f}" for ms in times))
    return table


def _table(labels: list[str], figures: list[str]) -> Table:
    columns = [*map(Column, labels), *(Column(each, justify="right") for each in figures)]
    return Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)


def _print(table: Table) -> None:
    """At its full width, since rich would shorten figures to fit a narrow terminal."""
    output = console()
    output.width = output.measure(table, options=output.options.update_width(1000)).maximum
    output.print(table)
