"""Times damacy beside tensorstore on many layouts, to find the one on which it leads least."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from damacy.cli.bench.cells import Cell, write_arrays
from damacy.cli.bench.loaders import TimedLoader, start
from damacy.cli.bench.measure import Timing, time_batches
from damacy.cli.consumer import Device, consumer_on
from damacy.cli.crops import CropStream, SpotCheck
from damacy.cli.synthetic import make_volume
from damacy.cli.terminal import spinner

_INDEX_CACHE_BYTES = 64 << 20  # tensorstore's
_WARM_UP_BATCHES = 2  # of the largest chunks, each takes about a second


@dataclass(frozen=True)
class CellResult:
    cell: str
    ratio: float  # of damacy's rate to tensorstore's
    samples_per_s: dict[TimedLoader, float]
    busy_cores: dict[TimedLoader, float]
    host_share: float  # of the bytes that damacy decoded, in its host stage
    stage_ms_per_batch: dict[str, float]
    crops_checked: int


def time_cells(
    cells: Sequence[Cell], device: Device, seconds: float, parent: Path | None
) -> Iterator[CellResult]:
    """Time the cells one by one. Their data lies in a temporary folder in `parent`."""
    volume_of = functools.cache(make_volume)
    for _, same_data in itertools.groupby(cells, lambda cell: cell._replace(crop="")):
        first, *others = same_data
        with tempfile.TemporaryDirectory(prefix="damacy-bench-", dir=parent) as folder:
            with spinner(f"Writing {first._replace(crop='*')}"):
                volume = volume_of(first.volume_content, first.layout.shape)
                uris = write_arrays(Path(folder), volume, first.layout)
            for cell in first, *others:
                with spinner(f"Timing {cell}"):
                    result = time_cell(cell, uris, volume, device, seconds)
                yield result


def time_cell(
    cell: Cell, uris: list[str], volume: NDArray[Any], device: Device, seconds: float
) -> CellResult:
    stream = CropStream(uris, volume.shape, cell.crop_shape, cell.batch_size)
    consumer, checked = consumer_on(device), 0
    timings: dict[TimedLoader, Timing] = {}
    for loader in TimedLoader.DAMACY, TimedLoader.TENSORSTORE:
        check = SpotCheck(stream, consumer, lambda _: volume)
        with start(loader, stream, volume.dtype, device, consumer, None, _INDEX_CACHE_BYTES) as run:
            timings[loader] = time_batches(run, check, seconds, (_WARM_UP_BATCHES, seconds))
        checked += check.verify()
    rates = {name: each.batches * cell.batch_size / each.seconds for name, each in timings.items()}
    ours = timings[TimedLoader.DAMACY]
    return CellResult(
        cell=str(cell),
        ratio=rates[TimedLoader.DAMACY] / rates[TimedLoader.TENSORSTORE],
        samples_per_s=rates,
        busy_cores={name: each.busy_cores for name, each in timings.items()},
        host_share=ours.host_share,
        stage_ms_per_batch=ours.stage_ms_per_batch,
        crops_checked=checked,
    )
