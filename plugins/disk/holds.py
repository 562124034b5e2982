"""Shows which segments running jobs use, since a segment's time may be half a minute behind.

A job has a shared lock on one byte of the folder for each. Where the file system has no such
locks, the times alone count.
"""

from __future__ import annotations

import contextlib
import os
import threading

from damacy.agent.byte_locks import is_locked, try_lock, unlock_all
from damacy.plugins.disk.folder import CacheFolder


class SegmentHolds:
    """Those of one job. They last until `close`, or the end of the process."""

    def __init__(self, folder: CacheFolder) -> None:
        self._path = folder.path
        self._file: int | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def add(self, data_path: str) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._is_closed:
                return
            if self._file and not os.path.samestat(os.fstat(self._file), os.stat(self._path)):
                self._let_go()  # someone has removed the folder, and it was made again
            self._file = self._file or os.open(self._path, os.O_RDONLY)
            try_lock(self._file, _byte_of(data_path), is_shared=True)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._let_go()

    def _let_go(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                unlock_all(file)
            os.close(file)


def is_held(data_path: str) -> bool:
    with contextlib.suppress(OSError):
        file = os.open(os.path.dirname(data_path), os.O_RDONLY)
        try:
            return is_locked(file, _byte_of(data_path))
        finally:
            os.close(file)
    return False


def _byte_of(data_path: str) -> int:
    return int(os.path.basename(data_path).partition(".")[0], 16) >> 1  # an offset has 63 bits
