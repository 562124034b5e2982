"""The caches in front of all metadata. Each call blocks, and is safe from many threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from damacy.agent import Blob, MemoryKind, Transfer
from damacy.agent.arrays import Flags
from damacy.config import Config
from damacy.diagnostics.stats import Recorder
from damacy.plan.compiled import lacking_layouts
from damacy.plan.tables import Arrays, Chunks, Placements
from damacy.store.cache import LruCache
from damacy.store.catalog.arrays import ArrayEntry
from damacy.store.catalog.changes import Changes
from damacy.store.catalog.files import ChunkFile, FileKey
from damacy.store.catalog.layouts import LayoutReader
from damacy.store.lookup import read_array_node
from damacy.store.requests import Requests

_MAX_ARRAYS = 65536
_MAX_FILES = 1 << 20
_CACHE_BYTES = 512 << 20  # of each cache, whatever number of entries is allowed
_FILES_PER_EVICTION = 256  # looking at so many costs less than loading one array


class Catalog:
    def __init__(
        self,
        requests: Requests,
        config: Config,
        recorder: Recorder,
        threads: int,
        gather_headers: Callable[..., Transfer] | None = None,  # through the tiers
    ) -> None:
        self._gather_headers = gather_headers
        self.mounts = requests.mounts
        self._requests = requests
        self._recorder = recorder
        self._arrays = LruCache[str, ArrayEntry](
            config.n_array_meta_cache or _MAX_ARRAYS, _CACHE_BYTES
        )
        self._files = LruCache[FileKey, ChunkFile](
            config.n_shard_index_cache or _MAX_FILES, _CACHE_BYTES
        )
        self.is_caching = bool(config.host_cache_bytes or config.gpu_cache_bytes or gather_headers)
        reads_new_files = not (gather_headers or config.disk_cache)  # which may have them already
        self.changes = Changes(requests, self._files, self.is_caching, reads_new_files)
        self._swept_at = 0  # evictions of arrays
        self._layouts = LayoutReader(requests.agent, threads)

    def arrays(self, uris: Sequence[str]) -> list[ArrayEntry]:
        arrays, misses = self._arrays.get_all(uris, partial(self._requests.each, self._load_array))
        self._recorder.count(array_meta_hits=len(uris) - misses, array_meta_misses=misses)
        if misses:
            self._drop_orphans()
        return arrays

    def files(self, keys: Sequence[FileKey]) -> list[ChunkFile]:
        files, misses = self._files.get_all(keys, self.changes.load)
        self._recorder.count(shard_index_hits=len(keys) - misses, shard_index_misses=misses)
        return files

    def attach_layouts(
        self,
        arrays: Arrays,
        chunks: Chunks,
        placements: Placements,
        keys: Sequence[FileKey],
        files: Sequence[ChunkFile],
        direct: Flags,
    ) -> None:
        rows, known = lacking_layouts(arrays, chunks, placements, direct)
        self._recorder.count(chunk_layout_hits=known, chunk_layout_misses=len(rows))
        if len(rows):
            gather = self._gather_headers and partial(self._gather_headers, keys, files, chunks)
            with self._requests.request("submit"):
                for file, nbytes in self._layouts.attach(arrays, chunks, rows, files, gather):
                    self._files.grow(keys[file], files[file], nbytes)

    def settle_doubts(
        self,
        keys: Sequence[FileKey],
        files: Sequence[ChunkFile],
        doubted: set[int],
        arrays: Arrays,
        chunks: Chunks,
    ) -> bool:
        """As `Changes.settle_doubts`, for these chunks."""

        def changed_layout(fresh: dict[int, Blob]) -> int | None:
            blobs = [fresh.get(number, file.blob) for number, file in enumerate(files)]
            rows = np.flatnonzero(np.isin(chunks["file"], list(fresh)) & (chunks["layout"] != 0))
            row = self._layouts.first_changed(arrays, chunks, rows, blobs)
            return None if row is None else int(chunks["file"][row])

        numbers = sorted(doubted.intersection(chunks["file"].tolist()))
        return self.changes.settle_doubts(keys, files, numbers, changed_layout)

    def stop(self) -> None:
        self._requests.stop()
        self._layouts.pool.close()

    def join(self, deadline: float) -> bool:
        return self._requests.join(deadline)

    def _drop_orphans(self) -> None:
        """The files of an evicted array are never asked for again, and keep it alive."""
        arrays, files = self._arrays, self._files
        due = max(arrays.count // 2, files.count // _FILES_PER_EVICTION)
        if arrays.evictions - self._swept_at > due:
            self._swept_at = arrays.evictions
            files.keep_only(lambda key: arrays.holds(key[0].named_as, key[0]))

    def _load_array(self, uri: str) -> ArrayEntry:
        now = self.changes.current_round()
        node = read_array_node(self._requests, uri)
        metadata = node.array()
        mounts = self.mounts
        store = mounts.store_of(node.uri)
        # Any other store may have chunks that only the host can give.
        direct = store is mounts.plain and MemoryKind.GPU in mounts.plain.agent.backend(uri).memory
        request_bytes = store.request_bytes(node.uri)
        array = ArrayEntry(node.uri, node.document_blob, metadata, request_bytes, direct, now)
        array.named_as, array.packed_in = uri, None if store is mounts.plain else store
        array.dimension_names = node.document.get("dimension_names")
        return array
