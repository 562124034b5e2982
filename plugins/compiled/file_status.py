"""What identifies a file: its size, and the fields of a `Version`."""

from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil, p_char, p_void, pointer, struct
from cython.cimports.cpython.long import PyLong_AsUnsignedLongLongMask
from cython.cimports.cpython.object import PyObject
from cython.cimports.damacy.agent.arrays import Ints, Ints2, i64, new_ints, new_table
from cython.cimports.damacy.agent.backend import SAME_SECOND_S
from cython.cimports.damacy.agent.objects import prefetch_items
from cython.cimports.damacy.plugins.system import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    S_ISREG,
    STATX_BASIC_STATS,
    file_status,
    statx,
)
from cython.cimports.libc.string import strlen
from cython.cimports.posix.fcntl import open as open_file
from cython.cimports.posix.time import CLOCK_REALTIME_COARSE, clock_gettime, timespec
from cython.cimports.posix.unistd import close, pread

Identity = struct(size=i64, written=i64, touched=i64, inode=i64, is_weak=i64)
_NO_FILE = declare(Identity, Identity(-1, 0, 0, 0, 0))
_NANOSECONDS = declare(i64, 1_000_000_000)
_MOST_SKEW_S = declare(i64, 60)  # by which a file server's clock is taken to be ahead


@cfunc
@nogil
def _identity(folder: i64, path: p_char, flags: i64) -> Identity:
    """Of a regular file. Anything else has a size of -1."""
    clock = declare(timespec)
    clock_gettime(CLOCK_REALTIME_COARSE, ref(clock))  # from which the kernel takes files' times
    status = declare(file_status)
    if statx(folder, path, flags, STATX_BASIC_STATS, ref(status)) or not S_ISREG(status.stx_mode):
        return _NO_FILE
    now: i64 = clock.tv_sec * _NANOSECONDS + clock.tv_nsec
    written: i64 = status.stx_mtime.tv_sec * _NANOSECONDS + status.stx_mtime.tv_nsec
    touched: i64 = status.stx_ctime.tv_sec * _NANOSECONDS + status.stx_ctime.tv_nsec
    # Until the file system's clock has moved on, another write would get the same times.
    tick: i64 = 1 if status.stx_ctime.tv_nsec else SAME_SECOND_S * _NANOSECONDS
    is_weak: bint = -_MOST_SKEW_S * _NANOSECONDS < now - touched < tick
    return Identity(status.stx_size, written, touched, status.stx_ino, is_weak)


@cfunc
@nogil
def identity_of_open(descriptor: i64) -> Identity:
    return _identity(descriptor, b"", AT_EMPTY_PATH)


@cfunc
def _as_tuple(found: Identity):
    return found.size, found.written, found.touched, found.inode, found.is_weak


def identity_of(descriptor: i64):
    with nogil:
        found = identity_of_open(descriptor)
    return _as_tuple(found)


def identities(paths: Ints):
    """A row for each."""
    table: Ints2 = new_table(len(paths), 5)
    with nogil:
        for row in range(len(paths)):
            found = _identity(AT_FDCWD, cast(p_char, paths[row]), 0)
            table[row, 0], table[row, 1], table[row, 2] = found.size, found.written, found.touched
            table[row, 3], table[row, 4] = found.inode, found.is_weak
    return table.base


def read_file_end(path: i64, flags: i64, nbytes: i64, at_start: bint, target: i64):
    """The file's identity. Its size is -1 unless all was read."""
    found: Identity = _NO_FILE
    with nogil:
        descriptor = open_file(cast(p_char, path), flags)
        if descriptor >= 0:
            found = identity_of_open(descriptor)
            offset: i64 = 0 if at_start else found.size - nbytes
            if (
                found.size < nbytes
                or pread(descriptor, cast(p_void, target), nbytes, offset) != nbytes
            ):
                found = _NO_FILE
            close(descriptor)
    return _as_tuple(found)


def string_starts(text: i64, count: i64):
    """The addresses of C strings that lie end to end."""
    starts: Ints = new_ints(count)
    for number in range(count):
        starts[number] = text
        text += strlen(cast(p_char, text)) + 1
    return starts.base


def known_identities(blobs: list):
    """A row for each, as in `identities`. That of a remote one means nothing."""
    table: Ints2 = new_table(len(blobs), 5)
    for blob in blobs:  # so that the waits for memory overlap
        version = cast(tuple, cast(tuple, blob)[2])
        prefetch_items(cast(pointer[PyObject], version))
    for row in range(len(blobs)):
        blob = cast(tuple, blobs[row])
        version = cast(tuple, blob[2])
        table[row, 0] = blob[1]
        for field in range(4):
            value = version[field]
            if isinstance(value, int):
                table[row, 1 + field] = PyLong_AsUnsignedLongLongMask(value)
    return table.base
