"""What a store does: it says where the bytes of a key lie, and the agent reads them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from damacy.agent import Blob, TransferError
from damacy.agent.backend import Version
from damacy.agent.errors import BlobChanged
from damacy.agent.uris import uri_below

COPY_SCHEME = "store"  # of the blobs that only `Store.copy` can read
_COPY_PREFIX = f"{COPY_SCHEME}://"


class Location(NamedTuple):
    """A URI, with the `storage_options` that came with it."""

    uri: str
    options: Mapping[str, Any] = {}


class Extent(NamedTuple):
    """The bytes of one key: all of a file or an object, or a part of one."""

    blob: Blob
    offset: int
    length: int
    crc32: int = -1  # of all of them, if their store records it

    @classmethod
    def whole(cls, blob: Blob) -> Extent:
        return cls(blob, 0, blob.size)

    @classmethod
    def copied(cls, uri: str, length: int, version: Version) -> Extent:
        """For bytes that are no range of any file, such as inline or deflated ones."""
        return cls(Blob(_COPY_PREFIX + uri, length, version), 0, length)

    @classmethod
    def within(cls, uri: str, blob: Blob, offset: int, length: int) -> Extent | TransferError:
        """For the key at `uri`, which refers to a range of another file."""
        if 0 <= offset <= offset + length <= blob.size:
            return cls(blob, offset, length)
        return TransferError(
            f"{uri} refers to the bytes {offset} to {offset + length} of {blob.uri}, which has"
            f" {blob.size}; restore that file, or write the references again"
        )

    def as_blob(self, uri: str) -> Blob:
        """As if the key at `uri` were a file of its own."""
        return self.blob if self.blob.uri == uri else Blob(uri, self.length, self.blob.version)


Span = tuple[int, int]  # a start and a stop
Located = Extent | Exception | None  # None only for what is truly absent


class Store(ABC):
    """The keys under `root`, named by their whole URIs. Calls block, and are thread-safe."""

    root: str
    mover = ""  # what stats call `copy`
    copy_waits = True  # for storage or a codec; else its bytes are at hand
    shared: object = None  # while anyone keeps this, opening the store again is quick

    @abstractmethod
    def locate(self, uris: Sequence[str], again: bool = False) -> list[Located]:
        """With `again`, nothing is taken on trust from earlier lookups."""

    def locate_to_read(self, uris: Sequence[str], nbytes: int) -> list[Located]:
        """As `Backend.stat_to_read`."""
        return self.locate(uris)

    @abstractmethod
    def read(self, uri: str, span: slice) -> tuple[Extent, bytes] | None:
        """`content[span]` of a document or a shard, and where all of it lies. None if absent."""

    @abstractmethod
    def children(self, uri: str, limit: int) -> list[str]:
        """Up to `limit` folders directly under `uri`; at least those that lead to metadata."""

    def request_bytes(self, uri: str) -> int:
        """As `Backend.request_bytes`. It decides which chunks go to `locate_to_read`."""
        return 0

    def has_listings(self, uri: str) -> bool:
        return True

    def resolve(self, path: str) -> str:
        """The URI of the array or group that a user means by a path in the store."""
        return self.uri_of(path)

    def uri_of(self, key: str) -> str:
        return uri_below(self.root, key)

    def key_of(self, uri: str, root: str = "") -> str:
        """`root` is another name of its own."""
        key = uri[len(root or self.root) + 1 :]
        return unquote(key) if "%" in key and self.root.startswith("http") else key

    def server_of_copies(self) -> str:
        """As `Backend.server_of`, for what `copy` gives."""
        return ""

    def copy(self, blob: Blob, spans: Sequence[Span]) -> Sequence[bytes | memoryview]:
        """Ranges of the blob of an `Extent.copied`."""
        uri = copied_uri(blob)
        found = self.read(uri, slice(None))
        if not found or blob.has_changed(found[0].length, found[0].blob.version):
            raise changed(uri)
        return parts_of(found[1], spans)


def parts_of(content: bytes, spans: Sequence[Span]) -> list[memoryview]:
    return [memoryview(content)[start:stop] for start, stop in spans]


def is_copied(blob: Blob) -> bool:
    return blob.uri.startswith(_COPY_PREFIX)


def copied_uri(blob: Blob) -> str:
    return blob.uri.removeprefix(_COPY_PREFIX)


def changed(uri: str, remedy: str = "finish writing before reading starts") -> BlobChanged:
    return BlobChanged(f"cannot read {uri}: it changed while in use; {remedy}")
