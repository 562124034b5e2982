"""Plans one batch: asks the catalog what it must, checks the crops, and builds the tables."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from damacy.agent import Agent, Blob
from damacy.agent.arrays import Ints, Ints3, ints
from damacy.agent.cache import CLAIMED, CacheLookup, ChunkCache
from damacy.agent.chunks.pieces import Blobs, CacheUse, Collection, Pieces
from damacy.agent.chunks.store import Acquired
from damacy.agent.uris import normalize
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.stats import Recorder
from damacy.dtype import Dtype, can_deliver
from damacy.errors import BudgetExceeded, DtypeMismatch, InvalidArgument, RankMismatch
from damacy.plan.compiled import (
    choose_ranges,
    count_placements,
    decoded_pieces,
    first_lossy,
    first_outside,
    list_pieces,
    locate,
    lone_input_bytes,
    place,
    use_cache,
)
from damacy.plan.decoding import Decoding
from damacy.plan.request import BatchRequest
from damacy.plan.tables import (
    ARRAY,
    GEOMETRY_ROWS,
    RANGE,
    Arrays,
    Chunks,
    Crops,
    Limits,
    Plan,
)
from damacy.store.catalog.arrays import ArrayEntry
from damacy.store.catalog.catalog import Catalog
from damacy.store.catalog.files import ChunkFile, FileKey, FileKeys
from damacy.store.nodes import node_uri

MAX_PLACEMENTS = 1 << 21  # (crop, chunk) pairs in a batch
_SPARSEST_HOST_SHARE = 4  # one chunk in so many; fewer do not keep the cores busy anyway
_SPELLINGS = 65536  # of URIs, kept with their normal form
_ROW, _GEOMETRY, _RANK = attrgetter("row"), attrgetter("geometry"), attrgetter("rank")
_DIRECT, _IS_BLOSC, _DTYPE = attrgetter("direct"), attrgetter("is_blosc"), attrgetter("dtype")
_CHUNK_BYTES, _CACHED_AS = attrgetter("chunk_bytes"), attrgetter("cached_as")
_BLOB, _ADDRESS = attrgetter("blob"), attrgetter("address")

_Collections = Callable[[Sequence[FileKey], Sequence[Blob]], Sequence[Collection | None]]


@dataclass
class PlannedBatch:
    """A request with its tables, and all that the later stages note about it."""

    request: BatchRequest
    plan: Plan
    arrays: list[ArrayEntry]
    keys: FileKeys
    files: list[ChunkFile]  # they own the layouts that the plan points to
    blobs: list[Blob]  # of the files
    pieces: Pieces  # the chunks, as the chunk store is asked for them
    in_gpu_cache: CacheLookup
    waves: float  # how many the batch fills
    fetched_bytes: int
    window_bytes: int  # that should be in flight, for its storage or the host stage
    has_host_chunks: bool
    acquired: list[Acquired] = field(default_factory=list)  # so far
    error: Exception | None = None  # the first fault met on its way
    damaged_rows: list[int] = field(default_factory=list)  # chunks that did not decode

    def array_of(self, row: int) -> ArrayEntry:
        return self.arrays[int(self.plan.chunks["array"][row])]

    def name_chunk(self, row: int) -> str:
        chunk = self.plan.chunks[row]
        array, number = self.keys[int(chunk["file"])]
        return array.name_chunk(number, int(chunk["inner"]))


_DELIVERABLE = np.array([[can_deliver(a, b) for b in Dtype] for a in Dtype], np.int64)
_NO_CACHE = CacheLookup(*np.empty((3, 0), np.int64))


class Planner:
    """Turns requests into planned batches. Several threads may call it at once."""

    def __init__(
        self,
        catalog: Catalog,
        agent: Agent,
        limits: Limits,
        decoding: Decoding,
        cores: int,
        recorder: Recorder,
        max_chunk_bytes: int | None = None,
        gpu_cache: ChunkCache | None = None,
        collections: _Collections | None = None,
        cached_request_bytes: Callable[[], int | None] | None = None,
    ) -> None:
        self._catalog = catalog
        self._limits, self._decoding, self._cores = limits, decoding, cores
        self._agent = agent
        self._gpu_cache = gpu_cache
        self._collections = collections
        self._cached_request_bytes = cached_request_bytes
        self._max_chunk_bytes = max_chunk_bytes
        self._recorder = recorder
        cwd = _cwd()
        self.array_uri = functools.lru_cache(_SPELLINGS)(lambda uri: node_uri(normalize(uri, cwd)))

    def pinned_uri(self, uri: str) -> str:
        """With the snapshot that is read, if it is in an Icechunk repository."""
        return self._catalog.mounts.resolved(self.array_uri(uri))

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
        keys = FileKeys(arrays, owners, numbers)
        found, absent = self._locate(keys, chunks, request.alone)
        blobs = list(map(_BLOB, found))
        window_bytes = self._ask_backends(blobs, owners, table)
        collections = self._collections(keys, blobs) if self._collections else ()
        cached_as = list(map(_CACHED_AS, found)) if self._catalog.is_caching else ()
        source, use = Blobs(blobs, cached_as, collections), _cache_use(request)
        planned, decoded, cache = len(placements), _NO_CACHE, self._gpu_cache
        if cache:
            look_up = cache.look_up if use is CacheUse.FILL else cache.peek
            contents = [None] * len(found) if request.uncached else source.contents
            decoded = look_up(contents, decoded_pieces(table, chunks, limits))
            placements, axes = use_cache(table, chunks, placements, axes, decoded)
        try:
            if any(map(_IS_BLOSC, arrays)):
                self._catalog.attach_layouts(table, chunks, placements, keys, found, direct)
        except Exception:
            if cache:
                cache.abandon(decoded)
            raise
        ranges, needs = choose_ranges(
            table, chunks, placements, axes, limits, self._decoding, request.batches
        )
        plan = Plan(table, chunks, ranges, placements, axes)

        parts = ranges.view(np.int64).reshape(-1, RANGE.itemsize // 8)
        pieces = Pieces(source, list_pieces(plan, direct, decoded.state), parts, use)
        fetched = needs.fetched_bytes
        waves = max(
            max(fetched, needs.packed_bytes) / limits.input_bytes,
            needs.work_bytes / limits.work_bytes,
            len(chunks) / limits.chunks,
        )
        if needs.host_chunks:
            # The ring holds three windows, and so a chunk and a half for each of the host's cores,
            # with the device's chunks that lie between them.
            each = min(fetched // needs.host_chunks, _SPARSEST_HOST_SHARE * needs.largest_for_host)
            window_bytes = max(window_bytes, self._cores * max(each, needs.largest_for_host) // 2)
        batch = PlannedBatch(
            request,
            plan,
            arrays,
            keys,
            found,
            blobs,
            pieces,
            decoded,
            waves,
            fetched,
            window_bytes,
            bool(needs.host_chunks),
        )
        if needs.too_large >= 0:
            return self._plan_with_less(batch, needs.too_large)
        self._recorder.count(
            chunks_planned=planned, chunks_to_load=needs.chunks_to_load, chunks_absent=absent
        )
        self._recorder.stage("plan", time.perf_counter() - started, fetched, request.nbytes)
        return batch

    def _ask_backends(self, blobs: list[Blob], owners: list[int], table: Arrays) -> int:
        """Note what a request costs now, and return the bytes that should be in flight."""
        window_bytes, cached = 0, self._cached_request_bytes and self._cached_request_bytes()
        for backend, chosen in self._agent.backends_of(blobs):
            arrays = slice(None) if chosen is None else np.compress(chosen, owners)
            table["request_bytes"][arrays] = cached or backend.request_bytes
            window_bytes += backend.window_bytes
        return window_bytes

    def _locate(
        self, keys: FileKeys, chunks: Chunks, is_retry: bool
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
        cache, found = self._gpu_cache, batch.in_gpu_cache
        if cache:
            cache.discard(found, [row], CLAIMED)
            cache.abandon(found)
        if not cache or found.state[row] != CLAIMED:
            raise self._too_large(batch, row)
        return self.plan(replace(batch.request, alone=True))

    def _too_large(self, batch: PlannedBatch, row: int) -> BudgetExceeded:
        return BudgetExceeded(
            f"{batch.name_chunk(row)} needs {lone_input_bytes(batch.plan.chunks, row)} bytes for"
            f" what the crops take of it, but the budget leaves {self._limits.lone_input_bytes};"
            " raise max_gpu_memory_bytes, or leave it out"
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


def _cache_use(request: BatchRequest) -> CacheUse:
    if request.uncached:
        return CacheUse.NONE
    return CacheUse.READ if request.alone else CacheUse.FILL


def _locate_in(files: list[ChunkFile], chunks: Chunks) -> tuple[int, Ints]:
    return locate(chunks, ints(map(_ADDRESS, files)))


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
