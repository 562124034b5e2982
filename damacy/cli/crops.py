"""A repeatable stream of random crops, and the check of some of them against zarr-python."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import typer
from numpy.random import default_rng  # now, since loading it swallows a Ctrl-C
from numpy.typing import NDArray

from damacy.cli.consumer import Consumer
from damacy.cli.terminal import CommandError
from damacy.config import MAX_RANK
from damacy.sample import Box

Shape = tuple[int, ...]
Crop = tuple[str, Box]

_CROP_ELEMENTS = 64**3
_SIDE = re.compile(r"0*[1-9][0-9]{0,18}")


@dataclass(frozen=True)
class CropStream:
    """Endless batches of crops, uniform over arrays of one shape and over origins."""

    uris: Sequence[str]
    array_shape: Shape
    crop_shape: Shape
    batch_size: int

    def batch(self, number: int) -> list[Crop]:
        """Seeded by its number, so that a check can find a batch again without a replay."""
        random = default_rng(number)
        arrays = random.integers(len(self.uris), size=self.batch_size).tolist()
        last_origin = np.subtract(self.array_shape, self.crop_shape)
        starts = random.integers(last_origin + 1, size=(self.batch_size, len(last_origin)))
        stops = starts + self.crop_shape
        return [
            (self.uris[array], tuple(zip(start, stop, strict=True)))
            for array, start, stop in zip(arrays, starts.tolist(), stops.tolist(), strict=True)
        ]

    def __iter__(self) -> Iterator[Crop]:
        return itertools.chain.from_iterable(map(self.batch, itertools.count()))


def parse_crop(text: str) -> Shape:
    sides = re.split(r"\s*[,x]\s*|\s+", text.lower().strip("()[], "))
    if len(sides) > MAX_RANK or not all(map(_SIDE.fullmatch, sides)):
        raise typer.BadParameter(
            f"{text!r} is not a list of positive sizes, such as 32,256,256", param_hint="--crop"
        )
    return tuple(int(side.lstrip("0")) for side in sides)


def choose_crop(shape: Shape) -> Shape:
    """Up to half of each of the last three long axes; all of a short last axis, such as colours."""
    spatial = [axis for axis, extent in enumerate(shape) if extent > 4][-3:]
    side = round(_CROP_ELEMENTS ** (1 / max(len(spatial), 1)))
    crop = [1] * (len(shape) - 1) + [shape[-1]]
    for axis in spatial:
        crop[axis] = min(side, shape[axis] // 2)
    return tuple(crop)


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def open_with_zarr(uri: str) -> Any:
    import zarr

    return zarr.open_array(uri, mode="r")


@dataclass
class SpotCheck:
    """Keeps a crop of a few batches, early and late, to compare once the clock has stopped."""

    stream: CropStream
    consumer: Consumer
    open_array: Callable[[str], Any] = open_with_zarr
    kept: dict[tuple[int, int], NDArray[Any]] = field(default_factory=dict)

    def offer(self, number: int, batch: Any) -> None:
        if number < 8 or number.bit_count() == 1:
            row = (len(self.kept) * 7 - 1) % self.stream.batch_size
            self.kept[number, row] = self.consumer.copy_to_host(batch[row])

    def verify(self) -> int:
        """Return how many crops were compared, or raise if one differs."""
        wrong = []
        for (number, row), delivered in self.kept.items():
            uri, box = self.stream.batch(number)[row]
            expected = self._read_with_zarr(uri, box).astype(delivered.dtype)
            if not np.array_equal(delivered, expected, equal_nan=True):
                wrong.append(f"{list(box)} of {uri}")
        if wrong:
            raise CommandError(
                f"{len(wrong)} of {len(self.kept)} crops differ from what zarr-python reads;"
                f" the first is {wrong[0]}"
            )
        return len(self.kept)

    def _read_with_zarr(self, uri: str, box: Box) -> NDArray[Any]:
        try:
            return np.asarray(self.open_array(uri)[as_slices(box)])
        except Exception as error:  # zarr and its codecs raise every kind
            raise CommandError(
                f"the crops could not be checked: zarr-python cannot read {uri}: {error}"
            ) from error
