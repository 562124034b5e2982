"""Reads the block tables of blosc chunks, and hangs them on their files' indexes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent import Agent, Blob, Transfer
from damacy.agent.arrays import Ints, Ints2, ints
from damacy.agent.backend import TARGET
from damacy.agent.compiled import address_of
from damacy.agent.memory import Pool, allocate_host
from damacy.plan.compiled import (
    first_changed_layout,
    list_headers,
    parse_headers,
    publish_layouts,
    spans_by_file,
)
from damacy.plan.tables import Arrays, Chunks
from damacy.store.catalog.files import ChunkFile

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
        through_tiers: Callable[..., Transfer] | None = None,
    ) -> Iterator[tuple[int, int]]:
        """Give the chunks in `rows` their layouts. Yields (file, bytes that it gained)."""
        blobs = [file.blob for file in files]
        for some in self._read(arrays, chunks, rows, blobs, through_tiers):
            for file in some.doubted:  # each read of a weak one is doubted anyway
                files[file].is_doubted |= not blobs[file].version.is_weak
            # Each file keeps its own part, so that evicting it frees that.
            owners, kept = [], []
            for file, start, stop in spans_by_file(some.reads, some.starts).tolist():
                owners.append(file)
                kept.append(bytearray(some.words.data[start:stop]))
                files[file].layouts.append(kept[-1])
            homes, indexes = ints(map(address_of, kept)), ints(files[n].address for n in owners)
            publish_layouts(chunks, some.rows, some.starts, homes, indexes)
            yield from zip(owners, map(sys.getsizeof, kept), strict=True)

    def first_changed(
        self, arrays: Arrays, chunks: Chunks, rows: Ints, blobs: Sequence[Blob]
    ) -> int | None:
        """The first of these rows whose chunk has another layout in storage than it was given."""
        for some in self._read(arrays, chunks, rows, blobs):
            row = first_changed_layout(chunks, some.rows, some.words.ctypes.data, some.starts)
            if row >= 0:
                return row
        return None

    def _read(
        self,
        arrays: Arrays,
        chunks: Chunks,
        rows: Ints,
        blobs: Sequence[Blob],
        through_tiers: Callable[..., Transfer] | None = None,
    ) -> Iterator[_Layouts]:
        region = self.pool.region
        while len(rows):
            lease, transfer = self.pool.lease(_BUFFER_BYTES), None
            try:
                reads = np.empty((len(rows), 4), np.int64)
                count, room = list_headers(arrays, chunks, rows, lease.start, _BUFFER_BYTES, reads)
                reads, some, rows = reads[:count], rows[:count], rows[count:]
                if through_tiers:
                    transfer = through_tiers(blobs, reads, some, region)
                else:
                    transfer = self._agent.gather(blobs, reads, region)
                transfer.wait()
                words, starts = np.empty(room, np.int32), np.zeros(count + 1, np.int64)
                parse_headers(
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
        count, room = list_headers(arrays, chunks, rows, 0, _BUFFER_BYTES, reads)
        some, rows = rows[:count], rows[count:]
        reads[:count, TARGET] = homes[some]
        words, starts = np.empty(room, np.int32), np.zeros(count + 1, np.int64)
        parse_headers(arrays, chunks, some, reads, 0, words.ctypes.data, starts)
        while (row := first_changed_layout(chunks, some, words.ctypes.data, starts)) >= 0:
            yield row
            after = int(some.searchsorted(row)) + 1
            some, starts = some[after:], starts[after:]
