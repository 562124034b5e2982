"""Times damacy beside tensorstore on many layouts, to find the one on which it leads least."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.cli.bench.cells import Cell, stored_arrays
from damacy.cli.bench.loaders import TimedLoader, start
from damacy.cli.bench.measure import TIMED_BATCHES, Timing, time_batches
from damacy.cli.consumer import Device, consumer_on
from damacy.cli.crops import CropStream, SpotCheck
from damacy.cli.synthetic import make_volume
from damacy.cli.terminal import print_line, spinner

_INDEX_CACHE_BYTES = 64 << 20  # tensorstore's
_ENOUGH_CROPS = 48  # to time, in fewer batches than usual: one may take a second


@dataclass(frozen=True)
class CellResult:
    cell: str
    ratio: float  # of damacy's rate to tensorstore's
    samples_per_s: dict[TimedLoader, float]
    busy_cores: dict[TimedLoader, float]
    host_share: float  # of the bytes that damacy decoded, in its host stage
    ms_per_batch: float  # this and the next two are damacy's profile
    stage_ms_per_batch: dict[str, float]
    bytes_per_s: dict[str, float]  # that are read, decoded and delivered
    crops_checked: int


def time_cells(
    cells: Sequence[Cell], device: Device, seconds: float, data: Path | None
) -> Iterator[CellResult]:
    """Time the cells one by one. Their arrays are kept in `data`, or else removed as it goes."""
    volume_of = functools.cache(make_volume)
    for _, same_data in itertools.groupby(cells, lambda cell: cell._replace(crop="")):
        first, *others = same_data
        with contextlib.ExitStack() as stack:
            folder = data or stack.enter_context(tempfile.TemporaryDirectory("", "damacy-bench-"))
            with spinner(f"Preparing {first._replace(crop='*')}"):
                volume = volume_of(first.volume_content, first.layout.shape)
                uris = stored_arrays(Path(folder), first, volume)
            for cell in first, *others:
                with spinner(f"Timing {cell}"):
                    result = time_cell(cell, uris, volume, device, seconds)
                print_line(f"{cell}: {result.ratio:.2f} times tensorstore's rate", stderr=True)
                yield result


def time_cell(
    cell: Cell, uris: list[str], volume: NDArray[Any], device: Device, seconds: float
) -> CellResult:
    stream = CropStream(uris, volume.shape, cell.crop_shape, cell.batch_size)
    consumer, checked = consumer_on(device), 0
    timings: dict[TimedLoader, Timing] = {}
    batches = min(max(_ENOUGH_CROPS // cell.batch_size, 2), TIMED_BATCHES)
    for loader in TimedLoader.DAMACY, TimedLoader.TENSORSTORE:
        check = SpotCheck(stream, consumer, lambda _: volume)
        with start(loader, stream, volume.dtype, device, consumer, None, _INDEX_CACHE_BYTES) as run:
            timings[loader] = time_batches(run, check, (batches // 2, seconds), (batches, seconds))
        checked += check.verify()
    rates = {name: each.batches * cell.batch_size / each.seconds for name, each in timings.items()}
    ours = timings[TimedLoader.DAMACY]
    assert ours.stats
    on_host = ours.stats.host_decode.output_bytes
    decoded = on_host + ours.stats.decode.output_bytes
    crop_bytes = math.prod(cell.crop_shape) * np.float32().itemsize
    return CellResult(
        cell=str(cell),
        ratio=rates[TimedLoader.DAMACY] / rates[TimedLoader.TENSORSTORE],
        samples_per_s=rates,
        busy_cores={name: each.busy_cores for name, each in timings.items()},
        host_share=on_host / max(decoded, 1),
        ms_per_batch=1e3 * ours.seconds / ours.batches,
        stage_ms_per_batch=ours.stage_ms_per_batch,
        bytes_per_s={
            "read": ours.stats.io.output_bytes / ours.seconds,
            "decoded": decoded / ours.seconds,
            "delivered": rates[TimedLoader.DAMACY] * crop_bytes,
        },
        crops_checked=checked,
    )
