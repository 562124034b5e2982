"""Times Loader, with a normalised image, beside Pipeline and a torch DataLoader, on the same crops.

PYTHONPATH=tests python -m benchmarks.training FOLDER --crop 128,128,128 --batch-size 128
"""

from __future__ import annotations

import argparse
import itertools
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import damacy
from damacy.cli.crops import as_slices, open_with_zarr
from damacy.sample import Box
from damacy.training.binding import bind

_MEAN, _STD = 100.0, 30.0
_WARM_UP_SHARE = 0.3
_WARM_UP_BATCHES = 4
_ROUNDS = 2
_WORKER_BATCH_BYTES = 32 << 20


class Crops:
    """The sampler's crops, for the two loaders that do not take a sampler."""

    def __init__(self, uris: Sequence[str], shape: Sequence[int]) -> None:
        self.uris, self.shape = uris, shape
        self.sampler = damacy.RandomCrops(uris, shape, n=2**40)
        self._draws = bind(self.sampler, None, None, 1, None).draws
        self._arrays: dict[str, Any] = {}

    def boxes(self, start: int, stop: int) -> list[tuple[str, Box]]:
        drawn = self._draws.draw(0, np.arange(start, stop))
        corners = drawn.origin.tolist(), (drawn.origin + self.shape).tolist()
        rows = zip(drawn.source.tolist(), *corners, strict=True)
        return [(self.uris[source], tuple(zip(a, b, strict=True))) for source, a, b in rows]

    def read(self, start: int, stop: int) -> Any:
        """With zarr-python, in the stored type: the cast is cheaper after the copy to a GPU."""
        boxes = self.boxes(start, stop)
        for uri in {uri for uri, _ in boxes} - self._arrays.keys():
            self._arrays[uri] = open_with_zarr(uri)
        return np.stack([self._arrays[uri][as_slices(box)] for uri, box in boxes])


class _Batches:
    def __init__(self, crops: Crops, size: int) -> None:
        self._crops, self._size = crops, size

    def __len__(self) -> int:
        return 2**30

    def __getitem__(self, number: int) -> Any:
        return torch.from_numpy(self._crops.read(number * self._size, (number + 1) * self._size))


def pipeline_batches(crops: Crops, size: int, settings: dict[str, Any]) -> Iterator[Any]:
    config = damacy.Config(samples_per_batch=size, sample_shape=crops.shape, **settings)
    blocks = (crops.boxes(start, start + size) for start in itertools.count(0, size))
    with damacy.Pipeline(config) as pipeline:
        pipeline.push(itertools.starmap(damacy.Sample, itertools.chain.from_iterable(blocks)))
        while True:
            yield torch.from_dlpack(pipeline.pop())


def loader_batches(crops: Crops, size: int, settings: dict[str, Any]) -> Iterator[Any]:
    fields = {"image": damacy.Field(mean=_MEAN, std=_STD)}
    with damacy.Loader(crops.sampler, size, fields=fields, world_size=1, **settings) as loader:
        for batch in loader:
            yield batch["image"]


def dataloader_batches(crops: Crops, size: int, device: Any, workers: int) -> Iterator[Any]:
    """Large batches come in parts, or else the workers' queues would overflow shared memory."""
    room = min(_WORKER_BATCH_BYTES, shutil.disk_usage("/dev/shm").free // (4 * workers))
    part = max(1, min(size, room // crops.read(0, 1).nbytes))
    parts = torch.utils.data.DataLoader(
        _Batches(crops, part), None, num_workers=workers, pin_memory=device.type == "cuda"
    )
    for stored in parts:
        yield stored.to(device, non_blocking=True).float().sub_(_MEAN).div_(_STD)


def samples_per_second(
    batches: Any, first: Any, device: Any, seconds: float, warm_up_batches: int
) -> float:
    def consume(at_least: int, duration: float) -> float:
        started, samples = time.perf_counter(), 0
        for count, batch in enumerate(batches, 1):
            samples += len(batch)
            if device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            if count >= at_least and time.perf_counter() - started >= duration:
                break
        return samples / (time.perf_counter() - started)

    try:
        if not np.allclose(
            next(batches)[0].cpu().numpy(), first, rtol=1e-5, atol=1e-5, equal_nan=True
        ):
            raise SystemExit("a loader's first crop differs from zarr-python's")
        consume(warm_up_batches, _WARM_UP_SHARE * seconds)
        return consume(1, seconds)
    finally:
        batches.close()


def arrays_in(names: Sequence[str]) -> list[str]:
    def is_array(path: Path) -> bool:
        return (path / "zarr.json").exists() or (path / ".zarray").exists()

    found: list[str] = []
    for name in names:
        is_folder = Path(name).is_dir() and not is_array(Path(name))
        found += sorted(map(str, filter(is_array, Path(name).iterdir()))) if is_folder else [name]
    return found


def crop_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("arrays", nargs="+", help="arrays of one type, or folders of them")
    parser.add_argument("--crop", required=True, type=lambda text: list(map(int, text.split(","))))
    parser.add_argument("--batch-size", required=True, type=int)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--budget", type=int, help="max_gpu_memory_bytes")
    return parser


def main() -> None:
    parser = crop_parser(__doc__)
    parser.add_argument("--workers", type=int, default=16, help="of the DataLoader; 0 skips it")
    parser.add_argument("--seconds", type=float, default=2.5, help="of each timed run")
    options = parser.parse_args()

    device, size = torch.device(options.device), options.batch_size
    setting = "cpu" if device.type == "cpu" else device.index or 0
    settings = {"device": setting, "max_gpu_memory_bytes": options.budget}
    crops = Crops(arrays_in(options.arrays), options.crop)
    stored = crops.read(0, 1)[0].astype(np.float32)
    normalised = (stored - _MEAN) / _STD
    best: dict[str, float] = {}

    def run(name: str, start: Callable[[], Iterator[Any]], first: Any, warm_up: int) -> None:
        rate = samples_per_second(start(), first, device, options.seconds, warm_up)
        best[name] = max(rate, best.get(name, 0))
        output = rate * math.prod(options.crop) * 4 / 1e9
        print(f"{name:<10} {rate:10.1f} samples/s {output:7.2f} GB/s", flush=True)

    for _ in range(_ROUNDS):  # by turns, so that a drift of the machine hits both
        run("Pipeline", lambda: pipeline_batches(crops, size, settings), stored, _WARM_UP_BATCHES)
        run("Loader", lambda: loader_batches(crops, size, settings), normalised, _WARM_UP_BATCHES)
    print(f"Loader / Pipeline   {best['Loader'] / best['Pipeline']:.3f}", flush=True)
    if workers := options.workers:
        run(
            "DataLoader",
            lambda: dataloader_batches(crops, size, device, workers),
            normalised,
            workers,
        )
        print(f"Loader / DataLoader {best['Loader'] / best['DataLoader']:.1f}")


if __name__ == "__main__":
    try:
        main()
    except (damacy.DamacyError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from None
