"""Ranks on this machine that share out an array's chunks, shuffled anew in each epoch."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import default_rng
from rich import box
from rich.table import Column, Table

import damacy
from damacy.cli.synthetic import ZSTD, StorageLayout, make_volume, write_array
from damacy.cli.terminal import EXPECTED_ERRORS, CommandError, bytes_text

EPOCHS = 3
_CHUNK = 16, 64, 64
_BATCH = 8

Corner = tuple[int, ...]


class Data(NamedTuple):
    path: Path
    checksums: dict[Corner, int]  # of the voxels of each chunk, to check batches against
    stored_bytes: int


class Epoch(NamedTuple):
    seconds: float
    cpu_us: int
    samples: int
    from_storage: int
    from_cache: int


@dataclass(frozen=True)
class GroupTrial:
    uri: str
    data: Data
    ranks: int
    cache_bytes: int  # of each
    group: str | None
    storage_options: Mapping[str, object] = field(default_factory=dict)


def write_data(folder: Path, depth: int) -> Data:
    shape, path = (depth, 1024, 1024), folder / "array.zarr"
    volume = make_volume("camera", shape)
    write_array(path, volume, StorageLayout(shape, _CHUNK, (16, 512, 512), ZSTD))
    corners = itertools.product(*map(range, [0] * 3, shape, _CHUNK))
    checksums = {corner: zlib.crc32(volume[_box(corner)].tobytes()) for corner in corners}
    stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return Data(path, checksums, stored)


def run_ranks(trial: GroupTrial) -> list[Epoch]:
    """All start each epoch together, and it lasts until the last has ended, as in training."""
    with _started(trial) as pipes:
        epochs = []
        _replies(pipes)
        for number in range(EPOCHS):
            started = time.monotonic()
            for pipe in pipes:
                pipe.send(number)
            totals = map(sum, zip(*_replies(pipes), strict=True))
            epochs.append(Epoch(time.monotonic() - started, *totals))
        return epochs


def epochs_table(epochs: Sequence[Epoch]) -> Table:
    names = "epoch", "samples/s", "cores", "from storage", "from the cache"
    table = Table(*(Column(name, justify="right") for name in names), box=box.SIMPLE_HEAD)
    for number, (seconds, cpu_us, samples, *amounts) in enumerate(epochs, 1):
        rates = f"{samples / seconds:,.0f}", f"{cpu_us / 1e6 / seconds:.2f}"
        table.add_row(str(number), *rates, *map(bytes_text, amounts))
    return table


def _box(corner: Corner) -> tuple[slice, ...]:
    return tuple(slice(start, start + n) for start, n in zip(corner, _CHUNK, strict=True))


@contextlib.contextmanager
def _started(trial: GroupTrial) -> Iterator[list[Connection]]:
    context, pipes, processes = multiprocessing.get_context("forkserver"), [], []
    context.set_forkserver_preload(["damacy.engine.engine", "damacy.engine.sharing"])  # loads once
    try:
        for rank in range(trial.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank, args=(trial, rank, theirs))
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _replies(pipes: Sequence[Connection]) -> list[tuple[int, ...]]:
    replies, waiting = [], list(pipes)
    while waiting:
        ready = wait(waiting)
        for pipe in [each for each in waiting if each in ready]:
            waiting.remove(pipe)
            try:
                reply = pipe.recv()
            except EOFError:
                reply = "it ended before its time"
            if isinstance(reply, str):
                raise CommandError(f"rank {pipes.index(pipe)}: {reply}")
            replies.append(reply)
    return replies


def _rank(trial: GroupTrial, rank: int, pipe: Connection) -> None:
    os.environ.update(NIXL_ETCD_ENDPOINTS="", LOCAL_WORLD_SIZE=str(trial.ranks))
    config = damacy.Config(
        samples_per_batch=_BATCH,
        sample_shape=_CHUNK,
        dtype="uint16",
        device="cpu",
        drop_last=False,
        lookahead_samples=16 * _BATCH,
        pop_timeout_s=None,
        storage_options=trial.storage_options,
        host_cache_bytes=trial.cache_bytes,
        group=damacy.RankGroup(trial.group, rank, trial.ranks) if trial.group else None,
    )
    try:
        with damacy.Pipeline(config) as pipeline:
            pipe.send(())
            while True:
                pipe.send(_epoch(trial, rank, pipeline, pipe.recv()))
    except (EOFError, KeyboardInterrupt):
        pass
    except EXPECTED_ERRORS as error:
        pipe.send(str(error))


def _epoch(trial: GroupTrial, rank: int, pipeline: damacy.Pipeline, number: int) -> tuple[int, ...]:
    used = time.process_time()
    checksums = trial.data.checksums
    mine = default_rng(number).permutation(list(checksums))[rank :: trial.ranks].tolist()
    pipeline.stats_reset()
    pipeline.push(damacy.Sample(trial.uri, _box(corner)) for corner in mine)
    found: list[int] = []
    for batch in pipeline:
        with batch:
            found += map(zlib.crc32, np.from_dlpack(batch))
    if found != [checksums[tuple(corner)] for corner in mine]:
        raise CommandError("a batch has wrong voxels; please report this")
    stats = pipeline.stats()
    amounts = stats.bytes_from_storage, stats.bytes_from_cache
    return int((time.process_time() - used) * 1e6), len(mine), *amounts
