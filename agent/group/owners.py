"""Which rank owns a piece, by rendezvous hashing, and the requests that follow from that.

Each owner draws a number for each piece, and the best wins. So a rank that comes or goes moves only
the pieces that it wins, and a cache twice as large wins twice as many.
"""

from __future__ import annotations

import math

import numpy as np

from damacy.agent.backend import BLOB, LENGTH, OFFSET
from damacy.agent.compiled import Ints, Ints2, as_int, brief, inlined
from damacy.agent.group.messages import (
    BYTES,
    MAX_ROWS,
    MAX_WANTED_BYTES,
    NAME,
    PIECE_BYTES,
    PIECE_START,
    START,
)

NOBODY = -1


@inlined
def _mix(value: int) -> int:
    """The finaliser of SplitMix64."""
    bits = np.uint64(value)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return as_int(bits ^ bits >> np.uint64(31))


@brief
def owners_of(ranges: Ints2, pieces: Ints2, keys: Ints, shares: Ints2) -> Ints:
    """A row of `shares` for each range. `keys` are by blob; a negative one has no owner."""
    owners, seeds = np.full(len(ranges), NOBODY), np.empty(len(shares), np.int64)
    equal = True
    for owner in range(len(shares)):
        seeds[owner] = _mix(shares[owner, 0] + 1)
        equal &= shares[owner, 1] == shares[0, 1]
    for row in range(len(ranges)):
        blob = ranges[row, BLOB]
        if row and blob == ranges[row - 1, BLOB] and pieces[row, 0] == pieces[row - 1, 0]:
            owners[row] = owners[row - 1]
        elif keys[blob] >= 0:
            piece, best = _mix(_mix(keys[blob]) + pieces[row, 0]), -math.inf
            for owner in range(len(shares)):
                score = ((_mix(piece ^ seeds[owner]) & (1 << 52) - 1) + 0.5) / (1 << 52)
                if not equal:
                    score = math.log(score) / shares[owner, 1]
                if score > best:
                    owners[row], best = owner, score
    return owners


@brief
def deal(ranges: Ints2, owners: Ints, count: int) -> tuple[Ints, Ints2]:
    """The rows, ordered by owner, and the (owner, first, stop) of each request among those."""
    starts = np.zeros(count + 2, np.int64)
    for owner in owners:
        starts[owner - NOBODY + 1] += 1
    for slot in range(1, len(starts)):
        starts[slot] += starts[slot - 1]
    order = np.empty(len(ranges), np.int64)
    for row, owner in enumerate(owners):
        order[starts[owner - NOBODY]] = row
        starts[owner - NOBODY] += 1

    requests, last, wanted = np.empty((len(ranges), 3), np.int64), -1, 0
    for place in range(len(order)):
        row = as_int(order[place])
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
    return order, requests[: last + 1]


@brief
def request_table(ranges: Ints2, pieces: Ints2, rows: Ints) -> tuple[Ints2, Ints]:
    """For these rows. Also the blobs that it names, in order."""
    table, blobs, count = np.empty((len(rows), 5), np.int64), np.empty(len(rows), np.int64), 0
    for place, row in enumerate(rows):
        if not count or blobs[count - 1] != ranges[row, BLOB]:
            blobs[count] = ranges[row, BLOB]
            count += 1
        wanted = table[place]
        wanted[NAME], wanted[START] = count - 1, ranges[row, OFFSET]
        wanted[BYTES] = ranges[row, LENGTH]
        wanted[PIECE_START], wanted[PIECE_BYTES] = pieces[row, 0], pieces[row, 1]
    return table, blobs[:count]
