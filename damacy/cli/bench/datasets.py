"""A workload's arrays on disk.

Each workload has a folder, which a manifest marks as ours. Files are overwritten in place and no
folder is ever removed, so whatever else people put there survives.
"""

from __future__ import annotations

import itertools
import json
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from damacy.cli.bench.workloads import Workload
from damacy.cli.synthetic import StorageLayout, make_volume, write_array
from damacy.cli.terminal import CommandError, bytes_text

MANIFEST = "damacy-bench.json"
# The others are copies, since encoding is slow. Two are enough to show a read of the wrong array.
_DISTINCT_ARRAYS = 2
_OVERHEAD = 1.02  # of indexes and of data that does not compress


def array_paths(root: Path, workload: Workload) -> list[Path]:
    return [_folder(root, workload) / f"{i:02}.zarr" for i in range(workload.n_arrays)]


def is_missing(root: Path, workload: Workload) -> bool:
    """Whether the workload has to be written. Raises if its folder holds someone else's files."""
    folder = _folder(root, workload)
    if not (folder / MANIFEST).exists():
        if folder.exists() and any(folder.iterdir()):
            raise CommandError(
                f"{folder} holds files that damacy bench did not write;"
                " move them, or name another folder with --data"
            )
        return True
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        return manifest["recipe"] != _recipe(workload) or any(
            (folder / name).stat().st_size != size for name, size in manifest["files"].items()
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return True


def check_room(root: Path, workloads: Sequence[Workload]) -> None:
    nbytes = sum(workload.decoded_bytes for workload in workloads)
    check_room_for(root, nbytes, "--size or --workload")


def check_room_for(root: Path, decoded_bytes: int, options: str) -> None:
    needed = _OVERHEAD * decoded_bytes
    free = shutil.disk_usage(next(each for each in (root, *root.parents) if each.exists())).free
    if needed > free:
        raise CommandError(
            f"the data needs up to {bytes_text(needed)} in {root}, which has {bytes_text(free)}"
            f" free; name another folder with --data, or choose less with {options}"
        )


def write(root: Path, workload: Workload) -> None:
    folder, paths = _folder(root, workload), array_paths(root, workload)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).write_text("{}")  # ours, but not complete

    volume = make_volume(workload.content, workload.layout.shape)
    for path in paths[:_DISTINCT_ARRAYS]:
        _remove_array(path, workload.layout)
        write_array(path, volume, workload.layout)
        volume += 1

    def copy(i: int) -> None:
        shutil.copytree(paths[i % _DISTINCT_ARRAYS], paths[i], dirs_exist_ok=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(copy, range(_DISTINCT_ARRAYS, len(paths))))
    files = files_of(root, workload)
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files}
    (folder / MANIFEST).write_text(json.dumps({"recipe": _recipe(workload), "files": sizes}))


def load_into_page_cache(files: Iterable[Path]) -> None:
    """Or else the first loader alone would wait for the disk."""
    buffer = bytearray(2**22)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _remove_array(path: Path, layout: StorageLayout) -> None:
    """zarr's own overwrite empties the folder, and without it zarr reads the old shards."""
    (path / "zarr.json").unlink(missing_ok=True)
    parts = zip(layout.shape, layout.shard or layout.chunk, strict=True)
    for position in itertools.product(*(range(-(-whole // part)) for whole, part in parts)):
        path.joinpath("c", *map(str, position)).unlink(missing_ok=True)


def _folder(root: Path, workload: Workload) -> Path:
    return root / f"{workload.name}-{workload.size}"


def files_of(root: Path, workload: Workload) -> list[Path]:
    arrays = array_paths(root, workload)
    return [path for array in arrays for path in array.rglob("*") if path.is_file()]


def _recipe(workload: Workload) -> str:
    return json.dumps([workload.content, workload.n_arrays, asdict(workload.layout)])
