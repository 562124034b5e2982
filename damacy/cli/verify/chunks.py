"""Reads whole chunks and decodes them with the host's codecs, which are safe on any bytes."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from damacy.agent import AgentError, Blob, TransferError
from damacy.agent.uris import scheme_of
from damacy.agent.workers import Workers, usable_cores
from damacy.errors import DamacyError, DecodeError
from damacy.formats.limits import MAX_INTERMEDIATE_BYTES
from damacy.store.catalog.arrays import ArrayEntry, grid_of
from damacy.store.catalog.files import ChunkFile, load_files
from damacy.store.connection import CONCURRENCY
from damacy.store.nodes import Node
from damacy.store.requests import Requests

Wanted = tuple[int, Sequence[int] | None]  # a file's number, and rows of its index; None for all

_MEMORY_BYTES = 1 << 30  # for all threads together, unless one chunk needs more
_SPAN_BYTES = 8 << 20  # of neighbouring chunks, read at once
_SPAN_CHUNKS = 256
_FILES_AT_ONCE = 256


@dataclass
class ChunkTally:
    sound: int = 0
    absent: int = 0
    failed: int = 0  # chunks that are damaged or could not be read
    stored_bytes: int = 0
    faults: list[Exception] = field(default_factory=list)
    files: list[Blob] = field(default_factory=list)  # as they were seen; size 0 if absent

    @property
    def chunks(self) -> int:
        return self.sound + self.absent + self.failed

    def add_counts(self, other: ChunkTally) -> None:
        self.sound += other.sound
        self.absent += other.absent
        self.failed += other.failed
        self.stored_bytes += other.stored_bytes


def array_of(node: Node) -> ArrayEntry:
    return ArrayEntry(node.uri, node.document_blob, node.array(), 0, direct=False)


def locate(array: ArrayEntry, position: Sequence[int]) -> tuple[int, int]:
    """The file of the chunk at a position in the array's grid of chunks, and its row there."""
    file = row = 0
    axes = zip(position, array.file_grid, array.chunks_per_file, strict=True)
    for index, n_files, per_file in axes:
        file, row = file * n_files + index // per_file, row * per_file + index % per_file
    return file, row


def check(requests: Requests, array: ArrayEntry, wanted: Iterable[Wanted]) -> Iterator[ChunkTally]:
    """Tallies that together cover what is wanted, as the work goes on."""
    useful = CONCURRENCY if scheme_of(array.uri) else usable_cores() + 2
    threads = max(1, min(useful, _MEMORY_BYTES // (3 * array.chunk_bytes + 2 * _SPAN_BYTES)))
    workers, running = Workers("verify", threads, frozenset()), deque[Future[ChunkTally]]()
    try:
        for number, rows, file in _files(requests, array, wanted):
            rows = _rows_in_array(array, number) if rows is None else rows
            if isinstance(file, Exception):
                yield ChunkTally(failed=len(rows), faults=[file])
                continue
            stored, blob = _stored_rows(file, rows), file.extent.as_blob(file.uri)
            yield ChunkTally(absent=len(rows) - len(stored), files=[blob])
            for span in _spans(stored):
                running.append(workers.submit(_check, requests, array, number, blob, span))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        workers.stop()


def _files(
    requests: Requests, array: ArrayEntry, wanted: Iterable[Wanted]
) -> Iterator[tuple[int, Sequence[int] | None, ChunkFile | Exception]]:
    index_bytes = 64 * math.prod(array.chunks_per_file)
    count, wanted = max(1, min(_FILES_AT_ONCE, _MEMORY_BYTES // index_bytes)), iter(wanted)
    while group := list(itertools.islice(wanted, count)):
        files = load_files(requests, [(array, number) for number, _ in group])
        for (number, rows), file in zip(group, files, strict=True):
            yield number, rows, file


def _rows_in_array(array: ArrayEntry, number: int) -> Sequence[int]:
    """A shard at the array's edge has rows for chunks beyond it, which nobody reads."""
    metadata, per_file = array.metadata, array.chunks_per_file
    chunks = grid_of(metadata.shape, metadata.chunk_shape)
    axes = zip(chunks, array.file_position(number), per_file, strict=True)
    inside = tuple(min(count, total - index * count) for total, index, count in axes)
    if inside == per_file:
        return range(math.prod(per_file))
    rows = np.arange(math.prod(per_file)).reshape(per_file)[tuple(map(slice, inside))]
    return rows.ravel().tolist()


def _stored_rows(file: ChunkFile, rows: Sequence[int]) -> list[tuple[int, int, int]]:
    """(offset, nbytes, row), in the order of the file."""
    if file.index is None:
        return []
    entries = zip(file.index[np.asarray(rows), :2].tolist(), rows, strict=True)
    start = file.extent.offset
    return sorted((offset - start, nbytes, row) for (offset, nbytes), row in entries if nbytes >= 0)


def _spans(stored: Sequence[tuple[int, int, int]]) -> Iterator[list[tuple[int, int, int]]]:
    span: list[tuple[int, int, int]] = []
    for entry in stored:
        if span and (entry[0] + entry[1] - span[0][0] > _SPAN_BYTES or len(span) == _SPAN_CHUNKS):
            yield span
            span = []
        span.append(entry)
    if span:
        yield span


def _check(
    requests: Requests, array: ArrayEntry, number: int, blob: Blob, span: list[tuple[int, int, int]]
) -> ChunkTally:
    start, stop = span[0][0], max(offset + nbytes for offset, nbytes, _ in span)
    try:
        content = np.frombuffer(_read(requests, blob, start, stop), np.uint8)
    except (AgentError, DecodeError) as error:
        return ChunkTally(failed=len(span), faults=[error])
    tally, decoded = ChunkTally(), np.empty(array.chunk_bytes, np.uint8)
    for offset, nbytes, row in span:
        try:
            array.metadata.encoding.decode(content[offset - start :][:nbytes], decoded)
            tally.sound += 1
            tally.stored_bytes += nbytes
        except DamacyError as error:
            tally.failed += 1
            place = f"{array.name_chunk(number, row)} (bytes {offset} to {offset + nbytes})"
            tally.faults.append(type(error)(f"{place}: {error}"))
    return tally


def _read(requests: Requests, blob: Blob, start: int, stop: int) -> bytes:
    if stop - start > MAX_INTERMEDIATE_BYTES:
        raise DecodeError(f"{blob.uri} holds a chunk of {stop - start} bytes, more than any can be")
    found = requests.fetch(blob.uri, slice(start, stop))
    if not found or has_changed(blob, found[0]):
        raise TransferError(f"{blob.uri} changed while it was checked; finish writing first")
    return found[1]


def has_changed(before: Blob, now: Blob | None) -> bool:
    return before.has_changed(now.size, now.version) if now else bool(before.size)
