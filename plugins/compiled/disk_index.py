"""The hash table that finds an object's bytes in the disk cache."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cast, cclass, cfunc, declare, final, pointer, void
from cython.cimports.damacy.agent.arrays import Ints, Ints2, i64, new_ints, new_table, prefetch
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.agent.chunks.pieces import GAP, PIECE_OFFSET
from cython.cimports.damacy.plugins.disk.tables import (
    CELL_BYTES,
    KEY,
    NO_ENTRY,
    SALT,
    DiskCheck,
    DiskEntry,
    DiskRecord,
    DiskSpan,
    DiskWrite,
)

from damacy.plugins.disk.tables import DISK_CHECK, DISK_ENTRY, DISK_SPAN, DISK_WRITE

if not cython.compiled:
    from .disk_sums import mask_of

_CELL_FACTOR = declare(i64, 0x5851F42D4C957F2D)
_FARTHEST = declare(i64, 1 << 60)
_PREFETCHED_LINKS = declare(i64, 2)


def unsound_checks(checks: DiskCheck[::1]):
    """A copy of those that have not passed. NumPy would give up the GIL to find them."""
    unsound: DiskCheck[::1] = np.empty(len(checks), DISK_CHECK)
    count: i64 = 0
    for row in range(len(checks)):
        if not checks[row].is_sound:
            unsound[count] = checks[row]
            count += 1
    return unsound.base[:count]


def take_in_gaps(keys: Ints2, reads: Ints2, lacking: Ints):
    """Make the gap between two lacking rows of a piece a part of the second.

    Storage sends it anyway. As a part of a row it is sure to land, and so can be kept.
    """
    for number in range(1, len(lacking)):
        read = ref(reads[lacking[number], 0])
        gap: i64 = read[GAP]
        follows: bint = lacking[number] == lacking[number - 1] + 1
        if follows and keys[read[BLOB], KEY] and read[OFFSET] - gap >= read[PIECE_OFFSET]:
            read[OFFSET], read[TARGET] = read[OFFSET] - gap, read[TARGET] - gap
            read[LENGTH], read[GAP] = read[LENGTH] + gap, 0


@cfunc
def _goes_on(first: pointer[DiskSpan], second: pointer[DiskSpan], reads: Ints2) -> bint:
    """Whether one read can fill both, and only the second's gap besides."""
    gap = second.offset - first.offset - first.length
    shift = reads[first.row, TARGET] - reads[first.row, OFFSET]
    return (
        second.entry == first.entry
        and second.row == first.last_row + 1
        and 0 <= gap <= reads[second.row, GAP]
        and reads[second.row, TARGET] - reads[second.row, OFFSET] == shift
    )


@final
@cclass
class DiskIndex:
    """Each bucket starts a chain of entries, the newest first. One of length 0 is forgotten.

    `keys` has a row for each blob, and `reads` is the table of a `Reads`.
    """

    entries: DiskEntry[::1]
    buckets: Ints  # an entry's number plus 1, or 0; so is its `next`
    segments: i64
    count = declare(i64, visibility="readonly")

    def __init__(self):
        self.entries, self.buckets = np.empty(1024, DISK_ENTRY), new_ints(1024)

    def add(self, segment: i64, records: DiskRecord[::1]):
        self.segments = max(self.segments, segment + 1)
        if self.count + len(records) > len(self.entries):
            self._make_room(len(records))
        for row in range(len(records)):
            new = ref(records[row])
            if 0 < new.length <= CELL_BYTES and 0 <= new.offset | new.position < _FARTHEST:
                self._insert(
                    DiskEntry(new.key, new.cell, new.offset, new.length, new.position, segment, 0)
                )

    def forget_segment(self, segment: i64):
        for number in range(self.count):
            if self.entries[number].segment == segment:
                self.entries[number].length = 0

    def forget(self, checks: DiskCheck[::1]):
        for row in range(len(checks)):
            number = checks[row].entry
            # It has another number if room was made meanwhile.
            if number < self.count and self.entries[number].position == checks[row].position:
                self.entries[number].length = 0

    def find(self, keys: Ints2, reads: Ints2, in_part: bint = False):
        """Where the rows lie that are here whole, or if `in_part`, all that is here of any row.

        Returns ranges by segment, their checks, the segments that the ranges count, and the rows
        that are not here whole.
        """
        spans: DiskSpan[::1] = self._spans(keys, reads)
        lacks: Ints = new_ints(len(reads))
        for number in range(len(spans)):
            lacks[spans[number].row] |= spans[number].entry == NO_ENTRY
        starts: Ints = new_ints(self.segments + 1)  # of each segment's ranges
        latest = ref(spans[0])
        for number in range(len(spans)):
            span = ref(spans[number])
            if lacks[span.row] and not in_part:
                span.entry = NO_ENTRY
            if span.entry != NO_ENTRY and _goes_on(latest, span, reads):
                latest.length = span.offset + span.length - latest.offset
                latest.last_row, span.entry = span.row, NO_ENTRY
            elif span.entry != NO_ENTRY:
                starts[self.entries[span.entry].segment + 1] += 1
                latest = span
        used = []
        blob_numbers: Ints = new_ints(self.segments)
        for segment in range(self.segments):
            blob_numbers[segment] = len(used)
            if starts[segment + 1]:
                used.append(segment)
            starts[segment + 1] += starts[segment]

        ranges: Ints2 = new_table(starts[self.segments], 4)
        checks: DiskCheck[::1] = np.empty(len(ranges), DISK_CHECK)
        for number in range(len(spans)):
            span = ref(spans[number])
            if span.entry == NO_ENTRY:
                continue
            entry = ref(self.entries[span.entry])
            at = starts[entry.segment]
            starts[entry.segment] += 1
            ranges[at, BLOB], ranges[at, LENGTH] = blob_numbers[entry.segment], span.length
            ranges[at, OFFSET] = entry.position + span.offset - entry.offset
            ranges[at, TARGET] = reads[span.row, TARGET] + span.offset - reads[span.row, OFFSET]
            mask = mask_of(keys[reads[span.row, BLOB], SALT], entry.offset)
            checks[at] = DiskCheck(
                entry.position, entry.length, mask, 0, span.row, span.last_row, span.entry
            )
        lacking: i64 = 0
        for row in range(len(reads)):
            if lacks[row]:
                lacks[lacking], lacking = row, lacking + 1
        return ranges.base, checks.base, used, lacks.base[:lacking]

    def writes(self, keys: Ints2, reads: Ints2, base: i64):
        """What is not here yet of rows that have landed at `base`."""
        spans: DiskSpan[::1] = self._spans(keys, reads)
        writes: DiskWrite[::1] = np.empty(len(spans), DISK_WRITE)
        count: i64 = 0
        for number in range(len(spans)):
            span = ref(spans[number])
            key, salt = keys[reads[span.row, BLOB], KEY], keys[reads[span.row, BLOB], SALT]
            if key and span.entry == NO_ENTRY:
                address = base + reads[span.row, TARGET] + span.offset - reads[span.row, OFFSET]
                writes[count] = DiskWrite(key, span.cell, span.offset, span.length, address, salt)
                count += 1
        return writes.base[:count]

    @cfunc
    def _spans(self, keys: Ints2, reads: Ints2) -> object:
        spans: DiskSpan[::1] = np.empty(2 * len(reads), DISK_SPAN)
        count: i64 = 0
        self._prefetch(keys, reads)
        for row in range(len(reads)):
            key = keys[reads[row, BLOB], KEY]
            offset: i64 = reads[row, OFFSET]
            stop = offset + reads[row, LENGTH]
            while offset < stop:
                if count == len(spans):
                    spans = np.resize(spans.base, 2 * count)
                cell = offset - (offset - reads[row, PIECE_OFFSET]) % CELL_BYTES
                length = min(stop, cell + CELL_BYTES) - offset
                spans[count] = DiskSpan(row, row, cell, offset, length, NO_ENTRY)
                if key:
                    self._shorten(key, ref(spans[count]))
                offset += spans[count].length
                count += 1
        return spans.base[:count]

    @cfunc
    def _prefetch(self, keys: Ints2, reads: Ints2) -> object:
        """Walk the first links of all rows' chains side by side, so that their misses overlap."""
        links: Ints = new_ints(len(reads))
        for row in range(len(reads)):
            key = keys[reads[row, BLOB], KEY]
            links[row] = self.buckets[self._bucket(key, reads[row, PIECE_OFFSET])]
        for _ in range(_PREFETCHED_LINKS if self.count else 0):
            for row in range(len(reads)):
                entry = ref(self.entries[max(links[row] - 1, 0)])
                prefetch(cast(i64, entry))
                links[row] = entry.next

    @cfunc
    def _shorten(self, key: i64, span: pointer[DiskSpan]) -> void:
        """End a span with the entry that has its first byte, or else before the next entry."""
        gap: i64 = span.length
        number: i64 = self.buckets[self._bucket(key, span.cell)] - 1
        while number >= 0:
            entry = ref(self.entries[number])
            if entry.key == key and entry.cell == span.cell and entry.length:
                if entry.offset > span.offset:
                    gap = min(gap, entry.offset - span.offset)
                elif span.offset < entry.offset + entry.length:
                    span.length = min(span.length, entry.offset + entry.length - span.offset)
                    span.entry = number
                    return
            number = entry.next - 1
        span.length = gap

    @cfunc
    def _make_room(self, more: i64) -> object:
        """Leave out what is forgotten, and grow if that is not enough."""
        old, count = self.entries, self.count
        wanted: i64 = more
        size: i64 = 1024
        for number in range(count):
            wanted += old[number].length > 0
        while size < wanted + wanted // 4:
            size *= 2
        self.entries, self.buckets, self.count = np.empty(size, DISK_ENTRY), new_ints(size), 0
        for number in range(count):
            if old[number].length:
                self._insert(old[number])

    @cfunc
    def _insert(self, entry: DiskEntry) -> void:
        bucket = self._bucket(entry.key, entry.cell)
        entry.next = self.buckets[bucket]
        self.entries[self.count] = entry
        self.count += 1
        self.buckets[bucket] = self.count

    @cfunc
    def _bucket(self, key: i64, cell: i64) -> i64:
        return (key + cell) * _CELL_FACTOR >> 31 & len(self.buckets) - 1
