"""Which node owns a piece, by rendezvous hashing, and the requests that follow from that.

Each owner draws a number for each piece, and the best wins. So a node that comes or goes moves only
the pieces that it wins, and a cache twice as large wins twice as many.
"""

from cython import bint, cast, cfunc, declare, double, nogil
from cython.cimports.damacy.agent.arrays import Ints, Ints2, i64, new_ints, new_table, u64
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET
from cython.cimports.damacy.agent.chunks.pieces import PIECE_LENGTH, PIECE_OFFSET
from cython.cimports.damacy.agent.group.messages import (
    BYTES,
    MAX_ROWS,
    MAX_WANTED_BYTES,
    NAME,
    NOBODY,
    PIECE_BYTES,
    PIECE_START,
    START,
)
from cython.cimports.libc.math import INFINITY, log

_FIRST_FACTOR = declare(u64, 0xBF58476D1CE4E5B9)
_SECOND_FACTOR = declare(u64, 0x94D049BB133111EB)
_DRAWS = declare(i64, 1 << 52)  # that a float64 tells apart, with a half added


@cfunc
@nogil
def _mix(value: i64) -> i64:
    """The finaliser of SplitMix64."""
    bits: u64 = value
    bits = (bits ^ bits >> 30) * _FIRST_FACTOR
    bits = (bits ^ bits >> 27) * _SECOND_FACTOR
    return cast(i64, bits ^ bits >> 31)


def owners_of(ranges: Ints2, column: i64, keys: Ints, shares: Ints2):
    """A row of `shares` for each range, whose `column` has the offset of its piece.

    `keys` are by blob; a negative one has no owner.
    """
    owners: Ints = new_ints(len(ranges))
    seeds: Ints = new_ints(len(shares))
    equal: bint = True
    for owner in range(len(shares)):
        seeds[owner] = _mix(shares[owner, 0] + 1)
        equal &= shares[owner, 1] == shares[0, 1]
    for row in range(len(ranges)):
        blob, owners[row] = ranges[row, BLOB], NOBODY
        offset = ranges[row, column]
        if row > 0 and blob == ranges[row - 1, BLOB] and offset == ranges[row - 1, column]:
            owners[row] = owners[row - 1]
        elif keys[blob] >= 0:
            piece = _mix(_mix(keys[blob]) + offset)
            best: double = -INFINITY
            for owner in range(len(shares)):
                score: double = ((_mix(piece ^ seeds[owner]) & (_DRAWS - 1)) + 0.5) / _DRAWS
                if not equal:
                    score = log(score) / shares[owner, 1] if shares[owner, 1] else -INFINITY
                if score > best:
                    owners[row], best = owner, score
    return owners.base


def deal(ranges: Ints2, owners: Ints, count: i64):
    """The rows, ordered by owner, and the (owner, first, stop) of each request among those."""
    starts: Ints = new_ints(count + 2)
    for row in range(len(owners)):
        starts[owners[row] - NOBODY + 1] += 1
    for slot in range(1, len(starts)):
        starts[slot] += starts[slot - 1]
    order: Ints = new_ints(len(ranges))
    for row in range(len(owners)):
        order[starts[owners[row] - NOBODY]] = row
        starts[owners[row] - NOBODY] += 1

    requests: Ints2 = new_table(len(ranges), 3)
    last: i64 = -1
    wanted: i64 = 0
    for place in range(len(order)):
        row = order[place]
        wanted += ranges[row, LENGTH]
        if (
            last < 0
            or owners[row] != requests[last, 0]
            or wanted > MAX_WANTED_BYTES
            or place - requests[last, 1] == MAX_ROWS
        ):
            last, wanted = last + 1, ranges[row, LENGTH]
            requests[last, 0], requests[last, 1] = owners[row], place
        requests[last, 2] = place + 1
    return order.base, requests.base[: last + 1]


def request_table(ranges: Ints2, rows: Ints):
    """For these rows of a table of reads, or of plain ranges, each then its own piece.

    Also the blobs that it names, in order.
    """
    table: Ints2 = new_table(len(rows), 5)
    blobs: Ints = new_ints(len(rows))
    has_pieces: bint = ranges.shape[1] > PIECE_LENGTH
    count: i64 = 0
    for place in range(len(rows)):
        row = rows[place]
        if count == 0 or blobs[count - 1] != ranges[row, BLOB]:
            blobs[count] = ranges[row, BLOB]
            count += 1
        table[place, NAME], table[place, START] = count - 1, ranges[row, OFFSET]
        table[place, BYTES] = ranges[row, LENGTH]
        table[place, PIECE_START] = ranges[row, PIECE_OFFSET if has_pieces else OFFSET]
        table[place, PIECE_BYTES] = ranges[row, PIECE_LENGTH if has_pieces else LENGTH]
    return table.base, blobs.base[:count]
