"""Keeps pieces of blobs in one region, until it is full.

Nothing is ever evicted. Under shuffled reads any choice of what to keep gives the same hits, a
cache's share of the data, and LRU gives almost none over whole epochs. It also means that an
address, once handed out, stays good.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Ints, Ints2, record
from damacy.agent.backend import BLOB
from damacy.agent.compiled import CacheIndex
from damacy.agent.memory import Region

ROOM = 3  # a column of `pieces`, after BLOB, OFFSET and LENGTH
SKIPPED, MISS, HIT, CLAIMED, CLAIMED_BY_ANOTHER = range(5)

MIN_ROOM = 4096  # bounds the index to about 1% of the region
ALIGNMENT = 64
ENTRY = record("blob", "offset", "length", "start", "state")


class EntryState(IntEnum):
    WRITING = 0
    FILLED = 1
    ABANDONED = 2
    DISCARDED = 3


class CacheLookup(NamedTuple):
    """A row for each piece. Whoever gets CLAIMED writes the piece, and then calls `confirm`, or
    else `abandon`.
    """

    state: Ints
    address: Ints
    entry: Ints


def _with_each_blob_once(blobs: Sequence[Hashable], pieces: Ints2) -> Ints2:
    """An archive may be listed for each of its members, and must get one number."""
    first: dict[Hashable, int] = {}
    numbers = np.array([first.setdefault(blob, row) for row, blob in enumerate(blobs)], np.int64)
    pieces = pieces.copy()
    pieces[:, BLOB] = numbers[pieces[:, BLOB]]
    return pieces


class ChunkCache:
    def __init__(self, region: Region) -> None:
        self.region = region
        most = region.nbytes // MIN_ROOM
        self._entries = np.zeros(most, ENTRY)
        buckets = np.zeros(2 << most.bit_length(), np.int32)
        self._index = CacheIndex(self._entries, buckets, region.address, region.nbytes)
        self._numbers: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def look_up(self, blobs: Sequence[Hashable], pieces: Ints2) -> CacheLookup:
        """Each of `blobs` names one content. A piece with a ROOM of 0 is skipped."""
        with self._lock:
            known = [self._numbers.get(blob, -1) for blob in blobs]
            numbers, before = np.array(known, np.int64), self._index.used_blobs
            if -1 in known and len(set(blobs)) < len(blobs):
                pieces = _with_each_blob_once(blobs, pieces)
            found = CacheLookup(*self._index.look_up(numbers, pieces))
            if self._index.used_blobs > before:
                pairs = zip(blobs, numbers.tolist(), strict=True)
                self._numbers.update(pair for pair in pairs if pair[1] >= before)
        return found

    def peek(self, blobs: Sequence[Hashable], pieces: Ints2) -> CacheLookup:
        """As `look_up`, but what that would claim counts as CLAIMED_BY_ANOTHER."""
        with self._lock:
            numbers = np.array([self._numbers.get(blob, -1) for blob in blobs], np.int64)
            return CacheLookup(*self._index.peek(numbers, pieces))

    def is_being_written(self, found: CacheLookup) -> bool:
        """Whether any piece that another had claimed still is."""
        return self._index.is_being_written(found.state, found.entry)

    @property
    def free_bytes(self) -> int:
        """The longest piece that still fits."""
        free = (self.region.nbytes - self._index.used_bytes) // ALIGNMENT * ALIGNMENT
        return free if free >= MIN_ROOM else 0

    def confirm(self, found: CacheLookup, rows: range) -> tuple[int, int]:
        """The claimed pieces among these rows are written. Returns the hits, and the others."""
        return self._index.confirm(found.state, found.entry, rows.start, rows.stop)

    def abandon(self, found: CacheLookup) -> None:
        """Let others claim what was not confirmed. Nothing may still be writing it."""
        with self._lock:
            states, claimed = self._entries["state"], found.entry[found.state == CLAIMED]
            states[claimed[states[claimed] == EntryState.WRITING]] = EntryState.ABANDONED

    def discard(self, found: CacheLookup, rows: Sequence[int], state: int) -> None:
        """Those of these rows that were found in `state` are a MISS from now on.

        Their room is not used again, since others may still be reading it.
        """
        with self._lock:
            entries = [found.entry[row] for row in rows if found.state[row] == state]
            self._entries["state"][entries] = EntryState.DISCARDED
