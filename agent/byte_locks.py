"""Locks on single bytes of an open file. The kernel takes them back however a process ends."""

from __future__ import annotations

import fcntl
import os
import struct

_LOCK = struct.Struct("hhqqi4x")  # struct flock


def try_lock(file: int, byte: int, is_shared: bool = False) -> bool:
    try:
        _call(file, fcntl.F_OFD_SETLK, fcntl.F_RDLCK if is_shared else fcntl.F_WRLCK, byte)
    except BlockingIOError:
        return False
    return True


def is_locked(file: int, byte: int) -> bool:
    """Through another opening of the file."""
    return _call(file, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK


def unlock_all(file: int) -> None:
    """Closing the file would leave its locks to a forked child."""
    _call(file, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, length=0)


def _call(file: int, command: int, kind: int, start: int, length: int = 1) -> int:
    lock = _LOCK.pack(kind, os.SEEK_SET, start, length, 0)
    return int(_LOCK.unpack(fcntl.fcntl(file, command, lock))[0])
