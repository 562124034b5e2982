"""Looks files up, and says what is wrong with one."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from damacy.agent import Blob, TransferError
from damacy.agent.backend import SAME_SECOND_S, Version
from damacy.agent.compiled import (
    Ints,
    Ints2,
    address_of,
    as_int,
    brief,
    c_int,
    call_named,
    compiled,
    inlined,
)
from damacy.agent.errors import BlobChanged

_FIXES = {
    errno.EACCES: "; give this user read access to it and to the folders above it",
    errno.EMFILE: "; raise `ulimit -n`, or close other files",
}
STATX_WORDS = 32
Identity = tuple[int, int, int, int, int]  # a size, and then a Version
_NO_FILE = -1, 0, 0, 0, 0
_CURRENT_FOLDER, _EMPTY_PATH, _BASIC_STATS = -100, 0x1000, 0x7FF
_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, from which the kernel takes the times of files
_MOST_SKEW_NS = 60 * 10**9  # by which a file server's clock is taken to be ahead
_SHORT_BYTES = 1 << 20
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # opening a pipe would wait forever
_FILE_TYPE, _REGULAR = 0o170000, stat.S_IFREG


class Paths:
    """C strings, for compiled code."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._text = np.frombuffer(os.fsencode("\0".join(paths) + "\0"), np.uint8)
        self.addresses = _string_starts(self._text.ctypes.data, len(paths))


@brief
def _string_starts(text: int, count: int) -> Ints:
    starts = np.empty(count, np.int64)
    for number in range(count):
        starts[number] = text
        text += call_named("strlen", (text,)) + 1
    return starts


@inlined
def identity(folder: int, path: int, flags: int, room: Ints) -> Identity:
    """Of a regular file. Anything else has a size of -1."""
    call_named("clock_gettime", (_COARSE_CLOCK, as_int(room.ctypes.data)))
    now = room[0] * 10**9 + room[1]
    failed = c_int(
        call_named("statx", (folder, path, flags, _BASIC_STATS, as_int(room.ctypes.data)))
    )
    if failed or room[3] >> 32 & _FILE_TYPE != _REGULAR:
        return _NO_FILE
    written = room[14] * 10**9 + (room[15] & 0xFFFFFFFF)
    touched = room[12] * 10**9 + (room[13] & 0xFFFFFFFF)
    # Until the file system's clock has moved on, another write would get the same times.
    tick = 1 if touched % 10**9 else SAME_SECOND_S * 10**9
    is_weak = -_MOST_SKEW_NS < now - touched < tick
    return room[5], written, touched, room[4], as_int(is_weak)


@inlined
def identity_of_open(descriptor: int, room: Ints) -> Identity:
    room[STATX_WORDS] = 0  # an empty string
    return identity(descriptor, as_int(room.ctypes.data) + 8 * STATX_WORDS, _EMPTY_PATH, room)


@compiled
def _identities(paths: Ints) -> Ints2:
    found, room = np.empty((len(paths), len(_NO_FILE)), np.int64), np.empty(STATX_WORDS, np.int64)
    for number, path in enumerate(paths):
        for column, value in enumerate(identity(_CURRENT_FOLDER, path, 0, room)):
            found[number, column] = value
    return found


@compiled
def _identity_of(descriptor: int) -> Identity:
    return identity_of_open(descriptor, np.empty(STATX_WORDS + 1, np.int64))


def blob_of(path: str, size: int, written: int, touched: int, inode: int, is_weak: int) -> Blob:
    return Blob(path, size, Version(written, touched, inode, bool(is_weak)))


def look_up(paths: Sequence[str]) -> list[Blob | TransferError | None]:
    """In one call without the GIL. Only misses are asked again, for the reason."""
    strings = Paths(paths)
    return [
        blob_of(path, *found) if found[0] >= 0 else _look_up_one(path)
        for path, found in zip(paths, _identities(strings.addresses).tolist(), strict=True)
    ]


@compiled
def _read_end(path: int, nbytes: int, at_start: bool, target: int) -> Identity:
    """The size is -1 unless all was read."""
    descriptor = c_int(call_named("open", (path, _OPEN_FLAGS)))
    if descriptor < 0:
        return _NO_FILE
    found = identity_of_open(descriptor, np.empty(STATX_WORDS + 1, np.int64))
    size = found[0]
    offset = 0 if at_start else size - nbytes
    sound = size >= nbytes and call_named("pread", (descriptor, target, nbytes, offset)) == nbytes
    call_named("close", (descriptor,))
    return found if sound else _NO_FILE


def read_end(path: str, span: slice) -> tuple[Blob, bytes] | None:
    """A short start or end of a file, such as a shard's index, in one call without the GIL.

    None for any other span, and for any trouble.
    """
    at_start = span.start is None
    nbytes = (span.stop or 0) if at_start else -span.start * (span.stop is None)
    if not 0 < nbytes <= _SHORT_BYTES:
        return None
    content, strings = bytearray(nbytes), Paths([path])
    found = _read_end(strings.addresses[0], nbytes, at_start, address_of(content))
    return (blob_of(path, *found), bytes(content)) if found[0] >= 0 else None


def _look_up_one(path: str) -> Blob | TransferError | None:
    try:
        os.stat(path)  # which needs no free descriptor to say that it is absent
        with opened(path, os.O_PATH | os.O_CLOEXEC) as (_, blob):
            return blob
    except OSError as error:
        return unless_absent(path, error)


def _blob(path: str, descriptor: int) -> Blob:
    found = _identity_of(descriptor)
    if found[0] < 0:
        kind = "a folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "not a regular file"
        raise OSError(errno.EINVAL, f"it is {kind}")
    return blob_of(path, *found)


def unless_absent(path: str, error: OSError) -> TransferError | None:
    if error.errno != errno.ENOENT:
        return explained(path, error)
    nearest = path
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if os.path.exists(nearest):
        return None
    return TransferError(
        f"cannot read {path}: {nearest} is a link to {os.readlink(nearest)}, which does not exist;"
        " fetch or mount what it points to"
    )


def explained(path: str, error: OSError) -> TransferError:
    kind = BlobChanged if error.errno == errno.ESTALE else TransferError
    return kind(f"cannot read {path}: {error.strerror}{_FIXES.get(error.errno or 0, '')}")


@contextmanager
def opened(path: str, flags: int = _OPEN_FLAGS) -> Iterator[tuple[int, Blob]]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor, _blob(path, descriptor)
    finally:
        os.close(descriptor)


def read_exactly(descriptor: int, blob: Blob, offset: int, target: memoryview) -> None:
    stop = offset + len(target)
    while target:
        count = os.preadv(descriptor, [target], stop - len(target))
        if not count:
            raise too_short(blob, offset, stop - offset)
        target = target[count:]


def too_short(blob: Blob, offset: int, length: int) -> OSError:
    needed = f"{offset} to {offset + length}"
    return OSError(errno.EIO, f"it has {blob.size} bytes, but {needed} are needed")


def check_unchanged(expected: Blob, descriptor: int) -> None:
    found = _blob(expected.uri, descriptor)
    if (found.size, found.version.tag) != (expected.size, expected.version.tag):
        raise OSError(
            errno.ESTALE,
            f"it changed while in use (from {expected.size} to {found.size} bytes);"
            " finish writing before reading starts",
        )
