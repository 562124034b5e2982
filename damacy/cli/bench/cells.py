"""The cells of the sweep: each codec, with each size of chunk, content and way to crop."""

from __future__ import annotations

import fnmatch
import itertools
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from damacy.cli.bench.datasets import check_room_for, load_into_page_cache
from damacy.cli.crops import Shape
from damacy.cli.synthetic import VOXELS, ZSTD, Content, StorageLayout, blosc
from damacy.cli.terminal import CommandError

# tensorstore lacks plain LZ4, and only the host decodes blosclz.
_CODECS: dict[str, dict[str, Any] | None] = {
    "raw": None,
    "zstd": ZSTD,
    "gzip": {"name": "gzip", "configuration": {"level": 5}},
    "blosc-lz4": blosc("lz4", 5, "shuffle"),
    "blosc-zstd": blosc("zstd", 3, "shuffle"),
    "blosc-zlib": blosc("zlib", 5, "shuffle"),
    "blosclz": blosc("blosclz", 5, "shuffle"),
}
# A chunk's bytes, and the length of its last two axes.
_CHUNKS = {
    "32K": (32 << 10, 32),
    "1M": (1 << 20, 128),
    "16M": (16 << 20, 256),
    "150M": (144 << 20, 512),
}
_CONTENTS: dict[str, Content] = {"noise": "camera", "floats": "floats", "labels": "labels"}
# A crop, and the size of a batch.
_CROPS = {"patches": ((16, 96, 96), 64), "slabs": ((32, 384, 384), 4)}

_PLANE = (512, 512)
_LEAST_ARRAY_BYTES = 128 << 20
_SHARDED_BELOW_BYTES, _SHARD_DEPTH = 1 << 20, 32
_BATCH_CHUNK_BYTES = 1200 << 20  # one chunk for each crop, so 8 of the largest
# The crops of a batch should seldom share a chunk, and the warm-up should meet most of the files.
_MOST_ARRAYS, _MOST_FILES = 64, 2048


class Cell(NamedTuple):
    codec: str
    chunk: str
    content: str
    crop: str

    def __str__(self) -> str:
        return "/".join(self)

    @property
    def volume_content(self) -> Content:
        return _CONTENTS[self.content]

    @property
    def layout(self) -> StorageLayout:
        nbytes, side = _CHUNKS[self.chunk]
        itemsize = VOXELS[self.volume_content].itemsize
        depth = max(nbytes, _LEAST_ARRAY_BYTES) // itemsize // math.prod(_PLANE)
        chunk = nbytes // itemsize // side**2, side, side
        shard = (_SHARD_DEPTH, *_PLANE) if nbytes < _SHARDED_BELOW_BYTES else None
        return StorageLayout((depth, *_PLANE), chunk, shard, _CODECS[self.codec])

    @property
    def crop_shape(self) -> Shape:
        return _CROPS[self.crop][0]

    @property
    def batch_size(self) -> int:
        return min(_CROPS[self.crop][1], _BATCH_CHUNK_BYTES // _CHUNKS[self.chunk][0])


def matching_cells(patterns: Sequence[str]) -> list[Cell]:
    """Return the cells whose names, or their first parts, match a pattern. With none, all."""
    axes = _CODECS, _CHUNKS, _CONTENTS, _CROPS
    cells = list(itertools.starmap(Cell, itertools.product(*axes)))
    chosen: set[Cell] = set()
    for pattern in patterns or ["*"]:
        whole = f"{pattern.strip().strip('/').lower()}/*"
        found = {cell for cell in cells if fnmatch.fnmatchcase(f"{cell}/".lower(), whole)}
        if not found:
            parts = "/".join("{" + ",".join(axis) + "}" for axis in axes)
            raise CommandError(f"no cell matches {pattern}; they are named {parts}")
        chosen |= found
    return [cell for cell in cells if cell in chosen]


def stored_arrays(parent: Path, cell: Cell, volume: NDArray[Any]) -> list[str]:
    """Return the paths of the cell's arrays, which are in the page cache then.

    They are written unless `parent` has them: the volume once, and the others as hard links.
    """
    layout = cell.layout
    files = math.prod(layout.shape) // math.prod(layout.shard or layout.chunk)
    names = [f"{number:02}.zarr" for number in range(min(_MOST_ARRAYS, _MOST_FILES // files))]
    recipe = zlib.crc32(repr((layout, names)).encode())
    folder = parent / "-".join(["sweep", *cell[:-1], f"{recipe:08x}"])
    if folder.exists():
        load_into_page_cache(path for path in (folder / names[0]).rglob("*") if path.is_file())
    else:
        check_room_for(parent, volume.nbytes, "--cell")
        with tempfile.TemporaryDirectory(prefix="damacy-bench-", dir=parent) as temporary:
            draft = Path(temporary, folder.name)  # so only a complete folder gets the name
            _write_array(draft / names[0], volume, layout)
            for name in names[1:]:
                shutil.copytree(draft / names[0], draft / name, copy_function=os.link)
            draft.rename(folder)
    return [str(folder / name) for name in names]


def _write_array(path: Path, volume: NDArray[Any], layout: StorageLayout) -> None:
    import tensorstore as ts  # zarr-python takes ten times as long over small chunks

    codecs: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    if compressor := layout.compressor:
        sized = {"typesize": volume.itemsize} if compressor["name"] == "blosc" else {}
        codecs.append(compressor | {"configuration": compressor["configuration"] | sized})
    if layout.shard:
        sharding = {"chunk_shape": layout.chunk, "codecs": codecs}
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    grid = {"name": "regular", "configuration": {"chunk_shape": layout.shard or layout.chunk}}
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path)},
        "metadata": {"shape": layout.shape, "chunk_grid": grid, "codecs": codecs},
        "context": {"file_io_sync": False},
    }
    ts.open(spec, create=True, dtype=volume.dtype).result().write(volume).result()
