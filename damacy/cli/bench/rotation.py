"""Rotated and zoomed crops: damacy's own, beside a margin that is read and given to torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

import damacy
from damacy.cli.bench.measure import TIMED_BATCHES, WARM_UP_SHARE, time_calls
from damacy.cli.bench.workloads import Workload
from damacy.cli.consumer import Device, consumer_on
from damacy.cli.crops import Shape, open_with_zarr
from damacy.cli.terminal import CommandError

ZOOM = 0.7, 1.4
_ENDLESS = 2**50
_SHARE_OF_BATCH = 4  # margins have six times the voxels, and torch's copies of them must fit
_TOLERANCE = 1e-4  # of the range


class RotationMethod(StrEnum):
    RESAMPLE = "rotate and zoom"
    GRID_SAMPLE = "margin and grid_sample"


@dataclass(frozen=True)
class RotationResult:
    method: RotationMethod
    batch_size: int
    samples_per_s: float
    peak_gpu_bytes: int | None


def measure_rotation(
    method: RotationMethod, workload: Workload, uris: list[str], device: Device, seconds: float
) -> RotationResult:
    """Each call needs a process of its own, for the peak."""
    import torch

    consumer, shape = consumer_on(device), workload.crop_shape
    size = max(workload.batch_size // _SHARE_OF_BATCH, 1)
    torch.zeros(1, device=device)  # its context is no part of the peak
    before = consumer.gpu_bytes_in_use()
    if method is RotationMethod.RESAMPLE:
        crops = damacy.RandomCrops(uris, shape, _ENDLESS, rotate={(1, 2): 180}, zoom=ZOOM)
        fields = {"image": damacy.Field(dtype="f32")}
    else:
        crops, fields = damacy.RandomCrops(uris, _with_margin(shape), _ENDLESS), None
    with damacy.Loader(crops, size, fields=fields, device=device, world_size=1) as loader:
        batches = (
            iter(loader) if method is RotationMethod.RESAMPLE else _grid_sampled(loader, shape)
        )

        def take() -> None:
            next(batches)
            consumer.wait()

        for duration in 0, WARM_UP_SHARE * seconds, seconds:
            timing = time_calls(take, TIMED_BATCHES, duration)
        peak = None if device == "cpu" else consumer.gpu_bytes_in_use() - before
        if method is RotationMethod.RESAMPLE:
            _check_first_sample(next(batches), uris)
    return RotationResult(method, size, timing.batches * size / timing.seconds, peak)


def _with_margin(shape: Shape) -> Shape:
    depth, side = shape[0], math.hypot(*shape[1:])
    return tuple(math.ceil(extent / ZOOM[0]) for extent in (depth, side, side))


def _grid_sampled(loader: damacy.Loader, shape: Shape) -> Iterator[Any]:
    """As a user would write it. The margins arrive in their stored type."""
    import torch

    scale = torch.tensor(shape[::-1]), torch.tensor(_with_margin(shape)[::-1])[:, None]
    for batch in loader:
        margins = batch["image"][:, None].float()
        angle, zoom = torch.rand(2, len(margins))
        cos, sin = torch.cos(2 * math.pi * angle), torch.sin(2 * math.pi * angle)
        matrix = torch.eye(3, 4).repeat(len(margins), 1, 1)
        matrix[:, 0, 0], matrix[:, 0, 1], matrix[:, 1, 0], matrix[:, 1, 1] = cos, sin, -sin, cos
        matrix[:, :, :3] *= scale[0] / scale[1]
        matrix /= (ZOOM[0] * (ZOOM[1] / ZOOM[0]) ** zoom)[:, None, None]
        sizes = [len(margins), 1, *shape]
        grid = torch.nn.functional.affine_grid(matrix.to(margins.device), sizes, False)
        del batch
        yield torch.nn.functional.grid_sample(margins, grid, align_corners=False)
        del margins, grid


def _check_first_sample(batch: damacy.FieldBatch, uris: list[str]) -> None:
    """Compare it with what `grid_sample` makes of the voxels that zarr-python reads."""
    import torch

    got, matrix = batch["image"][0].cpu(), batch.transform[0]
    places = np.moveaxis(np.indices(got.shape), 0, -1) @ matrix[:3, :3].T + matrix[:3, 3]
    low = np.floor(places.min(axis=(0, 1, 2))).astype(int).clip(0)
    high = np.ceil(places.max(axis=(0, 1, 2))).astype(int)
    box = open_with_zarr(uris[batch.source[0]])[tuple(map(slice, low, high + 1))].astype(float)
    grid = (2 * (places - low) + 1) / box.shape - 1
    wanted = torch.nn.functional.grid_sample(
        torch.tensor(box)[None, None], torch.tensor(grid).flip(-1)[None], align_corners=False
    )
    if not (got - wanted[0, 0]).abs().max() <= _TOLERANCE * np.ptp(box):
        raise CommandError("a rotated crop differs from what grid_sample makes of the same voxels")
