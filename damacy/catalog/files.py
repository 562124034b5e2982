"""An array's files, and where in each its chunks lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from damacy.agent import Blob
from damacy.agent.compiled import Ints2, address_of, brief
from damacy.agent.uris import scheme_of
from damacy.catalog.arrays import Array
from damacy.catalog.nodes import naming
from damacy.catalog.requests import Requests
from damacy.errors import DecodeError, StorageError
from damacy.formats.metadata import KeyEncoding
from damacy.plan.tables import INDEX_NBYTES, INDEX_OFFSET

FileKey = tuple[Array, int]  # the number counts files in C order

_ENTRY_BYTES = 700  # about what Python takes for a cached file, besides its tables
_KEY_ENCODINGS = [KeyEncoding(prefix, separator) for prefix in ("c", "") for separator in "/."]


class ChunkFile:
    """A shard, or the file of one chunk. `index` has a row per chunk, and none if it is absent."""

    __slots__ = ("address", "blob", "index", "layouts", "nbytes")

    def __init__(self, blob: Blob, index: NDArray[np.int64] | None) -> None:
        self.blob = blob
        self.index = index
        self.address = 0 if index is None else address_of(index)
        self.layouts: list[bytearray] = []  # what the index's layout column points into
        self.nbytes = _ENTRY_BYTES + (0 if index is None else index.nbytes)


def load_files(requests: Requests, keys: Sequence[FileKey]) -> list[ChunkFile | Exception]:
    shards = [key for key in keys if key[0].metadata.shard_index]
    loaded = dict(
        zip(shards, requests.each(lambda key: _shard(requests, *key), shards), strict=True)
    )

    by_scheme = defaultdict(list)
    for key in keys:
        if key not in loaded:
            by_scheme[scheme_of(key[0].uri)].append(key)
    for group in by_scheme.values():
        uris = [array.file_uri(number) for array, number in group]
        for key, uri, found in zip(group, uris, requests.stat_all(uris), strict=True):
            loaded[key] = found if isinstance(found, Exception) else _single_chunk(uri, found)

    absent = defaultdict(list)
    for (array, number), file in loaded.items():
        if isinstance(file, ChunkFile):
            if file.index is None:
                absent[array].append(number)
            else:
                array.keys_confirmed = True
    doubts = requests.each(lambda item: _confirm_absent(requests, *item), list(absent.items()))
    for (array, numbers), doubt in zip(absent.items(), doubts, strict=True):
        if doubt:
            loaded.update({(array, number): doubt for number in numbers})
    return [loaded[key] for key in keys]


def _single_chunk(uri: str, blob: Blob | None) -> ChunkFile:
    if blob is None:
        return ChunkFile(Blob(uri, 0, None), None)
    return ChunkFile(blob, np.array([[0, blob.size, 0]], np.int64))


def _shard(requests: Requests, array: Array, number: int) -> ChunkFile:
    uri, format = array.file_uri(number), array.metadata.shard_index
    assert format
    span = slice(format.nbytes) if format.at_start else slice(-format.nbytes, None)
    found = requests.fetch(uri, span)
    if found is None:
        return _single_chunk(uri, None)
    blob, content = found
    with naming(uri):
        return ChunkFile(blob, _with_no_layouts(format.parse(content, blob.size)))


@brief
def _with_no_layouts(entries: Ints2) -> Ints2:
    index = np.zeros((len(entries), 3), np.int64)
    for row in range(len(entries)):
        index[row, INDEX_OFFSET], index[row, INDEX_NBYTES] = entries[row, 0], entries[row, 1]
    return index


def _confirm_absent(requests: Requests, array: Array, numbers: list[int]) -> None:
    """Absent files read as fill, so rule out the other reasons for not finding them."""
    declared = array.metadata.key_encoding
    elsewhere = {}
    for position in map(array.file_position, () if array.keys_confirmed else numbers):
        for encoding in _KEY_ENCODINGS:
            if (key := encoding.key(position)) != declared.key(position):
                elsewhere[key] = declared.key(position)
    document, *others = requests.stat(
        [array.document_uri, *(f"{array.uri}/{key}" for key in elsewhere)]
    )
    if isinstance(document, Exception):
        raise document
    if document is None:
        raise StorageError(f"{array.uri} was removed or unmounted while in use")
    for (key, expected), found in zip(elsewhere.items(), others, strict=True):
        if isinstance(found, Blob):
            setting = (
                "chunk_key_encoding" if array.metadata.zarr_format > 2 else "dimension_separator"
            )
            raise DecodeError(
                f"{array.uri}: its files follow another key layout than its metadata declares:"
                f" there is no {expected}, but there is {key}; correct {setting} in"
                f" {array.document_uri}"
            )
