"""Looks files up, and says what is wrong with one."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from damacy.agent import Blob, TransferError
from damacy.agent.backend import Version
from damacy.agent.compiled import address_of
from damacy.agent.errors import BlobChanged
from damacy.plugins.compiled import identities, identity_of, read_file_end, string_starts

_FIXES = {
    errno.EACCES: "; give this user read access to it and to the folders above it",
    errno.EMFILE: "; raise `ulimit -n`, or close other files",
}
_SHORT_BYTES = 1 << 20
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # opening a pipe would wait forever


class PathStrings:
    """C strings, for compiled code."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._text = os.fsencode("\0".join(paths) + "\0")
        self.addresses = string_starts(address_of(self._text), len(paths))


def blob_of(path: str, size: int, written: int, touched: int, inode: int, is_weak: int) -> Blob:
    return Blob(path, size, Version(written, touched, inode, bool(is_weak)))


def look_up(paths: Sequence[str]) -> list[Blob | TransferError | None]:
    """In one call without the GIL. Only misses are asked again, for the reason."""
    strings = PathStrings(paths)
    return [
        blob_of(path, *found) if found[0] >= 0 else _look_up_one(path)
        for path, found in zip(paths, identities(strings.addresses).tolist(), strict=True)
    ]


def read_end(path: str, span: slice) -> tuple[Blob, bytes] | None:
    """A short start or end of a file, such as a shard's index, in one call without the GIL.

    None for any other span, and for any trouble.
    """
    at_start = span.start is None
    nbytes = (span.stop or 0) if at_start else -span.start * (span.stop is None)
    if not 0 < nbytes <= _SHORT_BYTES:
        return None
    content, strings = bytearray(nbytes), PathStrings([path])
    found = read_file_end(strings.addresses[0], _OPEN_FLAGS, nbytes, at_start, address_of(content))
    return (blob_of(path, *found), bytes(content)) if found[0] >= 0 else None


def _look_up_one(path: str) -> Blob | TransferError | None:
    try:
        os.stat(path)  # which needs no free descriptor to say that it is absent
        with opened(path, os.O_PATH | os.O_CLOEXEC) as (_, blob):
            return blob
    except OSError as error:
        return unless_absent(path, error)


def _blob(path: str, descriptor: int) -> Blob:
    found = identity_of(descriptor)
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
