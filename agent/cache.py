"""Keeps pieces of blobs in one region, until it is full.

Nothing is ever evicted. Under shuffled reads any choice of what to keep gives the same hits, a
cache's share of the data, and LRU gives almost none over whole epochs. It also means that an
address, once handed out, stays good.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from damacy.agent.backend import BLOB, LENGTH, OFFSET
from damacy.agent.compiled import Ints, Ints2, Sized, brief, helper, record, round_up, rows_of
from damacy.agent.memory import Region

ROOM = 3  # a column of `pieces`, after BLOB, OFFSET and LENGTH
SKIPPED, MISS, HIT, CLAIMED, CLAIMED_BY_ANOTHER = range(5)

_MIN_ROOM = 4096  # bounds the index to about 1% of the region
_ALIGNMENT = 64
_ENTRY = record("blob", "offset", "length", "start", "state")
_WRITING, _FILLED, _ABANDONED, _DISCARDED = range(4)
_ENTRIES, _BYTES, _BLOBS = range(3)  # in use


class _Index(NamedTuple):
    entries: Annotated[Any, rows_of(_ENTRY)]
    buckets: Annotated[NDArray[np.int32], numba.int32[::1]]  # an entry's number plus 1, or 0
    used: Ints
    address: int
    nbytes: int


class Found(NamedTuple):
    """A row for each piece. Whoever gets CLAIMED writes the piece, and then calls `confirm`, or
    else `abandon`.
    """

    state: Ints
    address: Ints
    entry: Ints


class Cache:
    def __init__(self, region: Region) -> None:
        self.region = region
        most = region.nbytes // _MIN_ROOM
        entries, buckets = np.zeros(most, _ENTRY), np.zeros(2 << most.bit_length(), np.int32)
        self._index = _Index(entries, buckets, np.zeros(3, np.int64), region.address, region.nbytes)
        self._numbers: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def look_up(self, blobs: Sequence[Hashable], pieces: Ints2) -> Found:
        """Each of `blobs` names one content. A piece with a ROOM of 0 is skipped."""
        with self._lock:
            known = [self._numbers.get(blob, -1) for blob in blobs]
            numbers, before = np.array(known, np.int64), self._index.used[_BLOBS]
            found = Found(*_look_up.for_rows(len(pieces))(self._index, numbers, pieces))
            if self._index.used[_BLOBS] > before:
                pairs = zip(blobs, numbers.tolist(), strict=True)
                self._numbers.update(pair for pair in pairs if pair[1] >= before)
        return found

    def peek(self, blobs: Sequence[Hashable], pieces: Ints2) -> Found:
        """As `look_up`, but what that would claim counts as CLAIMED_BY_ANOTHER."""
        with self._lock:
            numbers = np.array([self._numbers.get(blob, -1) for blob in blobs], np.int64)
            return Found(*_peek(self._index, numbers, pieces))

    def is_being_written(self, found: Found) -> bool:
        """Whether any piece that another had claimed still is."""
        return _is_being_written(self._index, found)

    @property
    def free_bytes(self) -> int:
        """The longest piece that still fits."""
        free = (self.region.nbytes - int(self._index.used[_BYTES])) // _ALIGNMENT * _ALIGNMENT
        return free if free >= _MIN_ROOM else 0

    def confirm(self, found: Found, rows: range) -> tuple[int, int]:
        """The claimed pieces among these rows are written. Returns the hits, and the others."""
        return _confirm(self._index, found, rows.start, rows.stop)

    def abandon(self, found: Found) -> None:
        """Let others claim what was not confirmed. Nothing may still be writing it."""
        with self._lock:
            states, claimed = self._index.entries["state"], found.entry[found.state == CLAIMED]
            states[claimed[states[claimed] == _WRITING]] = _ABANDONED

    def discard(self, found: Found, rows: Sequence[int], state: int) -> None:
        """Those of these rows that were found in `state` are a MISS from now on.

        Their room is not used again, since others may still be reading it.
        """
        with self._lock:
            entries = [found.entry[row] for row in rows if found.state[row] == state]
            self._index.entries["state"][entries] = _DISCARDED


@helper
def _find_bucket(index: _Index, blob: int, offset: int, length: int) -> int:
    """That of the piece, or the empty one where it belongs."""
    mask = len(index.buckets) - 1
    bucket = (blob * 0x2545F4914F6CDD1D + offset) * 0x5851F42D4C957F2D >> 29 & mask
    while index.buckets[bucket]:
        entry = index.entries[index.buckets[bucket] - 1]
        if entry.blob == blob and entry.offset == offset and entry.length == length:
            break
        bucket = (bucket + 1) & mask
    return bucket


@Sized
def _look_up(index: _Index, numbers: Ints, pieces: Ints2) -> tuple[Ints, Ints, Ints]:
    found = np.zeros((3, len(pieces)), np.int64)
    state, address, entries = found[0], found[1], found[2]
    used = index.used
    for row, piece in enumerate(pieces):
        if piece[ROOM] <= 0:
            continue
        state[row] = MISS
        blob = numbers[piece[BLOB]] if numbers[piece[BLOB]] >= 0 else used[_BLOBS]
        bucket = _find_bucket(index, blob, piece[OFFSET], piece[LENGTH])
        room = round_up(max(piece[ROOM], _MIN_ROOM), _ALIGNMENT)
        number = index.buckets[bucket]
        if number:
            old = index.entries[number - 1]
            state[row], address[row], entries[row] = HIT, index.address + old.start, number - 1
            if old.state == _WRITING:
                state[row] = CLAIMED_BY_ANOTHER
            elif old.state == _ABANDONED:
                state[row], old.state = CLAIMED, _WRITING
            elif old.state == _DISCARDED:
                state[row] = MISS
        elif used[_BYTES] + room <= index.nbytes:
            new = index.entries[used[_ENTRIES]]
            new.blob, new.offset, new.length = blob, piece[OFFSET], piece[LENGTH]
            new.start = used[_BYTES]
            state[row], address[row], entries[row] = (
                CLAIMED,
                index.address + new.start,
                used[_ENTRIES],
            )
            numbers[piece[BLOB]], used[_BLOBS] = blob, max(used[_BLOBS], blob + 1)
            used[_ENTRIES] += 1
            used[_BYTES] += room
            index.buckets[bucket] = used[_ENTRIES]
    return state, address, entries


@brief
def _peek(index: _Index, numbers: Ints, pieces: Ints2) -> tuple[Ints, Ints, Ints]:
    found = np.zeros((3, len(pieces)), np.int64)
    state, address, entries = found[0], found[1], found[2]
    for row, piece in enumerate(pieces):
        if piece[ROOM] <= 0:
            continue
        bucket = _find_bucket(index, numbers[piece[BLOB]], piece[OFFSET], piece[LENGTH])
        room = round_up(max(piece[ROOM], _MIN_ROOM), _ALIGNMENT)
        number = index.buckets[bucket]
        if number:
            old = index.entries[number - 1]
            state[row] = HIT if old.state == _FILLED else CLAIMED_BY_ANOTHER
            if old.state == _DISCARDED:
                state[row] = MISS
            address[row], entries[row] = index.address + old.start, number - 1
        else:
            state[row] = CLAIMED_BY_ANOTHER if index.used[_BYTES] + room <= index.nbytes else MISS
    return state, address, entries


@brief
def _is_being_written(index: _Index, found: Found) -> bool:
    for row in range(len(found.state)):
        if found.state[row] != CLAIMED_BY_ANOTHER:
            continue
        if index.entries[found.entry[row]].state == _WRITING:
            return True
    return False


@brief
def _confirm(index: _Index, found: Found, first: int, stop: int) -> tuple[int, int]:
    hits = others = 0
    for row in range(first, stop):
        hits += found.state[row] == HIT
        others += found.state[row] not in (SKIPPED, HIT)
        if found.state[row] == CLAIMED:
            index.entries[found.entry[row]].state = _FILLED
    return hits, others
