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
Content = Literal["camera", "sparse"]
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


def make_volume(content: Content, shape: Shape) -> NDArray[np.uint16]:
    """Camera: bright blobs with shot noise over a dark offset. Sparse: half zeros, half noise."""
    volume = np.empty(shape, VOXEL)
    depth, height, width = shape
    blobs = np.outer(np.sin(np.arange(height) / 30), np.sin(np.arange(width) / 40))

    def fill(z: int) -> None:
        random = default_rng(z)
        if content == "sparse":
            noise = random.integers(2**16, size=blobs.shape, dtype=np.uint16)
            volume[z] = noise * random.integers(2, size=blobs.shape, dtype=np.uint16)
        else:
            photons = 20 + 1500 * np.maximum(blobs * np.sin(z / 20), 0) ** 2
            volume[z] = 100 + photons + np.sqrt(photons) * random.standard_normal(blobs.shape)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(depth)))
    return volume


def write_array(path: Path, volume: NDArray[np.uint16], layout: StorageLayout) -> None:
    import zarr

    array = zarr.create_array(
        path,
        shape=layout.shape,
        dtype=VOXEL,
        chunks=layout.chunk,
        shards=layout.shard,
        compressors=layout.compressor,
        # Spares a comparison of each chunk with the fill value.
        config={"write_empty_chunks": True},
    )
    array[...] = volume
