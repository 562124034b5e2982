"""What is timed: random crops of uint16 volumes, delivered as float32."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from damacy.cli.crops import Shape
from damacy.cli.synthetic import VOXEL, ZSTD, Content, StorageLayout, blosc


class Size(StrEnum):
    SMALL = "small"
    FULL = "full"


class WorkloadName(StrEnum):
    SPARSE_ZSTD = "sparse-zstd"
    CAMERA_ZSTD = "camera-zstd"
    CAMERA_BLOSC_ZSTD = "camera-blosc-zstd"
    CAMERA_BLOSC_LZ4 = "camera-blosc-lz4"
    CAMERA_RAW = "camera-raw"
    COARSE_BLOSC_ZSTD = "coarse-blosc-zstd"
    TILES_ZSTD = "tiles-zstd"


@dataclass(frozen=True)
class Workload:
    name: WorkloadName
    size: Size
    content: Content
    layout: StorageLayout
    n_arrays: int
    crop_shape: Shape
    batch_size: int
    budget_bytes: int | None  # damacy's max_gpu_memory_bytes

    @property
    def decoded_bytes(self) -> int:
        return self.n_arrays * math.prod(self.layout.shape) * VOXEL.itemsize


@dataclass(frozen=True)
class _AccessPattern:
    """How arrays are cut for storage, and how they are cropped at each size."""

    chunk: Shape
    shard: Shape | None
    crop_and_batch: dict[Size, tuple[Shape, int]]


_BLOCKS = _AccessPattern(
    chunk=(32, 64, 64),
    shard=(256, 256, 512),
    crop_and_batch={Size.SMALL: ((32, 96, 96), 16), Size.FULL: ((128, 128, 128), 128)},
)
# Most of each chunk is not wanted.
_THIN_SLABS = _AccessPattern(
    chunk=(32, 512, 512),
    shard=None,
    crop_and_batch={Size.SMALL: ((4, 256, 256), 4), Size.FULL: ((4, 256, 256), 64)},
)
# The cost per sample and per chunk shows.
_TILES = _AccessPattern(
    chunk=(1, 128, 128),
    shard=(64, 512, 512),
    crop_and_batch={Size.SMALL: ((1, 224, 224), 32), Size.FULL: ((1, 224, 224), 512)},
)
_BLOSC_ZSTD = blosc("zstd", 1, "bitshuffle")
_RECIPES: dict[WorkloadName, tuple[Content, dict[str, Any] | None, _AccessPattern]] = {
    WorkloadName.SPARSE_ZSTD: ("sparse", ZSTD, _BLOCKS),
    WorkloadName.CAMERA_ZSTD: ("camera", ZSTD, _BLOCKS),
    WorkloadName.CAMERA_BLOSC_ZSTD: ("camera", _BLOSC_ZSTD, _BLOCKS),
    WorkloadName.CAMERA_BLOSC_LZ4: ("camera", blosc("lz4", 5, "shuffle"), _BLOCKS),
    WorkloadName.CAMERA_RAW: ("camera", None, _BLOCKS),
    WorkloadName.COARSE_BLOSC_ZSTD: ("camera", _BLOSC_ZSTD, _THIN_SLABS),
    WorkloadName.TILES_ZSTD: ("camera", ZSTD, _TILES),
}


def workload_of(name: WorkloadName, size: Size) -> Workload:
    """Either size is large beside a batch, so that the crops of one seldom share a chunk."""
    content, compressor, access = _RECIPES[name]
    if size is Size.FULL:
        shape, n_arrays, budget_bytes = (512, 512, 512), 32, 6 * 2**30
    else:
        shape, n_arrays, budget_bytes = (64, 512, 512), 8, None
    shard = access.shard and tuple(map(min, access.shard, shape))
    layout = StorageLayout(shape, access.chunk, shard, compressor)
    crop_shape, batch_size = access.crop_and_batch[size]
    return Workload(name, size, content, layout, n_arrays, crop_shape, batch_size, budget_bytes)
