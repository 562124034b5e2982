"""The chunks of a node, and their index, in memory that all its ranks map.

As in a rank's own cache, nothing is evicted, so an address stays good. A piece is used only once
its writer has said that it is whole. Its room is written again only when that writer has given it
up, or is dead.
"""

from __future__ import annotations

import functools
import hashlib
import os
import secrets
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints, Ints2, record
from damacy.agent.backend import Blob
from damacy.agent.cache import MIN_ROOM, CacheLookup
from damacy.agent.chunks.pieces import Blobs
from damacy.agent.group.compiled import NodeIndex
from damacy.agent.group.node.mapping import map_shared
from damacy.agent.group.node.meeting import SharedFiles
from damacy.agent.group.settings import NODE_SCHEME

SHARED_ENTRY = record("key", "key_rest", "offset", "length", "start", "state")
FILLED, ABANDONED, DISCARDED = range(-3, 0)  # a state above 0 is the life that writes the piece
UNPLACED = -1  # in place of a start

CLAIM_ALL, CLAIM_NONE = np.ones(1, np.int64), np.zeros(1, np.int64)
_COUNTER_BYTES = 64
_SPARE_ENTRIES = 1024  # two ranks that add a piece at the same instant spend two
_KEY_BYTES = 16
_NO_KEY = bytes(_KEY_BYTES)
_KEYS_KEPT = 1 << 16
_INDEX_CHECKSUM = attrgetter("index_checksum")
# A store of the program's own may have such a URI in several processes, with other contents.
_OWN_PREFIX, _OWN_TOKEN = "store://", secrets.token_hex(16)


class IndexLayout(NamedTuple):
    """Addresses in this process, then sizes."""

    counters: int
    buckets: int
    entries: int
    chunks: int
    bucket_count: int
    entry_count: int
    chunk_bytes: int


class NodeCache:
    """One life's view of it. `files.chunks` must have its final size, `nbytes`."""

    def __init__(self, files: SharedFiles, nbytes: int, life: int) -> None:
        self.region = map_shared(files.chunks, nbytes)
        self.life = life
        entries = nbytes // MIN_ROOM + _SPARE_ENTRIES
        buckets = 2 << entries.bit_length()
        entries_at = _COUNTER_BYTES + 8 * buckets
        table_bytes = entries_at + entries * SHARED_ENTRY.itemsize
        os.ftruncate(files.entries, table_bytes)  # every rank does, to the same size
        self._table = map_shared(files.entries, table_bytes)
        places = (self._table.address + at for at in (0, _COUNTER_BYTES, entries_at))
        layout = IndexLayout(*places, self.region.address, buckets, entries, nbytes)  # type: ignore[call-arg]
        self._index = NodeIndex(layout, life)

    def look_up(
        self, keys: Ints2, pieces: Ints2, may_claim: Ints, passed_over: Ints
    ) -> CacheLookup:
        """Whoever gets CLAIMED writes the piece, and then calls `release`."""
        return CacheLookup(*self._index.look_up(keys, pieces, may_claim, passed_over))

    def release(self, entries: Ints, state: int) -> None:
        """End this life's claims. What may still be written must be DISCARDED."""
        self._index.change(entries, self.life, state)

    def take_over(self, entries: Ints, state: int) -> Ints:
        """Claim those that are ABANDONED, or a dead life's. Returns their places in `entries`."""
        return self._index.change(entries, state, self.life)

    def discard(self, entries: Ints) -> None:
        """They are a MISS from now on. Their room is not used again: others may be reading it."""
        self.release(entries, DISCARDED)  # a rank may decode what it has read but not yet published
        self._index.change(entries, FILLED, DISCARDED)

    def await_writers(self, entries: Ints, timeout_s: float) -> Ints:
        """Wait until none of them is being written, or the time is up. Returns their states."""
        return self._index.await_writers(entries, int(timeout_s * 1e9))


class NodeKeys:
    """What the cache knows the blobs of one agent by."""

    def __init__(self, agent: Agent) -> None:
        self._key_of = functools.lru_cache(_KEYS_KEPT)(functools.partial(_key_of, agent))

    def of(self, source: Blobs) -> Ints2:
        """A row for each blob, the same on all ranks with the same server, version and index."""
        keys = map(self._key_of, source.blobs, map(_INDEX_CHECKSUM, source.contents))
        return np.frombuffer(bytearray().join(keys), np.int64).reshape(len(source.blobs), 2)


def can_be_shared(blob: Blob) -> bool:
    """A weak version could name two contents. An exported file is as near as its node's cache."""
    return not (blob.version.is_weak or blob.uri.startswith(f"{NODE_SCHEME}://"))


def _key_of(agent: Agent, blob: Blob, index_checksum: int) -> bytes:
    if not can_be_shared(blob):
        return _NO_KEY
    server, (tag, touched, inode, _) = agent.server_of(blob.uri), blob.version
    name = f"{server!a} {blob.uri!a} {blob.size} {str(tag)!a} {touched} {inode} {index_checksum}"
    if blob.uri.startswith(_OWN_PREFIX):
        name += f" {_OWN_TOKEN} {os.getpid()}"
    return hashlib.blake2b(name.encode(), digest_size=_KEY_BYTES).digest()
