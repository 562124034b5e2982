"""The hash table of a `NodeCache`, which all ranks of a node change at once.

It has no lock. Each change that others can see is one atomic write, so a rank that is killed or
frozen between any two instructions leaves the table sound.
"""

from cython import NULL, bint, cast, cclass, cfunc, declare, final, nogil, pointer
from cython import address as ref
from cython.cimports.damacy.agent.arrays import (
    Ints,
    Ints2,
    fetch_and_add,
    i64,
    ints_at,
    new_ints,
    new_table,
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
)
from cython.cimports.damacy.agent.group.atomics import atomic_get, replace_if
from cython.cimports.damacy.agent.group.node.cache import (
    ABANDONED,
    DISCARDED,
    FILLED,
    UNPLACED,
    IndexLayout,
    SharedEntry,
)
from cython.cimports.posix.time import nanosleep, timespec

_OFFSET_FACTOR = declare(i64, 0x5851F42D4C957F2D)
_SPINS = declare(i64, 10_000)  # some microseconds
_FIRST_PAUSE_NS = declare(i64, 50_000)
_LAST_PAUSE_NS = declare(i64, 2_000_000)


@final
@cclass
class NodeIndex:
    """An entry is known by its number. Its `state` is its writer's life, while it has one."""

    layout: IndexLayout
    used_bytes: pointer[i64]
    used_entries: pointer[i64]
    buckets: pointer[i64]  # an entry's number plus 1, or 0
    entries: pointer[SharedEntry]
    life: i64

    def __init__(self, layout, life: i64):
        self.layout, self.life = layout._asdict(), life
        self.used_bytes, self.used_entries = ints_at(layout.counters), ints_at(layout.counters + 8)
        self.buckets = ints_at(layout.buckets)
        self.entries = cast(pointer[SharedEntry], ints_at(layout.entries))

    def look_up(self, keys: Ints2, pieces: Ints2, may_claim: Ints, passed_over: Ints):
        """The columns of a `CacheLookup`. `may_claim` has one flag for all rows, or one for each.

        A blob with a key of 0 is skipped. What the lives in `passed_over` write is a MISS.
        """
        found: Ints2 = new_table(3, len(pieces))
        for row in range(len(pieces)):
            piece = ref(pieces[row, 0])
            key = ref(keys[piece[BLOB], 0])
            if piece[ROOM] <= 0 or piece[LENGTH] <= 0 or not key[0]:
                continue
            claims: bint = may_claim[row if len(may_claim) > 1 else 0]
            number: i64 = 0
            after: i64 = -1
            if row and found[1, row - 1] and _continues(ref(pieces[row - 1, 0]), piece):
                after = found[1, row - 1] - self.layout.chunks + pieces[row - 1, LENGTH]
            state = self._find(key, piece, claims, after, ref(number))
            if state == CLAIMED_BY_ANOTHER:
                state = self._meet(ref(self.entries[number]), claims, passed_over)
            found[0, row] = state
            if state != MISS:
                found[1, row] = self.layout.chunks + self.entries[number].start
                found[2, row] = number
        return found.base

    def change(self, numbers: Ints, expected: i64, state: i64):
        """Give this state to the entries that have the expected one. Returns their places."""
        places: Ints = new_ints(len(numbers))
        count: i64 = 0
        for place in range(len(numbers)):
            if replace_if(ref(self.entries[numbers[place]].state), expected, state):
                places[count] = place
                count += 1
        return places.base[:count]

    def await_writers(self, numbers: Ints, timeout_ns: i64):
        """Until none of these entries has one, or the time is up. Returns their states."""
        states: Ints = new_ints(len(numbers))
        pause = timespec(0, _FIRST_PAUSE_NS)
        with nogil:
            for place in range(len(numbers)):
                state = ref(self.entries[numbers[place]].state)
                while atomic_get(state) > 0 and timeout_ns > 0:
                    nanosleep(ref(pause), NULL)
                    timeout_ns -= pause.tv_nsec
                    pause.tv_nsec = min(pause.tv_nsec + pause.tv_nsec // 4, _LAST_PAUSE_NS)
                states[place] = atomic_get(state)
        return states.base

    @cfunc
    @nogil
    def _find(
        self, key: pointer[i64], piece: pointer[i64], claims: bint, after: i64, number: pointer[i64]
    ) -> i64:
        """MISS; CLAIMED, for a new entry; or CLAIMED_BY_ANOTHER, for any that is there."""
        room = round_up(max(piece[LENGTH], MIN_ROOM), ALIGNMENT)
        bucket = (key[0] + piece[OFFSET]) * _OFFSET_FACTOR >> 24
        new: i64 = -1
        while True:  # there are more buckets than entries
            place = ref(self.buckets[bucket & (self.layout.bucket_count - 1)])
            if not atomic_get(place):
                if not claims or atomic_get(self.used_bytes) + room > self.layout.chunk_bytes:
                    return MISS
                new = fetch_and_add(self.used_entries, 1) if new < 0 else new
                if new >= self.layout.entry_count:
                    return MISS
                self.entries[new] = SharedEntry(
                    key[0], key[1], piece[OFFSET], piece[LENGTH], UNPLACED, self.life
                )
                # Room is taken afterwards, so that whoever loses this race wastes none.
                if replace_if(place, 0, new + 1):
                    number[0] = new
                    return self._place(ref(self.entries[new]), after)
            number[0] = atomic_get(place) - 1
            old = ref(self.entries[number[0]])
            is_same_blob: bint = old.key == key[0] and old.key_rest == key[1]
            if is_same_blob and old.offset == piece[OFFSET] and old.length == piece[LENGTH]:
                return CLAIMED_BY_ANOTHER
            bucket += 1

    @cfunc
    @nogil
    def _place(self, entry: pointer[SharedEntry], after: i64) -> i64:
        """`after` is where its neighbour in the blob ends, or -1."""
        while True:
            used = atomic_get(self.used_bytes)
            start = after if after > 0 and round_up(after, ALIGNMENT) == used else used
            stop = round_up(start + max(entry.length, MIN_ROOM), ALIGNMENT)
            if stop > self.layout.chunk_bytes:
                replace_if(ref(entry.state), self.life, DISCARDED)
                return MISS
            if replace_if(self.used_bytes, used, stop):
                replace_if(ref(entry.start), UNPLACED, start)
                return CLAIMED

    @cfunc
    @nogil
    def _meet(self, entry: pointer[SharedEntry], claims: bint, passed_over: Ints) -> i64:
        """What becomes of a piece that has an entry already."""
        spins: i64 = 0
        while atomic_get(ref(entry.start)) == UNPLACED:
            spins += 1
            if spins == _SPINS:
                return MISS
        state = atomic_get(ref(entry.state))
        if state == FILLED:
            return HIT
        if state == DISCARDED or (state == ABANDONED and not claims):
            return MISS
        if state == ABANDONED and replace_if(ref(entry.state), ABANDONED, self.life):
            return CLAIMED
        for place in range(len(passed_over)):
            if state == passed_over[place]:
                return MISS
        return CLAIMED_BY_ANOTHER


@cfunc
def _continues(before: pointer[i64], piece: pointer[i64]) -> bint:
    """Neighbours in a blob stay neighbours, so that one request reads both."""
    is_next: bint = piece[BLOB] == before[BLOB] and piece[OFFSET] == before[OFFSET] + before[LENGTH]
    return is_next and before[LENGTH] >= MIN_ROOM


def sort_shared(state: Ints):
    """Of a lookup: which rows need no read; the rows claimed, and those to wait for."""
    is_hit: Ints = new_ints(len(state))
    claimed: Ints = new_ints(len(state))
    awaited: Ints = new_ints(len(state))
    n_claimed: i64 = 0
    n_awaited: i64 = 0
    for row in range(len(state)):
        is_hit[row] = state[row] in (HIT, CLAIMED_BY_ANOTHER)
        claimed[n_claimed], awaited[n_awaited] = row, row
        n_claimed += state[row] == CLAIMED
        n_awaited += state[row] == CLAIMED_BY_ANOTHER
    return is_hit.base, claimed.base[:n_claimed], awaited.base[:n_awaited]


def count_hits(state: Ints):
    """And the pieces that were looked for in vain."""
    hits: i64 = 0
    others: i64 = 0
    for row in range(len(state)):
        hits += state[row] in (HIT, CLAIMED_BY_ANOTHER)
        others += state[row] in (MISS, CLAIMED)
    return hits, others
