"""Finds where the data of a member starts, and reads it."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from damacy.agent import Blob
from damacy.errors import BudgetExceeded, DecodeError
from damacy.formats.codecs.deflate import inflate
from damacy.formats.limits import MAX_INTERMEDIATE_BYTES, MAX_METADATA_BYTES
from damacy.formats.metadata import Compression
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.tables import DOCUMENT_NAMES
from damacy.store.kinds.zip.directory import ZipDirectory, ZipEntry, damaged, member_name

STORED, DEFLATED = 0, 8
_OTHER_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "zstd", 95: "xz", 98: "PPMd"}
_ENCRYPTED, _HAS_DESCRIPTOR = 1 << 0, 1 << 3  # flags
_HEADER = struct.Struct("<4s22xHH")  # the lengths of its name and its extra field
_HEADER_MARK = b"PK\3\4"
_DESCRIPTOR_BYTES = 12, 16, 20, 24
_SMALL_ARCHIVE_BYTES = 1 << 20  # about what one request costs
_MAX_INFLATION = 1032  # that deflate can reach


class ZipMembers:
    """Of one version of an archive."""

    def __init__(self, files: PlainStore, directory: ZipDirectory) -> None:
        self.directory = directory
        self.blob = directory.blob
        self._files = files
        # A local header's extra field may differ from the directory's. Members that leave the same
        # room for it have the same length there, so one request serves them all.
        self._extra_bytes: dict[tuple[int, int, int], int] = {}

    def find(self, name: str) -> ZipEntry | None:
        """Raises for one that cannot be read."""
        entry = self.directory.find(name)
        if entry is None:
            return None
        member = f"{name} in the zip archive {self.blob.uri}"
        if entry.flags & _ENCRYPTED:
            raise DecodeError(f"{member} is encrypted; unpack it with its password")
        if entry.method not in (STORED, DEFLATED):
            method = _OTHER_METHODS.get(entry.method, f"method {entry.method}")
            raise DecodeError(f"{member} is compressed with {method}; pack it again with `zip -0`")
        most = entry.stored_bytes * (_MAX_INFLATION if entry.method == DEFLATED else 1)
        if entry.nbytes > most or (entry.method == STORED and entry.nbytes < most):
            raise damaged(self.blob.uri, f"the two sizes of {name} do not fit each other")
        limit = MAX_METADATA_BYTES if name.endswith(DOCUMENT_NAMES) else MAX_INTERMEDIATE_BYTES
        if entry.method == DEFLATED and entry.nbytes > limit:
            raise BudgetExceeded(
                f"{member} inflates to {entry.nbytes} bytes, over the limit of {limit}; pack it"
                " again with `zip -0`"
            )
        return entry

    def start_of(self, entry: ZipEntry) -> int:
        after_name = entry.header + _HEADER.size + entry.name_bytes
        room = self.directory.end_of(entry) - after_name - entry.stored_bytes
        kind = room, entry.flags, entry.extra_bytes
        if entry.is_repeated or (extra := self._extra_bytes.get(kind)) is None:
            extra = self._read_extra_bytes(entry, room)
            if room - extra in (_DESCRIPTOR_BYTES if entry.flags & _HAS_DESCRIPTOR else (0,)):
                self._extra_bytes[kind] = extra
        return after_name + extra

    def read_part(self, entry: ZipEntry, start: int, stop: int) -> tuple[Blob, bytes]:
        """Of its stored bytes. Also gives the archive as it was seen."""
        if start >= stop:
            return self.blob, b""
        first = self.start_of(entry)
        return self._files.read_range(self.blob, first + start, first + stop)

    def read_whole(self, entry: ZipEntry) -> bytes:
        content = self.read_part(entry, 0, entry.stored_bytes)[1]
        if entry.method == DEFLATED:
            content = self._inflate(entry, content)
        if len(content) != entry.nbytes:
            raise damaged(self.blob.uri, f"{entry.name} does not have the size that it declares")
        if zlib.crc32(content) != entry.crc32:
            raise damaged(self.blob.uri, f"{entry.name} does not match its checksum")
        return content

    def _inflate(self, entry: ZipEntry, stored: bytes) -> bytes:
        out = np.empty(entry.nbytes, np.uint8)
        try:
            filled = inflate(np.frombuffer(stored, np.uint8), out, Compression.NONE)
        except ValueError:
            problem = f"{entry.name} does not inflate to the {entry.nbytes} bytes that it declares"
            raise damaged(self.blob.uri, problem) from None
        return out.data[:filled].tobytes()

    def _read_extra_bytes(self, entry: ZipEntry, room: int) -> int:
        stop = entry.header + _HEADER.size + entry.name_bytes
        header = self._files.read_range(self.blob, entry.header, stop)[1] if room >= 0 else b""
        if (extra := _extra_bytes_in(header, entry, self.blob.uri)) > room:
            raise damaged(self.blob.uri, f"{entry.name} runs into the next member")
        return extra


def read_directory(files: PlainStore, blob: Blob) -> ZipDirectory:
    """A directory has no checksum, and a damaged name in it would make a chunk read as fill.

    It is a large share only of a small archive. There, each name is compared with its other copy.
    """
    directory = ZipDirectory(files, blob)
    if blob.size <= _SMALL_ARCHIVE_BYTES:
        content = files.read_range(blob, 0, blob.size)[1]
        for entry in directory.entries():
            header = content[entry.header : entry.header + _HEADER.size + entry.name_bytes]
            _extra_bytes_in(header, entry, blob.uri)
    return directory


def _extra_bytes_in(header: bytes, entry: ZipEntry, uri: str) -> int:
    """`header` is the local one, up to the end of its name."""
    if len(header) >= _HEADER.size:
        mark, name_bytes, extra = _HEADER.unpack_from(header)
        found = mark, name_bytes, member_name(header[_HEADER.size :])
        if found == (_HEADER_MARK, entry.name_bytes, entry.name):
            return int(extra)
    raise damaged(uri, f"{entry.name} is not where its directory says")
