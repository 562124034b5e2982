"""Compiled kernels on disk, since compiling takes seconds. Any failure here is only a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "damacy")


def is_writable() -> bool:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
    return folder().is_dir() and os.access(folder(), os.W_OK)


def load(key: str) -> bytes | None:
    try:
        content = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, image = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return image if hashlib.sha256(image).digest() == digest else None


def store(key: str, image: bytes) -> None:
    """Store a compiled kernel.

    By a rename, because the ranks of a job start together and may share a home folder.
    """
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as private:
            draft = Path(private, key)
            draft.write_bytes(hashlib.sha256(image).digest() + image)
            draft.replace(folder() / key)
