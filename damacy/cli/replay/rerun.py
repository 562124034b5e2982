"""The steps of a replay: check a recorded batch's chunks, read it again, and compare."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.agent import AgentError, Blob
from damacy.agent.uris import normalize
from damacy.cli.replay import reference
from damacy.cli.verify import chunks
from damacy.cli.verify.chunks import ChunkTally
from damacy.config import Config
from damacy.devices.cuda import context, driver
from damacy.devices.dlpack import host_view
from damacy.diagnostics.replay.reading import Crop, Record
from damacy.dtype import NUMPY_DTYPES
from damacy.engine.planner import MAX_PLACEMENTS
from damacy.engine.reader import Reader
from damacy.errors import BudgetExceeded, DamacyError, OutOfMemory
from damacy.formats.metadata import Bytes
from damacy.store.catalog.arrays import ArrayEntry
from damacy.store.lookup import read_array_node
from damacy.store.nodes import node_uri
from damacy.store.requests import Requests

_TIMEOUT_S = 600.0  # above storage's own deadlines
_MAX_CACHE_BYTES = 256 << 20  # one batch takes a cache's way with this much


class NoReference(Exception):
    """zarr-python cannot read an array."""


class Rerun:
    def __init__(self, record: Record, requests: Requests, options: Mapping[str, Any]) -> None:
        self._record, self._requests, self._options = record, requests, options
        self._arrays: dict[int, ArrayEntry] = {}
        self._references: dict[int, Any] = {}

    def check_chunks(self) -> ChunkTally:
        """Each chunk that a crop's box touches, whole: more than any device reads of it."""
        total = ChunkTally()
        crops_by_array = defaultdict(list)
        for crop in self._record.crops:
            crops_by_array[crop.array].append(crop)
        for number, crops in crops_by_array.items():
            try:
                uri = node_uri(normalize(self._record.arrays[number]))
                array = self._arrays[number] = chunks.array_of(read_array_node(self._requests, uri))
                for tally in chunks.check(self._requests, array, _wanted(array, crops)):
                    total.add_counts(tally)
                    total.faults += tally.faults
                    total.files += tally.files
            except (DamacyError, AgentError) as error:
                total.faults.append(error)
        return total

    def changed_since(self, checked: ChunkTally) -> list[str]:
        def has_changed(blob: Blob) -> bool:
            (now,) = self._requests.stat([blob.uri])
            return isinstance(now, Exception) or chunks.has_changed(blob, now)

        answers = self._requests.each(has_changed, checked.files)
        return [blob.uri for blob, answer in zip(checked.files, answers, strict=True) if answer]

    def read(self, device: int | str) -> Bytes:
        """The batch's bytes, through the engine as in the run that failed."""
        record = self._record
        changes: dict[str, Any] = {"enable_gds": False} if device == "cpu" else {}
        changes |= {"device": device, "storage_options": self._options}
        config = dataclasses.replace(record.config, pop_timeout_s=_TIMEOUT_S, **changes)
        config = _with_small_caches(config)
        try:
            reader = Reader(config, record.nbytes)
        except OutOfMemory:  # the run's machine was larger
            reader = Reader(dataclasses.replace(config, max_gpu_memory_bytes=None), record.nbytes)
        try:
            reader.submit(record.request())
            slot = reader.take()
            if isinstance(slot, DamacyError):
                raise slot
            if isinstance(device, str):
                return host_view(slot.address, (record.nbytes,), np.dtype(np.uint8), slot).copy()
            content = np.empty(record.nbytes, np.uint8)
            with (gpu := context.primary(device)):
                stream = driver.Stream(gpu)
                stream.download(content.ctypes.data, slot.address, content.nbytes)
                stream.synchronize()
            return content
        finally:
            reader.close()

    def compare(self, batch: Bytes, other: Bytes | None = None) -> Iterator[str]:
        """A line for each crop that differs from zarr-python's, or from that in `other`."""
        for crop in self._record.crops:
            delivered = _view(batch, crop)
            expected = self._expected(crop) if other is None else _view(other, crop)
            differing = reference.differences(delivered, expected)
            if differing.any():
                place = np.unravel_index(differing.argmax(), differing.shape)
                yield (
                    f"{differing.sum():,} voxels of the box {crop.box} differ; the first is"
                    f" {delivered[place]} in place of {expected[place]}, {self._name(crop, place)}"
                )

    def _expected(self, crop: Crop) -> NDArray[Any]:
        from damacy.store.zarr_python import open_through  # zarr is slow to import

        array = self._arrays[crop.array]
        try:
            if crop.array not in self._references:
                self._references[crop.array] = open_through(
                    self._requests, array.uri, array.metadata.zarr_format
                )
            return reference.expected_voxels(self._references[crop.array], crop)
        except Exception as error:  # zarr and its codecs raise every kind
            raise NoReference(f"zarr-python cannot read {array.uri}: {error}") from None

    def _name(self, crop: Crop, place: tuple[Any, ...]) -> str:
        array = self._arrays[crop.array]
        sides = array.metadata.chunk_shape
        voxel = [a + int(n) * by for a, n, by in zip(crop.start, place, crop.step, strict=True)]
        voxel = voxel[len(voxel) - len(sides) :]
        position = [index // side for index, side in zip(voxel, sides, strict=True)]
        return f"at {tuple(voxel)} in {array.name_chunk(*chunks.locate(array, position))}"


def _with_small_caches(config: Config) -> Config:
    """Batches and waves keep the memory that they had."""
    budget, decoded = config.max_gpu_memory_bytes, min(config.gpu_cache_bytes, _MAX_CACHE_BYTES)
    return dataclasses.replace(
        config,
        host_cache_bytes=min(config.host_cache_bytes, _MAX_CACHE_BYTES),
        gpu_cache_bytes=decoded,
        max_gpu_memory_bytes=budget and max(budget - config.gpu_cache_bytes + decoded, 1),
    )


def _wanted(array: ArrayEntry, crops: list[Crop]) -> list[chunks.Wanted]:
    """What lies outside the array is left for the engine to refuse."""
    shape, sides = array.metadata.shape, array.metadata.chunk_shape
    rows: defaultdict[int, set[int]] = defaultdict(set)
    count = 0
    for crop in (each for each in crops if len(each.start) >= len(shape)):
        axes = zip(crop.box[len(crop.box) - len(shape) :], shape, sides, strict=True)
        spans = [range(max(a, 0) // side, -(-min(b, n) // side)) for (a, b), n, side in axes]
        if not all(spans):
            continue
        if (count := count + math.prod(map(len, spans))) > MAX_PLACEMENTS:
            raise BudgetExceeded(
                f"the crops touch more than {MAX_PLACEMENTS} chunks of {array.uri}"
            )
        for position in itertools.product(*spans):
            file, row = chunks.locate(array, position)
            rows[file].add(row)
    return [(file, sorted(rows[file])) for file in sorted(rows)]


def _view(batch: Bytes, crop: Crop) -> NDArray[Any]:
    return np.ndarray(crop.taken, NUMPY_DTYPES[crop.dtype], batch, crop.target, crop.stride)
