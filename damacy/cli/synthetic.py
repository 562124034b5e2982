"""Made-up volumes that compress as microscopy data does, and their storage as Zarr v3."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray

from damacy.cli.crops import Shape

VOXEL = np.dtype(np.uint16)
Content = Literal["camera", "sparse", "floats", "labels"]
VOXELS: dict[Content, np.dtype[Any]] = {
    "camera": VOXEL,
    "sparse": VOXEL,
    "floats": np.dtype(np.float32),
    "labels": np.dtype(np.uint64),
}
ZSTD = {"name": "zstd", "configuration": {"level": 3, "checksum": False}}


def blosc(compressor: str, level: int, shuffle: str) -> dict[str, Any]:
    settings = {"cname": compressor, "clevel": level, "shuffle": shuffle}
    return {"name": "blosc", "configuration": settings | {"typesize": VOXEL.itemsize}}


@dataclass(frozen=True)
class StorageLayout:
    shape: Shape
    chunk: Shape
    shard: Shape | None
    compressor: dict[str, Any] | None


def make_volume(content: Content, shape: Shape) -> NDArray[Any]:
    """Make a volume of one of these contents.

    camera   bright blobs with shot noise, over a dark offset
    sparse   half zeros, half noise
    floats   a smooth field with a little noise, which was once packed into 16 bits
    labels   wavy cells with large ids, which compress a hundredfold
    """
    volume = np.empty(shape, VOXELS[content])
    depth, height, width = shape
    blobs = np.outer(np.sin(np.arange(height) / 30), np.sin(np.arange(width) / 40))

    def fill(z: int) -> None:
        random = default_rng(z)
        if content == "sparse":
            noise = random.integers(2**16, size=blobs.shape, dtype=np.uint16)
            volume[z] = noise * random.integers(2, size=blobs.shape, dtype=np.uint16)
        elif content == "floats":
            field = 250 + 30 * blobs * np.sin(z / 20) + 0.02 * random.standard_normal(blobs.shape)
            volume[z] = np.rint(field * 700) / 700
        elif content == "labels":
            y, x = np.ogrid[:height, :width]
            layer, row = (z + 9 * blobs) // 45, (y + 10 * np.sin(x / 25 + z / 35)) // 40
            column = (x + 12 * np.sin(y / 30 + z / 20)) // 40
            volume[z] = ((layer * 100 + row) * 100 + column + 20_000) * 1_000_003
        else:
            photons = 20 + 1500 * np.maximum(blobs * np.sin(z / 20), 0) ** 2
            volume[z] = 100 + photons + np.sqrt(photons) * random.standard_normal(blobs.shape)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(depth)))
    return volume


def write_array(path: Path, volume: NDArray[Any], layout: StorageLayout) -> None:
    import zarr

    array = zarr.create_array(
        path,
        shape=layout.shape,
        dtype=volume.dtype,
        chunks=layout.chunk,
        shards=layout.shard,
        compressors=layout.compressor,
        # Spares a comparison of each chunk with the fill value.
        config={"write_empty_chunks": True},
    )
    array[...] = volume
