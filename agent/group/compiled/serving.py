"""An owner's loops, over the table of a request that it has received."""

from cython import bint, cast, declare, nogil
from cython.cimports.damacy.agent.arrays import Ints, Ints2, call_c, i64, new_ints, new_table, u32
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from cython.cimports.damacy.agent.cache import HIT, ROOM
from cython.cimports.damacy.agent.group.messages import (
    ADDRESS,
    BYTES,
    CHECKSUM,
    MAX_WANTED_BYTES,
    NAME,
    PIECE_BYTES,
    PIECE_START,
    START,
)

_TOO_LARGE = declare(i64, 1 << 60)


def is_sound_request(table: Ints2, names: i64):
    total: i64 = 0
    for row in range(len(table)):
        for column in range(table.shape[1]):
            if not 0 <= table[row, column] < _TOO_LARGE:
                return False
        nbytes = table[row, BYTES]
        total += nbytes
        if table[row, NAME] >= names or nbytes == 0 or total > MAX_WANTED_BYTES:
            return False
        if not 0 <= table[row, START] - table[row, PIECE_START] <= table[row, PIECE_BYTES] - nbytes:
            return False
    return 0 < names <= len(table)


def wanted_pieces(wanted: Ints2, sizes: Ints):
    """For `NodeCache.look_up`. A piece that passes the end of its blob gets no room."""
    pieces: Ints2 = new_table(len(wanted), 4)
    for row in range(len(wanted)):
        name, start, nbytes = wanted[row, NAME], wanted[row, PIECE_START], wanted[row, PIECE_BYTES]
        pieces[row, BLOB], pieces[row, OFFSET], pieces[row, LENGTH] = name, start, nbytes
        pieces[row, ROOM] = nbytes if start + nbytes <= sizes[name] else 0
    return pieces.base


def held_addresses(wanted: Ints2, found):
    """Of each range, or 0; and whether any is 0."""
    state: Ints = found.state
    address: Ints = found.address
    addresses: Ints = new_ints(len(wanted))
    lacks_some: bint = False
    for row in range(len(wanted)):
        if state[row] == HIT:
            addresses[row] = address[row] + wanted[row, START] - wanted[row, PIECE_START]
        lacks_some |= state[row] != HIT
    return addresses.base, lacks_some


def reads_end_to_end(wanted: Ints2):
    """The reads, and their total length."""
    reads: Ints2 = new_table(len(wanted), 4)
    total: i64 = 0
    for row in range(len(wanted)):
        reads[row, BLOB], reads[row, OFFSET] = wanted[row, NAME], wanted[row, START]
        reads[row, LENGTH], reads[row, TARGET] = wanted[row, BYTES], total
        total += wanted[row, BYTES]
    return reads.base, total


def shift_reads(reads: Ints2, start: i64, base: i64):
    """Move their targets to `start` of the region at `base`. Returns their addresses."""
    addresses: Ints = new_ints(len(reads))
    for row in range(len(reads)):
        reads[row, TARGET] += start
        addresses[row] = base + reads[row, TARGET]
    return addresses.base


def summed_places(wanted: Ints2, addresses: Ints, crc: i64):
    places: Ints2 = new_table(len(wanted), 2)
    with nogil:
        for row in range(len(addresses)):
            if addresses[row]:
                places[row, ADDRESS] = addresses[row]
                checksum = call_c(crc, 0, addresses[row], wanted[row, BYTES])
                places[row, CHECKSUM] = cast(u32, checksum)
    return places.base
