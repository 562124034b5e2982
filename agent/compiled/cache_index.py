"""The hash table of a `Cache`."""

from cython import address as ref
from cython import bint, cclass, cfunc, declare, final, nogil, pointer, void
from cython.cimports.damacy.agent.arrays import (
    FEW_ROWS,
    Ints,
    Ints2,
    i32,
    i64,
    leave_gil_if,
    new_table,
    retake_gil,
    round_up,
)
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET
from cython.cimports.damacy.agent.cache import (
    ALIGNMENT,
    CLAIMED,
    CLAIMED_BY_ANOTHER,
    HIT,
    MIN_ROOM,
    MISS,
    ROOM,
    SKIPPED,
    Entry,
    EntryState,
)

_BLOB_FACTOR = declare(i64, 0x2545F4914F6CDD1D)
_HASH_FACTOR = declare(i64, 0x5851F42D4C957F2D)


@final
@cclass
class CacheIndex:
    """`numbers` has the cache's own number for each blob of a call, or -1 if it has none."""

    entries: Entry[::1]
    buckets: i32[::1]  # an entry's number plus 1, or 0
    address: i64
    nbytes: i64
    used_entries: i64
    used_bytes = declare(i64, visibility="readonly")
    used_blobs = declare(i64, visibility="readonly")

    def __init__(self, entries, buckets, address: i64, nbytes: i64):
        self.entries, self.buckets, self.address, self.nbytes = entries, buckets, address, nbytes

    def look_up(self, numbers: Ints, pieces: Ints2):
        """The columns of `Found`. A blob whose first piece is claimed gets its number."""
        found: Ints2 = new_table(3, len(pieces))
        left = leave_gil_if(len(pieces) >= FEW_ROWS)
        self._look_up(numbers, pieces, found)
        retake_gil(left)
        return found.base

    def peek(self, numbers: Ints, pieces: Ints2):
        found: Ints2 = new_table(3, len(pieces))
        state, address, entries = ref(found[0, 0]), ref(found[1, 0]), ref(found[2, 0])
        for row in range(len(pieces)):
            if pieces[row, ROOM] <= 0:
                continue
            blob = numbers[pieces[row, BLOB]]
            number = self.buckets[self._find_bucket(blob, pieces[row, OFFSET], pieces[row, LENGTH])]
            if number:
                old = ref(self.entries[number - 1])
                state[row] = HIT if old.state == EntryState.FILLED else CLAIMED_BY_ANOTHER
                if old.state == EntryState.DISCARDED:
                    state[row] = MISS
                address[row], entries[row] = self.address + old.start, number - 1
            else:
                state[row] = CLAIMED_BY_ANOTHER if self._fits(pieces[row, ROOM]) else MISS
        return found.base

    def is_being_written(self, state: Ints, entry: Ints):
        for row in range(len(state)):
            if state[row] != CLAIMED_BY_ANOTHER:
                continue
            if self.entries[entry[row]].state == EntryState.WRITING:
                return True
        return False

    def confirm(self, state: Ints, entry: Ints, first: i64, stop: i64):
        hits: i64 = 0
        others: i64 = 0
        for row in range(first, stop):
            hits += state[row] == HIT
            others += state[row] not in (SKIPPED, HIT)
            if state[row] == CLAIMED:
                self.entries[entry[row]].state = EntryState.FILLED
        return hits, others

    @cfunc
    @nogil
    def _look_up(self, numbers: Ints, pieces: Ints2, found: Ints2) -> void:
        state, address, entries = ref(found[0, 0]), ref(found[1, 0]), ref(found[2, 0])
        last_new: i64 = -1  # the row that took room last
        for row in range(len(pieces)):
            if pieces[row, ROOM] <= 0:
                continue
            state[row] = MISS
            named, offset, length = pieces[row, BLOB], pieces[row, OFFSET], pieces[row, LENGTH]
            blob = numbers[named] if numbers[named] >= 0 else self.used_blobs
            bucket = self._find_bucket(blob, offset, length)
            number = self.buckets[bucket]
            if number:
                old = ref(self.entries[number - 1])
                state[row], address[row], entries[row] = HIT, self.address + old.start, number - 1
                if old.state == EntryState.WRITING:
                    state[row] = CLAIMED_BY_ANOTHER
                elif old.state == EntryState.ABANDONED:
                    state[row], old.state = CLAIMED, EntryState.WRITING
                elif old.state == EntryState.DISCARDED:
                    state[row] = MISS
            elif self._fits(pieces[row, ROOM]):
                if last_new >= 0 and _continues(ref(pieces[last_new, 0]), ref(pieces[row, 0])):
                    self.used_bytes = address[last_new] - self.address + pieces[last_new, ROOM]
                new, last_new = ref(self.entries[self.used_entries]), row
                new.blob, new.offset, new.length, new.start = blob, offset, length, self.used_bytes
                state[row], entries[row] = CLAIMED, self.used_entries
                address[row] = self.address + new.start
                numbers[named], self.used_blobs = blob, max(self.used_blobs, blob + 1)
                self.used_entries += 1
                self.used_bytes = round_up(new.start + max(pieces[row, ROOM], MIN_ROOM), ALIGNMENT)
                self.buckets[bucket] = self.used_entries

    @cfunc
    @nogil
    def _fits(self, nbytes: i64) -> bint:
        return self.used_bytes + _room_for(nbytes) <= self.nbytes

    @cfunc
    @nogil
    def _find_bucket(self, blob: i64, offset: i64, length: i64) -> i64:
        """That of the piece, or the empty one where it belongs."""
        mask: i64 = len(self.buckets) - 1
        bucket = (blob * _BLOB_FACTOR + offset) * _HASH_FACTOR >> 29 & mask
        while self.buckets[bucket]:
            entry = ref(self.entries[self.buckets[bucket] - 1])
            if entry.blob == blob and entry.offset == offset and entry.length == length:
                break
            bucket = (bucket + 1) & mask
        return bucket


@cfunc
@nogil
def _continues(before: pointer[i64], piece: pointer[i64]) -> bint:
    """Neighbours in a blob stay neighbours, so that one request reads both."""
    is_next: bint = piece[BLOB] == before[BLOB] and piece[OFFSET] == before[OFFSET] + before[LENGTH]
    return is_next and before[ROOM] == before[LENGTH] and before[ROOM] >= MIN_ROOM


@cfunc
@nogil
def _room_for(nbytes: i64) -> i64:
    return round_up(max(nbytes, MIN_ROOM), ALIGNMENT)
