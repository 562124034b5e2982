"""An array's files, and where in each its chunks lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from damacy.agent import Blob
from damacy.agent.backend import NO_VERSION
from damacy.agent.chunks.pieces import Content
from damacy.agent.compiled import address_of
from damacy.errors import DecodeError, StorageError
from damacy.formats.metadata import KeyEncoding
from damacy.formats.shard_index import ABSENT
from damacy.plan.compiled import index_without_layouts
from damacy.plan.tables import INDEX_LAYOUT, INDEX_OFFSET
from damacy.store.catalog.arrays import ArrayEntry
from damacy.store.documents import naming
from damacy.store.kinds.interface import Extent
from damacy.store.kinds.zarr_python import registry
from damacy.store.requests import Requests

FileKey = tuple[ArrayEntry, int]  # the number counts files in C order

_ENTRY_BYTES = 900  # about what Python takes for a cached file, besides its tables
_MAX_EARLY_READ_BYTES = 4 << 20  # beside a larger read, a lookup costs little
_OF_ZARR_PYTHON = f"{registry.SCHEME}://"
_KEY_ENCODINGS = [KeyEncoding(prefix, separator) for prefix in ("c", "") for separator in "/."]


class FileKeys(Sequence[FileKey]):
    """A batch's keys, made on demand. A list of them would set the garbage collector off."""

    def __init__(self, arrays: Sequence[ArrayEntry], owners: list[int], numbers: list[int]) -> None:
        self._arrays, self._owners, self._numbers = arrays, owners, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, file: int) -> FileKey:  # type: ignore[override]
        return self._arrays[self._owners[file]], self._numbers[file]

    def __iter__(self) -> Iterator[FileKey]:
        return zip(map(self._arrays.__getitem__, self._owners), self._numbers, strict=True)


class ChunkFile:
    """A shard, or the file of one chunk. It may be a part of its blob, such as a zip's member.

    `index` has a row per chunk, with its offset in the blob. An absent file has none.
    """

    __slots__ = (
        "address",
        "blob",
        "cached_as",
        "checked_in",
        "extent",
        "index",
        "is_cached_weakly",
        "is_doubted",
        "layouts",
        "nbytes",
        "seen_in",
        "unchecked_crc32",
        "uri",
    )

    def __init__(
        self, uri: str, extent: Extent, index: NDArray[np.int64] | None, now: int = 0
    ) -> None:
        self.uri = uri
        self.extent = extent
        self.blob = blob = extent.blob
        self.unchecked_crc32 = extent.crc32  # -1 once a read of all of it has matched
        self.index = index
        self.address = 0 if index is None else address_of(index)
        self.layouts: list[bytearray] = []  # what the index's layout column points into
        self.nbytes = _ENTRY_BYTES + (0 if index is None else index.nbytes)
        self.seen_in = self.checked_in = now  # rounds, as changes.py counts them
        self.is_doubted = False  # its layouts or cached chunks may be of another version
        # Two arrays may refer to the same bytes, and decode them in different ways.
        self.cached_as = Content(blob, "" if self.is_whole_blob else uri)
        self.is_cached_weakly = blob.version.is_weak  # so `cached_as` could name two contents
        # A writer may keep a shard's size and time, and a server's version may be made of those.
        if index is not None and len(index) > 1:
            checksum = google_crc32c.value(index.tobytes())
            self.cached_as = self.cached_as._replace(index_checksum=checksum)

    @property
    def is_whole_blob(self) -> bool:
        """Whether it is a file or an object under its own name."""
        return self.uri == self.blob.uri

    def has_index_of(self, other: ChunkFile) -> bool:
        if self.index is None or other.index is None:
            return self.index is other.index
        return np.array_equal(self.index[:, :INDEX_LAYOUT], other.index[:, :INDEX_LAYOUT])

    def has_content_of(self, other: ChunkFile) -> bool:
        """As far as anything tells. Beside an equal index, another inode alone is the mount's."""
        ours, theirs = self.blob.version, other.blob.version
        is_untouched = (ours.tag, ours.touched) == (theirs.tag, theirs.touched)
        is_in_place = (self.blob[:2], self.extent[1:]) == (other.blob[:2], other.extent[1:])
        return is_untouched and is_in_place and self.has_index_of(other)


def load_files(
    requests: Requests,
    keys: Sequence[FileKey],
    now: int = 0,
    again: bool = False,
    will_be_read: bool = False,
) -> list[ChunkFile | Exception]:
    """With `will_be_read`, a store may read small chunks in place of looking them up."""
    singles = [key for key in keys if not key[0].metadata.shard_index]
    uris = [array.file_uri(number) for array, number in singles]
    loaded = _shards(requests, keys, now)
    to_read = _longest_whole_read({array for array, _ in singles}) if will_be_read else 0
    located = requests.locate_all(uris, again, to_read)
    for key, uri, found in zip(singles, uris, located, strict=True):
        loaded[key] = found if isinstance(found, Exception) else _single_chunk(uri, found, now)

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


def reload_files(
    requests: Requests, wanted: Sequence[tuple[FileKey, Extent | None]], now: int
) -> list[ChunkFile | Exception]:
    """Each that is no shard comes with what a lookup has just found."""
    shards = _shards(requests, [key for key, _ in wanted], now)
    return [
        shards.get((array, number)) or _single_chunk(array.file_uri(number), extent, now)
        for (array, number), extent in wanted
    ]


def _longest_whole_read(arrays: set[ArrayEntry]) -> int:
    """0 unless all their chunks are small, and read whole. A codec may add a little."""
    if all(each.is_read_whole and each.chunk_bytes <= _MAX_EARLY_READ_BYTES for each in arrays):
        return max((each.chunk_bytes * 17 // 16 + 1024 for each in arrays), default=0)
    return 0


def _single_chunk(uri: str, extent: Extent | None, now: int) -> ChunkFile:
    if extent is None:
        if uri.startswith(_OF_ZARR_PYTHON):  # its blob's backend is asked, and zarr:// has none
            return ChunkFile(uri, Extent.copied(uri, 0, NO_VERSION), None, now)
        return ChunkFile(uri, Extent.whole(Blob(uri, 0, NO_VERSION)), None, now)
    return ChunkFile(uri, extent, np.array([[extent.offset, extent.length, 0]], np.int64), now)


def _shards(
    requests: Requests, keys: Sequence[FileKey], now: int
) -> dict[FileKey, ChunkFile | Exception]:
    shards = [key for key in keys if key[0].metadata.shard_index]
    loaded = requests.each(lambda key: _shard(requests, *key, now), shards)
    return dict(zip(shards, loaded, strict=True))


def _shard(requests: Requests, array: ArrayEntry, number: int, now: int) -> ChunkFile:
    uri, format = array.file_uri(number), array.metadata.shard_index
    assert format
    span = slice(format.nbytes) if format.at_start else slice(-format.nbytes, None)
    found = requests.read(uri, span)
    if found is None:
        return _single_chunk(uri, None, now)
    extent, content = found
    with naming(uri):
        entries = format.parse(content, extent.length)
    if extent.offset:
        entries[entries[:, INDEX_OFFSET] != ABSENT, INDEX_OFFSET] += extent.offset
    shard = ChunkFile(uri, extent, index_without_layouts(entries), now)
    shard.unchecked_crc32 = -1  # it is never read whole
    return shard


def _confirm_absent(requests: Requests, array: ArrayEntry, numbers: list[int]) -> None:
    """Absent files read as fill, so rule out the other reasons for not finding them."""
    declared = array.metadata.key_encoding
    elsewhere = {}
    for position in map(array.file_position, () if array.keys_confirmed else numbers):
        for encoding in _KEY_ENCODINGS:
            if (key := encoding.key(position)) != declared.key(position):
                elsewhere[key] = declared.key(position)
    document, *others = requests.stat(
        [array.document.uri, *(f"{array.uri}/{key}" for key in elsewhere)]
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
                f" {array.document.uri}"
            )
