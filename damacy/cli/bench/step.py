"""What a Loader adds to a training step: the step's time when fed, over that on one kept batch."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import damacy
from damacy.cli.bench.measure import WARM_UP_SHARE, time_calls
from damacy.cli.bench.workloads import Size, Workload, WorkloadName
from damacy.cli.consumer import Device

_ENDLESS = 2**50
_ROUNDS = 3
_LEAST_STEPS = 3
_PATCH = 4  # voxels along each axis
_BATCH_VOXELS = {Size.SMALL: 1 << 19, Size.FULL: 1 << 24}
_CHANNELS = {Size.SMALL: 16, Size.FULL: 256}


@dataclass(frozen=True)
class StepResult:
    workload: WorkloadName
    batch_size: int
    step_ms: float
    added: float  # as a share of the step: the median of the rounds
    busy_cores: float  # beyond the step's own


def measure_step(workload: Workload, uris: list[str], device: Device, seconds: float) -> StepResult:
    size = max(1, _BATCH_VOXELS[workload.size] // math.prod(workload.crop_shape))
    crops = damacy.RandomCrops(uris, workload.crop_shape, _ENDLESS)
    fields = {"image": damacy.Field(mean=300, std=200, dtype="f32" if device == "cpu" else "bf16")}
    step = _training_step(workload, device)
    with damacy.Loader(crops, size, fields=fields, device=device, world_size=1) as loader:
        fed = (batch["image"] for batch in loader)
        kept = itertools.repeat(next(fed).clone())
        step(next(kept))  # torch chooses its kernels
        rounds = [
            (*_time_steps(step, kept, seconds), *_time_steps(step, fed, seconds))
            for _ in range(_ROUNDS)
        ]
    figures = [(1e3 * alone, both / alone - 1, more - own) for alone, own, both, more in rounds]
    return StepResult(workload.name, size, *map(statistics.median, zip(*figures, strict=True)))


def _training_step(workload: Workload, device: Device) -> Callable[[Any], None]:
    """Cut the crops into patches, and train two convolutions on those."""
    import torch
    from torch import nn

    depth, height, width = (min(_PATCH, extent) for extent in workload.crop_shape)
    patch, channels = (depth, height, width), _CHANNELS[workload.size]
    layers: list[nn.Module] = [nn.Conv3d(1, channels, patch, patch)]
    for _ in range(2):
        layers += [nn.GELU(), nn.Conv3d(channels, channels, 3, padding=1)]
    model = nn.Sequential(*layers).to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step(crops: Any) -> None:
        loss = model(crops[:, None]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step


def _time_steps(
    step: Callable[[Any], None], batches: Iterator[Any], seconds: float
) -> tuple[float, float]:
    """Return the seconds of a step, and the busy cores."""
    time_calls(lambda: step(next(batches)), _LEAST_STEPS, WARM_UP_SHARE * seconds / _ROUNDS)
    timing = time_calls(lambda: step(next(batches)), _LEAST_STEPS, seconds / _ROUNDS)
    return timing.seconds / timing.batches, timing.busy_cores
