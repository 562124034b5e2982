"""Reads the block tables of blosc chunks, and hangs them on their files' indexes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent import Agent, Blob, Transfer
from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.agent.compiled import Ints, Ints2, address_of, as_int, brief, compiled, ints, pointer
from damacy.agent.memory import Pool, allocate_host
from damacy.catalog.files import ChunkFile
from damacy.plan import blosc
from damacy.plan.tables import INDEX_LAYOUT, Arrays, Chunks

_BUFFER_BYTES = 4 << 20  # twice the header of the largest chunk allowed


class _Layouts(NamedTuple):
    rows: Ints
    reads: Ints2
    words: NDArray[np.int32]
    starts: Ints  # of each row's layout in `words`, and then their end
    doubted: set[int]  # files


class LayoutReader:
    def __init__(self, agent: Agent, concurrency: int) -> None:
        self._agent = agent
        self.pool = Pool(agent.register(allocate_host(concurrency * _BUFFER_BYTES)), concurrency)

    def attach(
        self,
        arrays: Arrays,
        chunks: Chunks,
        rows: Ints,
        files: Sequence[ChunkFile],
        through_group: Callable[..., Transfer] | None = None,
    ) -> Iterator[tuple[int, int]]:
        """Give the chunks in `rows` their layouts. Yields (file, bytes that it gained)."""
        blobs = [file.blob for file in files]
        for some in self._read(arrays, chunks, rows, blobs, through_group):
            for file in some.doubted:  # each read of a weak one is doubted anyway
                files[file].is_doubted |= not blobs[file].version.is_weak
            # Each file keeps its own part, so that evicting it frees that.
            owners, kept = [], []
            for file, start, stop in _spans_by_file(some.reads, some.starts).tolist():
                owners.append(file)
                kept.append(bytearray(some.words.data[start:stop]))
                files[file].layouts.append(kept[-1])
            homes, indexes = ints(map(address_of, kept)), ints(files[n].address for n in owners)
            _publish(chunks, some.rows, some.starts, homes, indexes)
            yield from zip(owners, map(sys.getsizeof, kept), strict=True)

    def first_changed(
        self, arrays: Arrays, chunks: Chunks, rows: Ints, blobs: Sequence[Blob]
    ) -> int | None:
        """The first of these rows whose chunk has another layout in storage than it was given."""
        for some in self._read(arrays, chunks, rows, blobs):
            row = _first_different(chunks, some.rows, some.words.ctypes.data, some.starts)
            if row >= 0:
                return row
        return None

    def _read(
        self,
        arrays: Arrays,
        chunks: Chunks,
        rows: Ints,
        blobs: Sequence[Blob],
        through_group: Callable[..., Transfer] | None = None,
    ) -> Iterator[_Layouts]:
        region = self.pool.region
        while len(rows):
            lease, transfer = self.pool.lease(_BUFFER_BYTES), None
            try:
                reads = np.empty((len(rows), 4), np.int64)
                count, room = _list_headers(arrays, chunks, rows, lease.start, reads)
                reads, some, rows = reads[:count], rows[:count], rows[count:]
                if through_group:
                    transfer = through_group(blobs, reads, some, region)
                else:
                    transfer = self._agent.gather(blobs, reads, region)
                transfer.wait()
                words, starts = np.empty(room, np.int32), np.zeros(count + 1, np.int64)
                _parse_headers(
                    arrays, chunks, some, reads, region.address, words.ctypes.data, starts
                )
            finally:
                if not transfer or transfer.done:  # else a read may still write to it
                    lease.release()
            yield _Layouts(some, reads, words, starts, transfer.doubted)


def misfits(arrays: Arrays, chunks: Chunks, rows: Ints, homes: Ints) -> Iterator[int]:
    """Those of these rows whose layout is not that of the copy of their chunk at `homes[row]`."""
    while len(rows):
        reads = np.empty((len(rows), 4), np.int64)
        count, room = _list_headers(arrays, chunks, rows, 0, reads)
        some, rows = rows[:count], rows[count:]
        reads[:count, TARGET] = homes[some]
        words, starts = np.empty(room, np.int32), np.zeros(count + 1, np.int64)
        _parse_headers(arrays, chunks, some, reads, 0, words.ctypes.data, starts)
        while (row := _first_different(chunks, some, words.ctypes.data, starts)) >= 0:
            yield row
            after = int(some.searchsorted(row)) + 1
            some, starts = some[after:], starts[after:]


@brief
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


@brief
def _first_different(chunks: Chunks, rows: Ints, words: int, starts: Ints) -> int:
    """Layouts of different lengths differ before the shorter one ends."""
    for i in range(len(rows)):
        for word in range(starts[i + 1] - starts[i]):
            if blosc.field(words, starts[i] + word) != blosc.field(chunks[rows[i]].layout, word):
                return as_int(rows[i])
    return -1


@brief
def _spans_by_file(reads: Ints2, starts: Ints) -> Ints2:
    """Rows of a file, and the start and stop of its layouts."""
    spans, count = np.empty((len(reads), 3), np.int64), 0
    for i in range(len(reads)):
        if i == 0 or reads[i, BLOB] != reads[i - 1, BLOB]:
            spans[count, 0], spans[count, 1] = reads[i, BLOB], starts[i]
            count += 1
        spans[count - 1, 2] = starts[i + 1]
    return spans[:count]


@brief
def _publish(chunks: Chunks, rows: Ints, starts: Ints, homes: Ints, indexes: Ints) -> None:
    """`homes` and `indexes` have addresses for each file: of its new layouts, and of its index."""
    file, first = -1, 0
    for i in range(len(rows)):
        chunk = chunks[rows[i]]
        if i == 0 or chunk.file != chunks[rows[i - 1]].file:
            file, first = file + 1, starts[i]
        chunk.layout = homes[file] + 4 * (starts[i] - first)
        pointer(indexes[file], np.int64)[3 * chunk.inner + INDEX_LAYOUT] = chunk.layout
