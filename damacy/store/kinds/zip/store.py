"""The store of a zip archive. A stored member is a range of it; a deflated one is copied."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from damacy.agent import Blob, TransferError
from damacy.agent.backend import Version
from damacy.agent.errors import BlobChanged
from damacy.errors import DamacyError, DecodeError
from damacy.store.cache import LruCache
from damacy.store.kinds.interface import Extent, Located, Span, Store, copied_uri, parts_of
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.tables import table_of
from damacy.store.kinds.zip.directory import ZipEntry
from damacy.store.kinds.zip.members import DEFLATED, ZipMembers, read_directory

_SHARDS_AT_ONCE = 8  # that are inflated; each may take a gigabyte


class Inflated:
    """A deflated member of which only parts are wanted, such as a shard."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.nbytes = len(content)


InflatedMembers = LruCache[tuple[Blob, ZipEntry], Inflated]


class ZipStore(Store):
    mover = "inflate"

    def __init__(self, files: PlainStore, blob: Blob, inflated: InflatedMembers) -> None:
        self.root = blob.uri
        self._files = files
        self._inflated = inflated
        self._members = self._open(blob)
        self._inflating = threading.Semaphore(_SHARDS_AT_ONCE)
        self._refreshing = threading.Lock()
        self._refreshed_at = 0.0

    def resolve(self, path: str) -> str:
        """`zip -r` puts all in a top folder, which a path may name or leave out."""
        folders = self._members.directory.folders
        top = folders.top()
        below_top = "/".join(filter(None, [top, path]))
        names_top = path in folders or (
            f"{path}/".startswith(f"{top}/") and below_top not in folders
        )
        return self.uri_of(path if path and names_top else below_top)

    def locate(self, uris: Sequence[str], again: bool = False) -> list[Located]:
        members = self._refresh() if again else self._members
        found: list[Located] = []
        for uri in uris:
            try:
                entry = members.find(self.key_of(uri))
                found.append(entry and _extent(members, entry, uri))
            except (DamacyError, TransferError) as error:
                found.append(error)
                if isinstance(error, TransferError):  # the others would fare no better
                    return found + [error] * (len(uris) - len(found))
        return found

    def read(self, uri: str, span: slice) -> tuple[Extent, bytes] | None:
        members = self._members
        try:
            found, is_doubted = self._read(members, uri, span)
            if not is_doubted or self._refresh() is members:
                return found
        except (BlobChanged, DecodeError):  # another archive looks like a damaged one
            if self._refresh() is members:
                raise
        return self._read(self._members, uri, span)[0]

    def server_of_copies(self) -> str:
        return self._files.agent.server_of(self.root)

    def copy(self, blob: Blob, spans: Sequence[Span]) -> Sequence[bytes | memoryview]:
        members, uri = self._members, copied_uri(blob)
        entry = members.find(self.key_of(uri))
        if spans == [(0, blob.size)] or not entry or _extent(members, entry, uri).blob != blob:
            return super().copy(blob, spans)
        return parts_of(self._kept(members, entry), spans)

    def children(self, uri: str, limit: int) -> list[str]:
        return self._members.directory.folders.children(self.key_of(uri), limit)

    def _kept(self, members: ZipMembers, entry: ZipEntry) -> bytes:
        def inflate(_: object) -> list[Inflated]:
            with self._inflating:
                return [Inflated(members.read_whole(entry))]

        return self._inflated.get_all([(members.blob, entry)], inflate)[0][0].content

    def _open(self, blob: Blob) -> ZipMembers:
        self.shared = directory = table_of(self._files, blob, read_directory)
        return ZipMembers(self._files, directory)

    def _refresh(self) -> ZipMembers:
        """Read the directory again if the archive may have changed, once for all who wait."""
        asked_at = time.monotonic()
        with self._refreshing:
            if self._refreshed_at <= asked_at:
                started, blob = time.monotonic(), self._files.current(self.root)
                if blob != self._members.blob or blob.version.is_weak:
                    self._members = self._open(blob)
                self._refreshed_at = started
            return self._members

    def _read(
        self, members: ZipMembers, uri: str, span: slice
    ) -> tuple[tuple[Extent, bytes] | None, bool]:
        """Also whether the bytes may be of another version. A whole member has its checksum."""
        entry = members.find(self.key_of(uri))
        if entry is None:
            return None, False
        extent, (start, stop, _) = _extent(members, entry, uri), span.indices(entry.nbytes)
        if stop - start == entry.nbytes:
            return (extent, members.read_whole(entry)), False
        if entry.method == DEFLATED:
            return (extent, self._kept(members, entry)[start:stop]), False
        seen, content = members.read_part(entry, start, stop)
        return (extent, content), members.blob.may_have_changed(seen.version)


def _extent(members: ZipMembers, entry: ZipEntry, uri: str) -> Extent:
    if entry.method == DEFLATED:
        # Each read checks its checksum, so that tells versions apart where times cannot.
        version = Version(f"{members.blob.version.tag} {entry.crc32}")
        return Extent.copied(uri, entry.nbytes, version)
    return Extent(members.blob, members.start_of(entry), entry.nbytes, entry.crc32)
