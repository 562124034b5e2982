"""Writes ranges to a segment of the disk cache with their checksums, and checks what is read."""

from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil, p_void, pointer, sizeof
from cython.cimports.damacy.agent.arrays import Ints, call_c_int, i64, new_ints, u8, u32
from cython.cimports.damacy.plugins.disk.tables import (
    STEP_BYTES,
    DiskCheck,
    DiskRecord,
    DiskWrite,
)
from cython.cimports.libc.errno import ENOSPC
from cython.cimports.posix.unistd import pread, pwrite

_MASK_FACTOR = declare(i64, 0x2545F4914F6CDD1D)


@cfunc
@nogil
def mask_of(salt: i64, offset: i64) -> i64:
    """Ties checksums to their object and place, so that other sound bytes do not pass."""
    return (salt + offset) * _MASK_FACTOR >> 32


def append_ranges(
    file: i64, position: i64, room: i64, writes: DiskWrite[::1], records: DiskRecord[::1], crc: i64
):
    """Write as many as fit `records` and `room`, which their records count against too.

    The last may be written in part, and then `writes` has its rest. Returns the number of records,
    the number of finished writes, and an errno.
    """
    counts: Ints = new_ints(3)
    with nogil:
        for row in range(min(len(writes), len(records))):
            write = ref(writes[row])
            room -= sizeof(DiskRecord)
            length: i64 = min(write.length, (room - 4) * STEP_BYTES // (STEP_BYTES + 4))
            if length <= 0:
                break
            errno = ENOSPC  # for a write that is cut short
            if not (written := _append_range(file, position, write, length, crc)):
                counts[2] = errno
                break
            records[row] = DiskRecord(write.key, write.cell, write.offset, length, position)
            position, room = position + written, room - written
            write.offset += length
            write.address += length
            write.length -= length
            counts[0] += 1
            counts[1] += write.length == 0
    return counts[0], counts[1], counts[2]


@cfunc
@nogil
def _append_range(
    file: i64, position: i64, write: pointer[DiskWrite], length: i64, crc: i64
) -> i64:
    """Returns the bytes written, or 0."""
    sums = declare(u32[512])  # CELL_BYTES // STEP_BYTES
    steps: i64 = (length - 1) // STEP_BYTES + 1
    running: i64 = 0
    for step in range(steps):
        done = step * STEP_BYTES
        running = call_c_int(crc, running, write.address + done, min(STEP_BYTES, length - done))
        sums[step] = running ^ mask_of(write.salt, write.offset)
    if pwrite(file, cast(p_void, write.address), length, position) != length:
        return 0
    return (
        length + 4 * steps if pwrite(file, sums, 4 * steps, position + length) == 4 * steps else 0
    )


@cfunc
@nogil
def is_sound(
    file: i64, check: pointer[DiskCheck], position: i64, length: i64, address: i64, crc: i64
) -> bint:
    """Whether the bytes at `address`, just read from `position`, are those that were stored."""
    sums = declare(u32[512])
    edge = declare(u8[2048])  # STEP_BYTES
    start = position - check.position
    stop = start + length
    first, last = start // STEP_BYTES, (stop - 1) // STEP_BYTES
    before = max(first - 1, 0)  # the checksum of all before the first step
    nbytes = 4 * (last - before + 1)
    if pread(file, sums, nbytes, check.position + check.length + 4 * before) != nbytes:
        return False
    running: i64 = sums[0] ^ check.mask if first else 0
    head = start - first * STEP_BYTES
    if head:
        if pread(file, edge, head, position - head) != head:
            return False
        running = call_c_int(crc, running, cast(i64, edge), head)
    running = call_c_int(crc, running, address, length)
    tail = min((last + 1) * STEP_BYTES, check.length) - stop
    if tail:
        if pread(file, edge, tail, position + length) != tail:
            return False
        running = call_c_int(crc, running, cast(i64, edge), tail)
    return cast(u32, running ^ check.mask) == sums[last - before]
