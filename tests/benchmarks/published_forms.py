"""Times the same chunks as plain Zarr, in a zip archive, behind references and in Icechunk.

    PYTHONPATH=tests python -m benchmarks.published_forms FOLDER [--device cpu] [--arrays 8]

The data is written once, or with `--rounds 0` alone. Each form is timed in turn, several times,
after every chunk has been read once. That first pass, which also looks each chunk up, is timed too.
A batch of each form is compared with the plain one.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import shutil
import statistics
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

import damacy

CHUNK, CROP = (32, 64, 64), (128, 128, 128)
NAMES = {"plain": "plain", "zip": "data.zip", "references": "refs.json", "icechunk": "repo"}
GROUP = b'{"zarr_format": 3, "node_type": "group"}'


def write_plain(plain: Path, arrays: int, side: int) -> None:
    codecs = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]
    grid = {"name": "regular", "configuration": {"chunk_shape": CHUNK}}
    metadata = {"shape": [side] * 3, "data_type": "uint16", "chunk_grid": grid, "codecs": codecs}
    spec = {"driver": "zarr3", "kvstore": f"file://{plain}/0", "metadata": metadata}
    spec["context"] = {"file_io_sync": False}
    values = np.random.default_rng(0).integers(90, 154, [side] * 3, np.uint16)
    tensorstore.open(spec, create=True).result().write(values).result()
    for number in range(1, arrays):
        shutil.copytree(plain / "0", plain / str(number))
    (plain / "zarr.json").write_bytes(GROUP)


def keys_of(plain: Path) -> Iterator[tuple[str, bytes]]:
    for path in sorted(filter(Path.is_file, plain.rglob("*")), key=lambda p: len(p.parts)):
        yield str(path.relative_to(plain)), path.read_bytes()


def write_zip(plain: Path, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for key, content in keys_of(plain):
            archive.writestr(key, content)


def write_references(plain: Path, path: Path) -> None:
    """An array's chunks lie end to end in one file, as in HDF5."""
    references: dict[str, Any] = {}
    for key, content in keys_of(plain):
        if key.endswith("zarr.json"):
            references[key] = content.decode()
            continue
        with open(plain.with_name(f"{key.partition('/')[0]}.bin"), "ab") as file:
            references[key] = [Path(file.name).name, file.tell(), file.write(content)]
    path.write_text(json.dumps(references))


def write_icechunk(plain: Path, path: Path) -> None:
    import icechunk
    from zarr.core.buffer.cpu import Buffer
    from zarr.core.sync import sync

    icechunk.set_logs_filter("error")
    storage = icechunk.local_filesystem_storage(str(path))
    session = icechunk.Repository.create(storage).writable_session("main")
    for key, content in keys_of(plain):
        sync(session.store.set(key, Buffer.from_bytes(content)))
    session.commit("all")


class Timed:
    def __init__(self, root: Path, arguments: argparse.Namespace) -> None:
        device = "cpu" if arguments.device == "cpu" else int(arguments.device)
        self.pipeline = damacy.Pipeline(
            damacy.Config(samples_per_batch=arguments.batch, sample_shape=CROP, device=device)
        )
        self._arrays = importlib.import_module("numpy" if device == "cpu" else "cupy")
        self._batch, self._rng = arguments.batch, np.random.default_rng(1)
        self._uris = [f"{root}/{number}" for number in range(arguments.arrays)]
        corners = itertools.product(range(0, arguments.side, CROP[0]), repeat=3)
        self._tiles = [self._sample(*each) for each in itertools.product(self._uris, corners)]
        self._room = arguments.side - CROP[0] + 1

    def first_pass(self) -> tuple[float, Any]:
        """Its rate, and its first batch."""
        started, first = time.perf_counter(), None
        self.pipeline.push(self._tiles)
        for batch in self.pipeline:
            with batch:
                first = self._arrays.from_dlpack(batch)[:4].copy() if first is None else first
        return len(self._tiles) / (time.perf_counter() - started), first

    def rate(self, batches: int) -> float:
        uris = self._rng.choice(self._uris, batches * self._batch).tolist()
        corners = self._rng.integers(0, self._room, (len(uris), 3)).tolist()
        samples, started = list(map(self._sample, uris, corners)), time.perf_counter()
        self.pipeline.push(samples)
        for batch in self.pipeline:
            batch.release()
        return len(samples) / (time.perf_counter() - started)

    def _sample(self, uri: str, corner: Any) -> damacy.Sample:
        return damacy.Sample(uri, [(a, a + n) for a, n in zip(corner, CROP, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, or that of an earlier run")
    parser.add_argument("--device", default="0")
    for name, default in {"arrays": 8, "side": 512, "batch": 32, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each form in each round")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    roots = {form: folder / name for form, name in NAMES.items()}
    if not importlib.util.find_spec("icechunk"):
        del roots["icechunk"]
    if not (plain := roots["plain"]).exists():
        write_plain(plain, arguments.arrays, arguments.side)
    writers = {"zip": write_zip, "references": write_references, "icechunk": write_icechunk}
    for form, root in roots.items():
        if not root.exists():
            writers[form](plain, root)
    if not arguments.rounds:
        return

    with ExitStack() as stack:
        Timed(plain, arguments).first_pass()  # loads the kernels, and starts the libraries
        forms = {name: Timed(root, arguments) for name, root in roots.items()}
        for form in forms.values():
            stack.enter_context(form.pipeline)
        firsts = {name: form.first_pass() for name, form in forms.items()}
        batches = max(int(forms["plain"].rate(8) * arguments.seconds / arguments.batch), 2)
        rounds = [{n: f.rate(batches) for n, f in forms.items()} for _ in range(arguments.rounds)]
        for name, (first, voxels) in firsts.items():
            assert (voxels == firsts["plain"][1]).all(), name
            rates = [each[name] for each in rounds]
            ratio = statistics.median(each[name] / each["plain"] for each in rounds)
            movers = ", ".join(forms[name].pipeline.stats().bytes_by_backend)
            print(
                f"{name:11} {ratio:.2f} of plain; samples/s: {' '.join(f'{r:.0f}' for r in rates)};"
                f" first pass {first:.0f}; by {movers}"
            )


if __name__ == "__main__":
    main()
