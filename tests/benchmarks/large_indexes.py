"""The CPU time and memory that the first chunk of a store with very many takes.

    PYTHONPATH=tests python -m benchmarks.large_indexes FOLDER CHUNKS zip|json|parquet|icechunk

The store is written once. Then a fresh process opens it, and reads its last chunk.
"""

from __future__ import annotations

import json
import resource
import struct
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

CONTENT = bytes(range(16))
PER_FILE = 1000  # chunks
TARGET = "era5/2m_temperature/hourly/reanalysis-single-levels-{:06}.nc"


def zarray(count: int) -> str:
    layout = {"shape": [count // PER_FILE, PER_FILE, 16], "chunks": [1, 1, 16], "dtype": "|u1"}
    return json.dumps(layout | {"zarr_format": 2, "order": "C", "compressor": None})


def positions(count: int) -> Iterator[tuple[int, int]]:
    return (divmod(number, PER_FILE) for number in range(count))


def write_zip(path: Path, count: int) -> None:
    """By hand, since zipfile would take gigabytes."""
    directory, keys = bytearray(), (f"air/{a}.{b}.0" for a, b in positions(count))
    with open(path, "wb") as file:

        def add(name: bytes, content: bytes) -> None:
            size = len(content)
            fields = struct.pack("<H8xIIIH2x", 20, zlib.crc32(content), size, size, len(name))
            directory.extend(b"PK\1\2\0\0" + fields + struct.pack("<10xI", file.tell()) + name)
            file.write(b"PK\3\4" + fields + name + content)

        add(b".zgroup", b'{"zarr_format": 2}')
        add(b"air/.zarray", zarray(count).encode())
        for key in keys:
            add(key.encode(), CONTENT)
        sizes = count + 2, count + 2, len(directory), file.tell()
        file.write(directory)
        locator = struct.pack("<4s4xQI", b"PK\6\7", file.tell(), 1)
        file.write(struct.pack("<4sQ12xQQQQ", b"PK\6\6", 44, *sizes) + locator)
        file.write(b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2))


def last_target(path: Path, count: int) -> str:
    """Only that file is written. Returns the pattern of all their paths."""
    pattern = f"{path.parent}/{TARGET}"
    (last := Path(pattern.format(count // PER_FILE - 1))).parent.mkdir(parents=True, exist_ok=True)
    last.write_bytes(CONTENT * PER_FILE)
    return pattern


def write_json(path: Path, count: int) -> None:
    pattern = last_target(path, count)
    with open(path, "w") as file:
        file.write('{"version": 1, "refs": {')
        for a, b in positions(count):
            file.write(f'"air/{a}.{b}.0": ["{pattern.format(a)}", {16 * b}, 16], ')
        file.write(json.dumps({".zgroup": {"zarr_format": 2}, "air/.zarray": zarray(count)})[1:])
        file.write("}")


def write_parquet(path: Path, count: int) -> None:
    import pyarrow.parquet

    pattern, size = last_target(path, count), 100_000  # kerchunk's own
    (path / "air").mkdir(parents=True)
    metadata = {".zgroup": {"zarr_format": 2}, "air/.zarray": json.loads(zarray(count))}
    (path / ".zmetadata").write_text(json.dumps({"metadata": metadata, "record_size": size}))
    for part, first in enumerate(range(0, count, size)):
        files, rows = np.divmod(np.arange(first, first + size), PER_FILE)
        columns = {"path": list(map(pattern.format, files)), "offset": 16 * rows}
        table = pyarrow.table(columns | {"size": np.full(size, 16)})
        pyarrow.parquet.write_table(table, path / f"air/refs.{part}.parq")


def write_icechunk(path: Path, count: int) -> None:
    import icechunk
    import zarr

    pattern, config = last_target(path, count), icechunk.RepositoryConfig.default()
    store = icechunk.local_filesystem_store(str(path.parent))
    config.set_virtual_chunk_container(
        icechunk.VirtualChunkContainer(f"file://{path.parent}/", store)
    )
    storage = icechunk.local_filesystem_storage(str(path))
    session = icechunk.Repository.create(storage, config).writable_session("main")
    layout = {"shape": (count // PER_FILE, PER_FILE, 16), "chunks": (1, 1, 16), "dtype": "u1"}
    zarr.create_array(session.store, name="air", compressors=None, **layout)
    for a in range(count // PER_FILE):
        url = f"file://{pattern.format(a)}"
        specs = [icechunk.VirtualChunkSpec([a, b, 0], url, 16 * b, 16) for b in range(PER_FILE)]
        session.store.set_virtual_refs("air", specs)
    session.commit("references")


def measure(path: Path, count: int) -> None:
    import damacy

    def used() -> tuple[float, float]:
        return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before = used()
    array = damacy.open(path, storage_options={"allowed_targets": [path.parent]})["air"]
    opened = used()
    assert array.isel({0: slice(-1, None), 1: slice(-1, None)}).read().tobytes() == CONTENT
    for step, (seconds, megabytes) in ("open", opened), ("and read", used()):
        print(
            f"{path.name} {step}: {seconds - before[0]:.1f} CPU s, {megabytes - before[1]:.0f} MB"
        )


if __name__ == "__main__":
    folder, count, kind, *step = sys.argv[1:]
    path = Path(folder, f"{count}.{kind}").absolute()
    path.parent.mkdir(exist_ok=True)
    if step:
        {"write": globals()[f"write_{kind}"], "measure": measure}[step[0]](path, int(count))
    else:  # a child's peak of memory starts at that of its parent
        for each in ["write"] * (not path.exists()) + ["measure"]:
            subprocess.run([sys.executable, __file__, folder, count, kind, each], check=True)
