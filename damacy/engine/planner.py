"""Plans one batch: asks the catalog what it must, checks the crops, and builds the tables."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from damacy.agent import Blob
from damacy.agent.arrays import Ints, Ints3, ints
from damacy.agent.cache import CLAIMED, HIT, CacheLookup, ChunkCache
from damacy.agent.uris import normalize
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.stats import Recorder
from damacy.dtype import Dtype, can_deliver
from damacy.errors import BudgetExceeded, DtypeMismatch, InvalidArgument, RankMismatch
from damacy.plan.compiled import (
    absent_chunks,
    choose_ranges,
    choose_ways,
    count_placements,
    decoded_pieces,
    first_lossy,
    first_outside,
    locate,
    lone_input_bytes,
    place,
    stored_pieces,
    use_cache,
)
from damacy.plan.request import BatchRequest
from damacy.plan.supply import ChunkSources
from damacy.plan.tables import (
    ARRAY,
    GEOMETRY_ROWS,
    STREAMS_PER_CHUNK,
    Chunks,
    Crops,
    Limits,
    Plan,
)
from damacy.store.catalog.arrays import ArrayEntry
from damacy.store.catalog.catalog import Catalog
from damacy.store.catalog.files import ChunkFile, FileKey
from damacy.store.catalog.layouts import misfits
from damacy.store.nodes import node_uri

MAX_PLACEMENTS = 1 << 21  # (crop, chunk) pairs in a batch
_SPELLINGS = 65536  # of URIs, kept with their normal form
_ROW, _GEOMETRY, _RANK = attrgetter("row"), attrgetter("geometry"), attrgetter("rank")
_DIRECT, _IS_BLOSC, _DTYPE = attrgetter("direct"), attrgetter("is_blosc"), attrgetter("dtype")
_CHUNK_BYTES, _CACHED_AS = attrgetter("chunk_bytes"), attrgetter("cached_as")
_BLOB, _ADDRESS, _SIZE = attrgetter("blob"), attrgetter("address"), attrgetter("size")


@dataclass
class PlannedBatch:
    """A request with its tables, and all that the later stages note about it."""

    request: BatchRequest
    plan: Plan
    arrays: list[ArrayEntry]
    keys: list[FileKey]
    files: list[ChunkFile]  # they own the layouts that the plan points to
    blobs: list[Blob]  # of the files
    chunk_sources: ChunkSources
    in_host_cache: CacheLookup
    in_gpu_cache: CacheLookup
    waves: float  # how many the batch fills
    error: Exception | None = None  # the first fault met on its way
    damaged_rows: list[int] = field(default_factory=list)  # chunks that did not decode

    def rows_among(self, first: int, stop: int) -> int:
        """Count the chunks and ranges from one chunk to another: a measure of the host's work."""
        starts = self.plan.chunks["first_range"]
        return stop - first + int(starts[stop - 1] - starts[first]) // STREAMS_PER_CHUNK

    def array_of(self, row: int) -> ArrayEntry:
        return self.arrays[int(self.plan.chunks["array"][row])]

    def name_chunk(self, row: int) -> str:
        chunk = self.plan.chunks[row]
        array, number = self.keys[int(chunk["file"])]
        return array.name_chunk(number, int(chunk["inner"]))


class Caches(NamedTuple):
    host: ChunkCache | None = None  # chunks as they are stored
    gpu: ChunkCache | None = None  # decoded

    def confirm(self, batch: PlannedBatch, rows: range, recorder: Recorder) -> None:
        """Let the caches keep these chunks, which have passed their checks and were decoded."""
        if self.host:
            hits, misses = self.host.confirm(batch.in_host_cache, rows)
            recorder.count(host_cache_hits=hits, host_cache_misses=misses)
        if self.gpu:
            hits, misses = self.gpu.confirm(batch.in_gpu_cache, rows)
            recorder.count(gpu_cache_hits=hits, gpu_cache_misses=misses)

    def reject(self, batch: PlannedBatch) -> None:
        """Drop a failed batch's claims on the caches, and its damaged chunks."""
        if self.host:  # a bad transfer may have hit a part that its own batch did not decode
            self.host.discard(batch.in_host_cache, batch.damaged_rows, HIT)
        if self.gpu:  # else each batch that touches the chunk would decode it whole, and fail
            self.gpu.discard(batch.in_gpu_cache, batch.damaged_rows, CLAIMED)
        self.abandon(batch.in_host_cache, batch.in_gpu_cache)

    def abandon(self, stored: CacheLookup, decoded: CacheLookup) -> None:
        for cache, found in (self.host, stored), (self.gpu, decoded):
            if cache:
                cache.abandon(found)


_DELIVERABLE = np.array([[can_deliver(a, b) for b in Dtype] for a in Dtype], np.int64)
_NO_CACHE = CacheLookup(*np.empty((3, 0), np.int64))


class Planner:
    """Turns requests into planned batches. Several threads may call it at once."""

    def __init__(
        self,
        catalog: Catalog,
        limits: Limits,
        range_padding: int,
        caches: Caches,
        max_chunk_bytes: int | None,
        recorder: Recorder,
    ) -> None:
        self._catalog = catalog
        self._limits = limits
        self._padding = range_padding
        self._caches = caches
        self._max_chunk_bytes = max_chunk_bytes
        self._recorder = recorder
        cwd = _cwd()
        self.array_uri = functools.lru_cache(_SPELLINGS)(lambda uri: node_uri(normalize(uri, cwd)))

    @traced("plan")
    def plan(self, request: BatchRequest) -> PlannedBatch:
        started = time.perf_counter()
        crops, limits = request.crops, self._limits
        if request.packings:
            self._catalog.changes.packings.stated = request.packings
        arrays = self._catalog.arrays(list(map(self.array_uri, request.uris)))
        geometry = _geometry(arrays, crops.start.shape[1], request.mixed_ranks)
        self._check_arrays(arrays, crops)
        _check_bounds(arrays, crops, geometry)
        table = np.frombuffer(bytearray().join(map(_ROW, arrays)), ARRAY)
        direct = np.frombuffer(bytearray(map(_DIRECT, arrays)), np.bool_)

        files, chunks, placements, axes = place(
            crops, geometry, _count_within_limit(arrays, crops, geometry)
        )
        owners, numbers = files.T.tolist()
        keys = list(zip(map(arrays.__getitem__, owners), numbers, strict=True))
        found, absent = self._locate(keys, chunks, request.alone)
        blobs = list(map(_BLOB, found))
        caches = self._caches
        contents = list(map(_CACHED_AS, found)) if any(caches) else []
        if request.uncached:
            contents = [None] * len(found)  # which no cache knows
        planned, decoded = len(placements), _NO_CACHE
        look_up = ChunkCache.peek if request.alone or request.uncached else ChunkCache.look_up
        if caches.gpu:
            decoded = look_up(caches.gpu, contents, decoded_pieces(table, chunks, limits))
            placements, axes = use_cache(table, chunks, placements, axes, decoded)
        try:
            if any(map(_IS_BLOSC, arrays)):
                self._catalog.attach_layouts(table, chunks, placements, keys, found, direct)
        except Exception:
            self._caches.abandon(_NO_CACHE, decoded)
            raise
        ranges, fetched, work, to_load, too_large = choose_ranges(
            table, chunks, placements, axes, limits, self._padding
        )
        plan = Plan(table, chunks, ranges, placements, axes)

        cache = caches.host
        cached = look_up(cache, contents, stored_pieces(chunks, decoded)) if cache else _NO_CACHE
        sizes = ints(map(_SIZE, blobs if any(map(_DIRECT, arrays)) else ()))
        chunk_sources = ChunkSources(
            choose_ways(plan, direct, cached), cached.address, decoded.address, sizes
        )
        shares = fetched / limits.input_bytes, work / limits.work_bytes, len(chunks) / limits.chunks
        batch = PlannedBatch(
            request, plan, arrays, keys, found, blobs, chunk_sources, cached, decoded, max(shares)
        )
        if too_large >= 0:
            return self._plan_with_less(batch, too_large)
        if cache and contents != blobs and (rows := _cached_misfits(batch)):
            cache.discard(cached, rows, HIT)
            caches.abandon(cached, decoded)
            return self.plan(request)
        self._recorder.count(chunks_planned=planned, chunks_to_load=to_load, chunks_absent=absent)
        self._recorder.stage("plan", time.perf_counter() - started, fetched, request.nbytes)
        return batch

    def _locate(
        self, keys: list[FileKey], chunks: Chunks, is_retry: bool
    ) -> tuple[list[ChunkFile], int]:
        """Give each chunk its place. Returns the files, and the number of absent chunks."""
        known = self._catalog.files(keys)
        if is_retry:
            known = self._catalog.changes.retry(keys, known)
        absent, with_holes = _locate_in(known, chunks)
        files = self._catalog.changes.up_to_date(keys, known, with_holes.tolist())
        return files, absent if files is known else _locate_in(files, chunks)[0]

    def _plan_with_less(self, batch: PlannedBatch, row: int) -> PlannedBatch:
        """Plan again without the cache, for a chunk that is too large when it is wanted whole."""
        cache, found = self._caches.gpu, batch.in_gpu_cache
        if cache:
            cache.discard(found, [row], CLAIMED)
        self._caches.abandon(batch.in_host_cache, found)
        if not cache or found.state[row] != CLAIMED:
            raise self._too_large(batch, row)
        return self.plan(replace(batch.request, alone=True))

    def _too_large(self, batch: PlannedBatch, row: int) -> BudgetExceeded:
        chunks, limits = batch.plan.chunks, self._limits
        return BudgetExceeded(
            f"{batch.name_chunk(row)} needs {lone_input_bytes(chunks, row, self._padding)}"
            f" bytes as stored and {chunks[row]['decoded_bytes']} decoded, but the budget"
            f" leaves {limits.lone_input_bytes} and {limits.lone_decoded_bytes}"
            f" ({limits.lone_total_bytes} together); raise max_gpu_memory_bytes, or store"
            " smaller chunks"
        )

    def _check_arrays(self, arrays: Sequence[ArrayEntry], crops: Crops) -> None:
        most = self._max_chunk_bytes
        if most and (array := max(arrays, key=_CHUNK_BYTES)).chunk_bytes > most:
            raise BudgetExceeded(
                f"{array.uri} has chunks of {array.chunk_bytes} bytes, more than"
                f" max_chunk_uncompressed_bytes={most}; raise it or omit it"
            )
        crop = first_lossy(crops.array, crops.dtype, ints(map(_DTYPE, arrays)), _DELIVERABLE)
        if crop >= 0:
            array, output = arrays[crops.array[crop]], Dtype(crops.dtype[crop])
            raise DtypeMismatch(
                f"{array.uri} holds {array.metadata.dtype}, which {output.name.lower()} cannot"
                f' hold exactly; ask for dtype="{array.dtype.name.lower()}" or for a float'
            )


def _cached_misfits(batch: PlannedBatch) -> list[int]:
    """Find cached chunks that do not fit their block tables.

    Under a weak version, a cached chunk and its block table may be of different contents.
    """
    plan, cached = batch.plan, batch.in_host_cache
    rows = np.flatnonzero((cached.state == HIT) & (plan.chunks["layout"] != 0))
    return list(misfits(plan.arrays, plan.chunks, rows, cached.address))


def _locate_in(files: list[ChunkFile], chunks: Chunks) -> tuple[int, Ints]:
    locate(chunks, ints(map(_ADDRESS, files)))
    return absent_chunks(chunks)


def _geometry(arrays: Sequence[ArrayEntry], rank: int, mixed_ranks: bool) -> Ints3:
    tables = list(map(_GEOMETRY, arrays))
    for number, array in enumerate(arrays if set(map(_RANK, arrays)) != {rank} else ()):
        missing = rank - array.rank
        if missing < 0 or (missing and not mixed_ranks):
            raise RankMismatch(
                f"{array.uri} has shape {array.metadata.shape}, but its box has {rank} axes;"
                " give the box and sample_shape one axis for each of the array's"
            )
        own = np.frombuffer(array.geometry, np.int64).reshape(GEOMETRY_ROWS, array.rank)
        tables[number] = np.hstack([np.ones((GEOMETRY_ROWS, missing), np.int64), own]).tobytes()
    return np.frombuffer(bytearray().join(tables), np.int64).reshape(len(arrays), -1, rank)


def _check_bounds(arrays: Sequence[ArrayEntry], crops: Crops, geometry: Ints3) -> None:
    crop, axis = first_outside(crops.array, crops.start, crops.extent, geometry)
    if crop >= 0:
        array = arrays[crops.array[crop]]
        corner = zip(crops.start[crop].tolist(), crops.extent[crop].tolist(), strict=True)
        raise InvalidArgument(
            f"the box {[(start, start + extent) for start, extent in corner]} lies outside"
            f" {array.uri}, of shape {array.metadata.shape}, on axis {axis}; keep boxes within it"
        )


def _count_within_limit(arrays: Sequence[ArrayEntry], crops: Crops, geometry: Ints3) -> int:
    count = count_placements(crops, geometry)
    if count > MAX_PLACEMENTS:
        finest = min(arrays, key=_CHUNK_BYTES)
        raise BudgetExceeded(
            f"the crops of one batch touch {count:.0f} chunks, and the limit is {MAX_PLACEMENTS};"
            f" use smaller batches, or larger chunks than {finest.metadata.chunk_shape} for"
            f" {finest.uri}"
        )
    return int(count)


def _cwd() -> str | None:
    """Return the folder against which relative paths resolve, also after a later `chdir`."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
