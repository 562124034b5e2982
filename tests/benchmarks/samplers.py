"""Times Windows, and crops of views, beside RandomCrops of the same whole arrays.

    PYTHONPATH=tests python -m benchmarks.samplers FOLDER --crop 1,224,224 --batch-size 512

The views cut each array into parts along its first axis, as episodes do, so all three read the same
voxels. They take turns, and the first crops of each are compared with zarr-python's.
"""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import damacy
from benchmarks.training import arrays_in, crop_parser
from damacy.cli.crops import open_with_zarr

_CHECKED_CROPS = 4
_WARM_UP_SHARE = 0.3


def endless(loader: damacy.Loader) -> Iterator[Any]:
    while True:
        yield from loader


def check(batch: Any, starts: list[tuple[str, int]]) -> None:
    """`starts` has each source's array, and where it starts on the first axis."""
    for row, crop in enumerate(batch["image"][:_CHECKED_CROPS].cpu().numpy()):
        (uri, start), corner = starts[batch.source[row]], batch.origin[row].copy()
        corner[0] += start
        if not np.array_equal(
            crop, open_with_zarr(uri)[tuple(map(slice, corner, corner + crop.shape))]
        ):
            raise SystemExit(f"the crop of {uri} at {corner} differs from zarr-python's")


def measure(
    batches: Iterator[Any], wait: Callable[[], None], seconds: float
) -> tuple[float, float]:
    """Samples a second, and the loop's own CPU seconds for each batch."""
    started, used, samples = time.perf_counter(), time.thread_time(), 0
    for count, batch in enumerate(batches, 1):
        samples += len(batch.index)
        if count > 1 and time.perf_counter() - started >= seconds:
            break
    used = time.thread_time() - used
    wait()
    return samples / (time.perf_counter() - started), used / count


def main() -> None:
    parser = crop_parser(__doc__)
    parser.add_argument("--parts", type=int, default=32, help="views of each array")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each sampler in each round")
    options = parser.parse_args()

    arrays, device = damacy.open(arrays_in(options.arrays)), torch.device(options.device)
    wholes, views, parts = [(array.uri, 0) for array in arrays], [], []
    for array in arrays:
        edges = np.linspace(0, array.shape[0], options.parts + 1).astype(int).tolist()
        views += [array.isel({0: slice(*ends)}) for ends in itertools.pairwise(edges)]
        parts += [(array.uri, start) for start in edges[:-1]]
    samplers = {
        "RandomCrops": (damacy.RandomCrops(arrays, options.crop, n=2**40), wholes),
        "Windows": (damacy.Windows(arrays, options.crop), wholes),
        f"{len(views)} views": (damacy.RandomCrops(views, options.crop, n=2**40), parts),
    }
    settings = {
        "device": "cpu" if device.type == "cpu" else device.index or 0,
        "max_gpu_memory_bytes": options.budget,
        "fields": {"image": damacy.Field(dtype="float32")},
        "world_size": 1,
    }
    wait = torch.cuda.current_stream().synchronize if device.type == "cuda" else lambda: None
    streams = {}
    for name, (sampler, starts) in samplers.items():
        streams[name] = endless(damacy.Loader(sampler, options.batch_size, **settings))
        check(next(streams[name]), starts)
        measure(streams[name], wait, options.seconds)

    def turn(name: str) -> tuple[float, float]:
        """What was read ahead during the others' turns does not count."""
        measure(streams[name], wait, _WARM_UP_SHARE * options.seconds)
        return measure(streams[name], wait, options.seconds)

    rounds = []
    for _ in range(options.rounds):
        rounds.append({name: turn(name) for name in streams})
        rates = (f"{name} {rate:.0f}" for name, (rate, _) in rounds[-1].items())
        print("samples/s:", ", ".join(rates), flush=True)
    for name in streams:
        ratio = statistics.median(each[name][0] / each["RandomCrops"][0] for each in rounds)
        loop = 1e6 * statistics.median(each[name][1] for each in rounds)
        print(f"{name:12} {ratio:.2f} of RandomCrops; {loop:.0f} µs of the loop's CPU a batch")


if __name__ == "__main__":
    main()
