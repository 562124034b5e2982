"""The directory at the end of a zip archive, as PKWARE's APPNOTE.TXT defines it.

`zipfile` would make an object for each member: ten seconds and 600 MB for a million.
"""

from __future__ import annotations

import bisect
import os
import struct
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from damacy.agent import Blob
from damacy.errors import BudgetExceeded, DecodeError
from damacy.formats.limits import MAX_STORE_INDEX_BYTES, MAX_STORE_KEYS
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.tables import DOCUMENT_NAMES, Folders, SortedIntegers

# Each starts with its signature.
_END = struct.Struct("<4sH4xHIIH")  # disk, members, directory's size and offset, comment's length
_LOCATOR = struct.Struct("<4s12xI")  # of the Zip64 end: the number of disks
_END_64 = struct.Struct("<4s28xQQQ")  # members, directory's size and offset
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_ENTRY_LENGTHS = struct.Struct("<4s24xHHH8xI")  # of name, extra field and comment; then the offset
_END_MARK, _LOCATOR_MARK, _END_64_MARK, _ENTRY_MARK = b"PK\5\6", b"PK\6\7", b"PK\6\6", b"PK\1\2"
_TAIL_BYTES = _END_64.size + _LOCATOR.size + _END.size + 0xFFFF
_IN_ZIP64, _ZIP64_FIELD = 0xFFFF_FFFF, 1


class ZipEntry(NamedTuple):
    """A member, as the directory describes it."""

    name: str
    flags: int
    method: int
    crc32: int
    stored_bytes: int
    nbytes: int  # once inflated
    header: int  # the offset of its local header
    name_bytes: int
    extra_bytes: int
    is_repeated: bool = False  # earlier members have the same name


class ZipDirectory:
    """Of one version of an archive. Entries stay as they are stored, until one is asked for."""

    def __init__(self, files: PlainStore, blob: Blob) -> None:
        self.blob = blob
        self.folders = Folders()
        count, self._start, nbytes, self._prefix_bytes = _read_end(files, blob)
        self._entries = bytearray()
        for piece in files.pieces(blob, self._start, self._start + nbytes):
            self._entries += piece
        self._above = ""  # what all names start with after `zip -r a.zip ../a.zarr`
        self._starts, hashes, headers = array("q"), array("q"), array("q")
        try:
            self._scan(hashes, headers)
        except (struct.error, OverflowError):
            raise damaged(blob.uri, "an entry of its directory is cut short or invalid") from None
        if (len(self._starts) - count) % 0x10000:  # writers without Zip64 let the count wrap around
            raise damaged(blob.uri, f"its directory has {len(self._starts)} of {count} entries")
        self._by_hash = SortedIntegers(hashes)
        self._headers = np.sort(np.asarray(headers, np.int64)).data

    def find(self, name: str) -> ZipEntry | None:
        """zarr-python writes some names again, and the last counts."""
        found, name = None, self._above + name
        for row in reversed(self._by_hash.rows_of(hash(name))):
            if (entry := self._entry_at(self._starts[row])).name == name:
                if found:
                    return found._replace(is_repeated=True)
                found = entry
        return found

    def entries(self) -> Iterator[ZipEntry]:
        return map(self._entry_at, self._starts)

    def end_of(self, entry: ZipEntry) -> int:
        """Where the next member starts, or else the directory."""
        after = bisect.bisect_right(self._headers, entry.header - self._prefix_bytes)
        if after == len(self._headers):
            return self._start
        return min(self._headers[after] + self._prefix_bytes, self._start)

    def _scan(self, hashes: array[int], headers: array[int]) -> None:
        entries, start, documents = self._entries, 0, []
        while start < len(entries):
            mark, name_bytes, extra, comment, header = _ENTRY_LENGTHS.unpack_from(entries, start)
            if mark != _ENTRY_MARK or len(hashes) == MAX_STORE_KEYS:
                raise struct.error
            if header == _IN_ZIP64:
                header = self._entry_at(start).header - self._prefix_bytes
            self._starts.append(start)
            start += _ENTRY.size
            name = member_name(entries[start : start + name_bytes])
            if name.endswith(DOCUMENT_NAMES):
                documents.append(name)
            hashes.append(hash(name))
            headers.append(header)
            start += name_bytes + extra + comment
        if start != len(entries):
            raise struct.error
        shared = os.path.commonprefix(documents)  # noqa: RUF071
        while shared.startswith("../", len(self._above)):
            self._above += "../"
        for name in documents:
            self.folders.add(name.removeprefix(self._above))

    def _entry_at(self, start: int) -> ZipEntry:
        fields = _ENTRY.unpack_from(self._entries, start)
        _, flags, method, crc32, stored, nbytes, name_bytes, extra_bytes, _, header = fields
        extra = start + _ENTRY.size + name_bytes
        name = member_name(self._entries[extra - name_bytes : extra])
        if _IN_ZIP64 in (nbytes, stored, header):
            wide = _zip64_values(self._entries[extra : extra + extra_bytes])
            nbytes, stored, header = (
                wide.pop(0) if each == _IN_ZIP64 and wide else each
                for each in (nbytes, stored, header)
            )
        header += self._prefix_bytes
        return ZipEntry(name, flags, method, crc32, stored, nbytes, header, name_bytes, extra_bytes)


def member_name(stored: bytes | bytearray) -> str:
    """As a key. Windows' tools write backslashes, and Info-ZIP writes UTF-8 without saying so."""
    try:
        name = stored.decode()
    except UnicodeDecodeError:
        name = stored.decode("cp437")
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def damaged(uri: str, problem: str) -> DecodeError:
    return DecodeError(f"the zip archive {uri} is damaged: {problem}; copy or write it again")


def _zip64_values(extra: bytearray) -> list[int]:
    start = 0
    while start + 4 <= len(extra):
        kind, nbytes = struct.unpack_from("<HH", extra, start)
        if kind == _ZIP64_FIELD:
            count = min(nbytes, len(extra) - start - 4) // 8
            return list(struct.unpack_from(f"<{count}Q", extra, start + 4))
        start += 4 + nbytes
    return []


def _read_end(files: PlainStore, blob: Blob) -> tuple[int, int, int, int]:
    """The number of members, the directory's start and size, and the bytes before the archive."""
    uri, first = blob.uri, max(blob.size - _TAIL_BYTES, 0)
    tail = files.read_range(blob, first, blob.size)[1] if blob.size else b""
    end = _find_end(tail)
    if end < 0:
        raise DecodeError(
            f"{uri} is cut short, or is no zip archive: it has no directory at its end. Finish the"
            " download, or close the ZipStore that writes it"
        )
    _, disk, count, nbytes, offset, _ = _END.unpack_from(tail, end)
    locator = end - _LOCATOR.size
    if locator >= _END_64.size and tail.startswith(_LOCATOR_MARK, locator):
        end, disk = locator - _END_64.size, _LOCATOR.unpack_from(tail, locator)[1] > 1
        mark, count, nbytes, offset = _END_64.unpack_from(tail, end)
        if mark != _END_64_MARK:
            raise damaged(uri, "its Zip64 record is missing")
    if disk:
        raise DecodeError(f"{uri} is one part of a split archive; join them with `zip -s 0`")
    if count > MAX_STORE_KEYS or nbytes > MAX_STORE_INDEX_BYTES:
        raise BudgetExceeded(
            f"{uri} has {count} members in a directory of {nbytes} bytes, and the limits are"
            f" {MAX_STORE_KEYS} and {MAX_STORE_INDEX_BYTES}; use shards, or several archives"
        )
    start = first + end - nbytes
    if start < offset:
        raise damaged(uri, "bytes are missing before its directory")
    return count, start, nbytes, start - offset


def _find_end(tail: bytes) -> int:
    """Only its comment and padding follow it. The signature may be in a member or the comment."""
    start = tail.rfind(_END_MARK, 0, max(len(tail) - _END.size + len(_END_MARK), 0))
    filled = len(tail.rstrip(b"\0\r\n"))
    while start >= 0:
        if filled <= start + _END.size + _END.unpack_from(tail, start)[-1] <= len(tail):
            break
        start = tail.rfind(_END_MARK, 0, start)
    return start
