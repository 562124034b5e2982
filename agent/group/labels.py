"""Names the files that peers may ask the cache for, and checks such names.

A label names one version of one blob: the digest of its collection's metadata, the collection's
URI, the key in it, the blob's server, size and version, and the checksum of the index that the
asking rank has for it. A collection is, say, an array.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from damacy.agent.backend import Blob
from damacy.agent.chunks.pieces import Collection, Content, Locate


class Label(NamedTuple):
    digest: str
    root: str
    key: str
    identity: str
    index_checksum: int

    @classmethod
    def parse(cls, text: str) -> Label | None:
        try:
            digest, root, key, identity, index_checksum = text.split("\0")
            return cls(digest, root, key, identity, int(index_checksum))
        except ValueError:
            return None

    @property
    def uri(self) -> str:
        return f"{self.root}/{self.key}"


def label_of(collection: Collection, blob: Blob, content: Content) -> str:
    key = collection.key or blob.uri[len(collection.uri) + 1 :]
    identity = identity_of(blob, collection.server, with_uri=bool(collection.key))
    return f"{collection.digest}\0{collection.uri}\0{key}\0{identity}\0{content.index_checksum}"


def identity_of(blob: Blob, server: str, with_uri: bool) -> str:
    """Without the inode, which each mount may number in its own way."""
    identity = f"{server!a} {blob.size} {blob.version.tag!r} {blob.version.touched}"
    return f"{identity} {blob.uri}" if with_uri else identity


class DeclaredCollections:
    """Collections that this rank reads itself, and all under `prefixes`. Only `keys` in those."""

    def __init__(self, prefixes: Sequence[str], keys: re.Pattern[str]) -> None:
        self._prefixes = tuple(f"{prefix.rstrip('/')}/" for prefix in prefixes)
        self._keys = keys
        self._digests: dict[str, str | None] = {}  # None until this rank has seen the metadata
        self.locators: dict[str, Locate] = {}  # by URI
        self._changed = threading.Condition()
        self.settled_at = float("inf")  # until then, ranks are still opening their first ones

    def add(self, uris: Iterable[str]) -> None:
        with self._changed:
            self._digests = dict.fromkeys(uris) | self._digests
            self._changed.notify_all()

    def add_opened(self, collection: Collection) -> bool:
        """Whether that is news."""
        if collection.locate:
            self.locators[collection.uri] = collection.locate
        if self._digests.get(collection.uri) == collection.digest:
            return False
        with self._changed:
            self._digests[collection.uri] = collection.digest
            self._changed.notify_all()
        return True

    def allows(self, label: Label, patience_s: float) -> bool:
        if not self._keys.fullmatch(label.key):
            return False
        if f"{label.root}/".startswith(self._prefixes) and _stays_inside(label.root):
            return True
        with self._changed:
            left = min(self.settled_at - time.monotonic(), patience_s)
            return self._changed.wait_for(lambda: label.root in self._digests, max(left, 0))

    def disagrees(self, label: Label) -> bool:
        return self._digests.get(label.root) not in (None, label.digest)


def _stays_inside(uri: str) -> bool:
    """A server may unescape a path, and take a backslash for a slash."""
    return ".." not in re.split(r"[/\\?#;\s]", unquote(unquote(uri)))
