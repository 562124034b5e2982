"""Keeps what a job has worked out for the next job. Each result is a segment without an index."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from damacy.plugins.disk.folder import CacheFolder, opened
from damacy.plugins.disk.space import DiskSpace

_DIGEST_BYTES = 32


class KeptResults:
    """A key is a hex digest of all that decides its result. No fault of the disk is raised."""

    def __init__(self, parent: str, nbytes: int | None) -> None:
        self._folder, self._nbytes = CacheFolder(parent), nbytes

    def get(self, key: str) -> bytes | None:
        path = Path(self._folder.data_path(key[:16]))
        with contextlib.suppress(OSError):
            self._folder.create()  # which refuses another user's
            stored = path.read_bytes()
            if stored[:_DIGEST_BYTES] == _digest(key, content := stored[_DIGEST_BYTES:]):
                os.utime(path)
                return content
        return None

    def put(self, key: str, content: bytes) -> None:
        folder, stored = self._folder, _digest(key, content) + content
        with contextlib.suppress(OSError):
            folder.create()
            with folder.locked():
                if self.get(key) is None and DiskSpace(folder, self._nbytes).make_room(len(stored)):
                    with opened(folder.data_path(key[:16])) as file:
                        os.ftruncate(file, os.write(file, stored))


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES, key=key.encode()[:64]).digest()
