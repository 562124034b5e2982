"""Reads the block tables of blosc chunks, and hangs them on their files' indexes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from damacy.agent import Agent
from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.agent.compiled import Ints, Ints2, compiled
from damacy.agent.memory import Pool, allocate_host
from damacy.catalog.files import ChunkFile
from damacy.plan import blosc
from damacy.plan.tables import INDEX_LAYOUT, Arrays, Chunks

_BUFFER_BYTES = 4 << 20  # twice the header of the largest chunk allowed


class LayoutReader:
    def __init__(self, agent: Agent, concurrency: int) -> None:
        self._agent = agent
        self.pool = Pool(agent.register(allocate_host(concurrency * _BUFFER_BYTES)), concurrency)

    def attach(
        self, arrays: Arrays, chunks: Chunks, rows: Ints, files: Sequence[ChunkFile]
    ) -> Iterator[tuple[int, int]]:
        """Give the chunks in `rows` their layouts. Yields (file, bytes that it gained)."""
        blobs = [file.blob for file in files]
        reads = np.empty((len(rows), 4), np.int64)
        while len(rows):
            lease = self.pool.lease(_BUFFER_BYTES)
            count, room = _list_headers(arrays, chunks, rows, lease.start, reads)
            transfer = self._agent.gather(blobs, reads[:count], self.pool.region)
            if failures := transfer.failures():
                if transfer.done:  # else a read may still write to it
                    lease.release()
                raise failures[min(failures)]
            words, starts = np.empty(room, np.int32), np.zeros(count + 1, np.int64)
            base = self.pool.region.address
            _parse_headers(arrays, chunks, rows[:count], reads, base, words.ctypes.data, starts)
            lease.release()

            file_of, inner = reads[:count, BLOB], chunks["inner"][rows[:count]]
            addresses = np.empty(count, np.int64)
            changes = np.flatnonzero(file_of[1:] != file_of[:-1]) + 1
            for first, stop in itertools.pairwise([0, *changes.tolist(), count]):
                file = files[file_of[first]]
                assert file.index is not None
                kept = words[starts[first] : starts[stop]].copy()
                file.layouts.append(kept)
                addresses[first:stop] = kept.ctypes.data + 4 * (starts[first:stop] - starts[first])
                file.index[inner[first:stop], INDEX_LAYOUT] = addresses[first:stop]
                yield int(file_of[first]), kept.__sizeof__()
            chunks["layout"][rows[:count]] = addresses
            rows = rows[count:]


@compiled
def _list_headers(
    arrays: Arrays, chunks: Chunks, rows: Ints, start: int, reads: Ints2
) -> tuple[int, int]:
    """As many as fit a buffer. Returns their number, and the words that their layouts may take."""
    used = words = 0
    for i in range(len(rows)):
        chunk = chunks[rows[i]]
        chunk_bytes = arrays[chunk.array].chunk_bytes
        length = min(chunk.nbytes, blosc.max_header_bytes(chunk_bytes))
        if used + length > _BUFFER_BYTES:
            return i, words
        reads[i, BLOB], reads[i, OFFSET] = chunk.file, chunk.offset
        reads[i, LENGTH], reads[i, TARGET] = length, start + used
        used += length
        words += blosc.LAYOUT_FIELDS + length // 2
    return len(rows), words


@compiled
def _parse_headers(
    arrays: Arrays, chunks: Chunks, rows: Ints, reads: Ints2, base: int, words: int, starts: Ints
) -> None:
    for i in range(len(rows)):
        chunk = chunks[rows[i]]
        header, layout = base + reads[i, TARGET], words + 4 * starts[i]
        used = blosc.read_layout(header, chunk.nbytes, arrays[chunk.array].chunk_bytes, layout)
        starts[i + 1] = starts[i] + used
