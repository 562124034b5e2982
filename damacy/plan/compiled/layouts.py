"""The loops of a `LayoutReader`, and of the index that it hangs layouts on."""

import cython
from cython import address as ref
from cython import nogil
from cython.cimports.damacy.agent.arrays import Ints, Ints2, i64, ints_at, new_table
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.plan.blosc import LAYOUT_FIELDS
from cython.cimports.damacy.plan.tables import (
    INDEX_LAYOUT,
    INDEX_NBYTES,
    INDEX_OFFSET,
    Array,
    Chunk,
)

if not cython.compiled:
    from .blosc import layout_field, max_header_bytes, read_layout


def list_headers(
    arrays: Array[::1], chunks: Chunk[::1], rows: Ints, start: i64, room: i64, reads: Ints2
):
    """As many as fit `room`. Returns their number, and the words that their layouts may take."""
    used: i64 = 0
    words: i64 = 0
    for i in range(len(rows)):
        chunk = ref(chunks[rows[i]])
        chunk_bytes = arrays[chunk.array].chunk_bytes
        length = min(chunk.nbytes, max_header_bytes(chunk_bytes))
        if used + length > room:
            return i, words
        reads[i, BLOB], reads[i, OFFSET] = chunk.file, chunk.offset
        reads[i, LENGTH], reads[i, TARGET] = length, start + used
        used += length
        words += LAYOUT_FIELDS + length // 2
    return len(rows), words


def parse_headers(
    arrays: Array[::1],
    chunks: Chunk[::1],
    rows: Ints,
    reads: Ints2,
    base: i64,
    words: i64,
    starts: Ints,
):
    with nogil:
        for i in range(len(rows)):
            chunk = ref(chunks[rows[i]])
            header, layout = base + reads[i, TARGET], words + 4 * starts[i]
            used = read_layout(header, chunk.nbytes, arrays[chunk.array].chunk_bytes, layout)
            starts[i + 1] = starts[i] + used


def first_changed_layout(chunks: Chunk[::1], rows: Ints, words: i64, starts: Ints):
    """Layouts of different lengths differ before the shorter one ends."""
    for i in range(len(rows)):
        for word in range(starts[i + 1] - starts[i]):
            if layout_field(words, starts[i] + word) != layout_field(chunks[rows[i]].layout, word):
                return rows[i]
    return -1


def spans_by_file(reads: Ints2, starts: Ints):
    """Rows of a file, and the start and stop of its layouts."""
    spans: Ints2 = new_table(len(reads), 3)
    count: i64 = 0
    for i in range(len(reads)):
        if i == 0 or reads[i, BLOB] != reads[i - 1, BLOB]:
            spans[count, 0], spans[count, 1] = reads[i, BLOB], starts[i]
            count += 1
        spans[count - 1, 2] = starts[i + 1]
    return spans.base[:count]


def publish_layouts(chunks: Chunk[::1], rows: Ints, starts: Ints, homes: Ints, indexes: Ints):
    """`homes` and `indexes` have addresses for each file: of its new layouts, and of its index."""
    file: i64 = -1
    first: i64 = 0
    for i in range(len(rows)):
        chunk = ref(chunks[rows[i]])
        if i == 0 or chunk.file != chunks[rows[i - 1]].file:
            file, first = file + 1, starts[i]
        chunk.layout = homes[file] + 4 * (starts[i] - first)
        ints_at(indexes[file])[3 * chunk.inner + INDEX_LAYOUT] = chunk.layout


def index_without_layouts(entries: Ints2):
    index: Ints2 = new_table(len(entries), 3)
    for row in range(len(entries)):
        index[row, INDEX_OFFSET], index[row, INDEX_NBYTES] = entries[row, 0], entries[row, 1]
    return index.base
