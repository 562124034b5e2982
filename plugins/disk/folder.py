"""The disk cache's folder: its segments, and the lock that one writer at a time holds."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from damacy.plugins.disk.tables import DISK_RECORD, FORMAT_VERSION

_LOCK_WAIT_S = 3.0  # for a holder that writes nothing
_SEGMENT_FILE = re.compile(r"([0-9a-f]{16})\.(?:data|index)")


class SegmentSize(NamedTuple):
    name: str
    nbytes: int
    records: int
    used_at: int  # in nanoseconds, by the clock of the file system


class FolderNews(NamedTuple):
    """What the lock file holds, so that a look at it saves a listing."""

    newest: str  # the segment that is being written; "" for none
    stamp: bytes  # it is another after a segment is started or removed


class CacheFolder:
    """This user's part of a `disk_cache` folder. Any method may raise OSError."""

    def __init__(self, parent: str) -> None:
        self.parent = parent
        self.path = os.path.join(parent, f"chunks-v{FORMAT_VERSION}-{os.geteuid()}")
        self._lock_path = f"{self.path}/lock"

    def create(self) -> None:
        for path in self.parent, self.path:
            os.makedirs(path, 0o700, exist_ok=True)
        found = os.lstat(self.path)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if found.st_mode & 0o077:
            os.chmod(self.path, 0o700)

    def data_path(self, name: str) -> str:
        return f"{self.path}/{name}.data"

    def index_path(self, name: str) -> str:
        return f"{self.path}/{name}.index"

    def names(self) -> list[str]:
        """Those of its segments, the oldest first."""
        matches = map(_SEGMENT_FILE.fullmatch, os.listdir(self.path))
        return sorted({match[1] for match in matches if match})

    def size_of(self, name: str) -> SegmentSize:
        """A file that is missing counts as empty."""
        (data_bytes, used_at), (index_bytes, _) = map(
            _size_and_time, (self.data_path(name), self.index_path(name))
        )
        records = index_bytes // DISK_RECORD.itemsize
        return SegmentSize(name, data_bytes + index_bytes, records, used_at)

    def sizes(self) -> list[SegmentSize]:
        return [self.size_of(name) for name in self.names()]

    def now(self) -> int:
        """By the clock of the file system, which on a network is not ours."""
        os.utime(self.path)
        return os.stat(self.path).st_mtime_ns

    def news(self) -> FolderNews:
        with contextlib.suppress(FileNotFoundError), open(self._lock_path, "rb", 0) as file:
            if len(content := file.read(16)) == 16:
                return FolderNews(content[:8].hex(), content[8:])
        return FolderNews("", b"")

    def start_segment(self) -> str:
        """With the lock held. Its files come with the first write."""
        self._announce(name := f"{time.time_ns():016x}")
        return name

    def remove(self, name: str) -> None:
        """With the lock held."""
        for path in self.index_path(name), self.data_path(name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        if (newest := self.news().newest) in (name, ""):
            self.start_segment()
        else:
            self._announce(newest)

    def clear(self) -> None:
        with self.locked():
            for name in self.names():
                self.remove(name)

    def _progress(self) -> object:
        news = self.news()
        return news, self.size_of(news.newest).nbytes

    def _announce(self, newest: str) -> None:
        with opened(self._lock_path) as file:
            os.pwrite(file, bytes.fromhex(newest) + os.urandom(8), 0)

    @contextlib.contextmanager
    def locked(self, check_wanted: Callable[[], object] = tuple) -> Iterator[None]:
        """Wait for as long as others write, unless `check_wanted` raises.

        A killed holder lets go of the lock. For a frozen one, this raises TimeoutError.
        """
        progress, look_at = None, 0.0
        with opened(self._lock_path) as file:
            while not _try_lock(file):
                check_wanted()
                if time.monotonic() > look_at:
                    before, progress = progress, self._progress()
                    if progress == before:
                        raise TimeoutError(f"another process keeps {self._lock_path} locked")
                    look_at = time.monotonic() + _LOCK_WAIT_S
                time.sleep(0.001)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a forked child


@contextlib.contextmanager
def opened(path: str) -> Iterator[int]:
    """To write. A new file is private."""
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        yield file
    finally:
        os.close(file)


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _size_and_time(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return 0, 0
    return found.st_size, found.st_mtime_ns
