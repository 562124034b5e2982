"""Plans one batch: asks the catalog what it must, checks the crops, and builds the tables."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from damacy.agent import Blob
from damacy.agent.uris import normalize
from damacy.catalog.arrays import Array, unravel
from damacy.catalog.catalog import Catalog
from damacy.catalog.files import ChunkFile
from damacy.catalog.nodes import node_uri
from damacy.compiled import Ints, Ints3
from damacy.dtype import Dtype, can_deliver
from damacy.errors import BudgetExceeded, DtypeMismatch, InvalidArgument, RankMismatch
from damacy.plan.place import count_placements, place
from damacy.plan.ranges import choose_ranges, locate
from damacy.plan.tables import ARRAY, SHAPE, Crops, Limits, Plan
from damacy.plan.waves import lone_input_bytes
from damacy.stats import Recorder

MAX_PLACEMENTS = 1 << 21  # (crop, chunk) pairs in a batch


@dataclass(frozen=True)
class Request:
    """A batch, as crops of the arrays at `uris`."""

    uris: Sequence[str]
    crops: Crops
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class PlannedBatch:
    request: Request
    plan: Plan
    arrays: list[Array]
    files: list[ChunkFile]  # they own the layouts that the plan points to
    blobs: list[Blob]  # of the files
    lone_input_bytes: Ints  # of each chunk
    waves: float  # how many the batch fills

    def array_of(self, row: int) -> Array:
        return self.arrays[int(self.plan.chunks["array"][row])]

    def name_chunk(self, row: int) -> str:
        chunk, array = self.plan.chunks[row], self.array_of(row)
        uri = self.blobs[chunk["file"]].uri
        if not array.metadata.shard_index:
            return f"chunk {uri}"
        return f"chunk {unravel(int(chunk['inner']), array.chunks_per_file)} of shard {uri}"


class Planner:
    def __init__(
        self,
        catalog: Catalog,
        limits: Limits,
        max_chunk_bytes: int | None,
        cwd: str | None,
        recorder: Recorder,
    ) -> None:
        self._catalog = catalog
        self._limits = limits
        self._max_chunk_bytes = max_chunk_bytes
        self._cwd = cwd
        self._recorder = recorder

    def plan(self, request: Request) -> PlannedBatch:
        started = time.perf_counter()
        crops, limits = request.crops, self._limits
        arrays = self._catalog.arrays([node_uri(normalize(u, self._cwd)) for u in request.uris])
        self._check_arrays(arrays, crops)
        geometry = np.array([array.geometry for array in arrays])
        _check_bounds(arrays, crops, geometry)
        table = np.array([array.row for array in arrays]).view(ARRAY).reshape(-1)

        placed = place(crops, geometry, _count_within_limit(arrays, crops, geometry))
        keys = [(arrays[array], number) for array, number in placed.files.tolist()]
        files = self._catalog.files(keys)
        locate(placed.chunks, np.array([file.address for file in files], np.int64))
        chunks = placed.chunks.take(np.lexsort((placed.chunks["offset"], placed.chunks["file"])))
        self._catalog.attach_layouts(table, chunks, placed.placements, keys, files)
        ranges, fetched = choose_ranges(table, chunks, placed.placements, placed.axes, limits)

        work = int(chunks["decoded_bytes"].sum() + chunks["scratch_bytes"].sum())
        batch = PlannedBatch(
            request,
            Plan(table, chunks, ranges, placed.placements, placed.axes),
            arrays,
            files,
            [file.blob for file in files],
            lone_input_bytes(chunks),
            max(
                fetched / limits.input_bytes, work / limits.work_bytes, len(chunks) / limits.chunks
            ),
        )
        _check_chunks_fit(batch, limits)
        to_load = int(np.count_nonzero(chunks["n_ranges"]))
        self._recorder.count(chunks_planned=len(placed.placements), chunks_to_load=to_load)
        self._recorder.stage("plan", time.perf_counter() - started, fetched, request.nbytes)
        return batch

    def _check_arrays(self, arrays: Sequence[Array], crops: Crops) -> None:
        rank = crops.start.shape[1]
        for array in arrays:
            if len(array.metadata.shape) != rank:
                raise RankMismatch(
                    f"{array.uri} has shape {array.metadata.shape}, but its box has {rank} axes;"
                    " give the box and sample_shape one axis for each of the array's"
                )
            if self._max_chunk_bytes and array.chunk_bytes > self._max_chunk_bytes:
                raise BudgetExceeded(
                    f"{array.uri} has chunks of {array.chunk_bytes} bytes, more than"
                    f" max_chunk_uncompressed_bytes={self._max_chunk_bytes}; raise it or omit it"
                )
        for index, output in set(zip(crops.array.tolist(), crops.dtype.tolist(), strict=True)):
            source = arrays[index].dtype
            if not can_deliver(source, output):
                raise DtypeMismatch(
                    f"{arrays[index].uri} holds {arrays[index].metadata.dtype}, which"
                    f" {Dtype(output).name.lower()} cannot hold exactly;"
                    f' ask for dtype="{source.name.lower()}" or for a float'
                )


def _check_bounds(arrays: Sequence[Array], crops: Crops, geometry: Ints3) -> None:
    outside = (crops.start < 0) | (crops.start > geometry[crops.array, SHAPE] - crops.extent)
    if outside.any():
        crop, axis = np.argwhere(outside)[0]
        array = arrays[crops.array[crop]]
        corner = zip(crops.start[crop].tolist(), crops.extent[crop].tolist(), strict=True)
        raise InvalidArgument(
            f"the box {[(start, start + extent) for start, extent in corner]} lies outside"
            f" {array.uri}, of shape {array.metadata.shape}, on axis {axis}; keep boxes within it"
        )


def _count_within_limit(arrays: Sequence[Array], crops: Crops, geometry: Ints3) -> int:
    count = count_placements(crops, geometry)
    if count > MAX_PLACEMENTS:
        finest = min(arrays, key=lambda array: array.chunk_bytes)
        raise BudgetExceeded(
            f"the crops of one batch touch {count:.0f} chunks, and the limit is {MAX_PLACEMENTS};"
            f" use smaller batches, or larger chunks than {finest.metadata.chunk_shape} for"
            f" {finest.uri}"
        )
    return int(count)


def _check_chunks_fit(batch: PlannedBatch, limits: Limits) -> None:
    stored, decoded = batch.lone_input_bytes, batch.plan.chunks["decoded_bytes"]
    too_large = (
        (stored > limits.lone_input_bytes)
        | (decoded > limits.lone_decoded_bytes)
        | (stored + decoded > limits.lone_total_bytes)
    )
    if too_large.any():
        row = int(too_large.argmax())
        raise BudgetExceeded(
            f"{batch.name_chunk(row)} needs {stored[row]} bytes as stored and {decoded[row]}"
            f" decoded, but the budget leaves {limits.lone_input_bytes} and"
            f" {limits.lone_decoded_bytes} ({limits.lone_total_bytes} together);"
            " raise max_gpu_memory_bytes, or store smaller chunks"
        )
