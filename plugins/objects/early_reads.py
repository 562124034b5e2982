"""Small objects that were read in place of a HEAD, kept until their ranges are asked for."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from damacy.agent.backend import BLOB
from damacy.plugins.compiled import land_row
from damacy.plugins.objects.faults import RequestFault
from damacy.plugins.objects.job import ObjectJob
from damacy.plugins.objects.requests import Found

_LONGEST_KEPT_S = 30.0  # as long as a round of docs/changes.md


class _Kept(NamedTuple):
    found: Found
    until: float


class EarlyReads:
    """Each serves one job, and only for the version that came with it."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._kept: dict[str, _Kept] = {}  # by key, oldest first
        self._lock = threading.Lock()

    def look_up(
        self,
        ask: Callable[[Sequence[str], int], list[Found | RequestFault]],
        nbytes: int,
        keys: Sequence[str],
    ) -> list[Found | RequestFault]:
        """`ask(keys, n)` also reads objects of up to `n` bytes. Without room, none is read."""
        with self._lock:
            self._drop_old()
            count = min(len(keys), max(self._free_bytes, 0) // nbytes)
            self._free_bytes -= count * nbytes
        try:
            replies = ask(keys[:count], nbytes) if count else []
        finally:
            with self._lock:
                self._free_bytes += count * nbytes
        until = time.monotonic() + _LONGEST_KEPT_S
        with self._lock:
            for key, reply in zip(keys, replies, strict=False):
                if isinstance(reply, Found) and reply.content is not None:
                    self._take(key)
                    self._kept[key] = _Kept(reply, until)
                    self._free_bytes -= reply.entry[0]
        return replies + (ask(keys[count:], 0) if keys[count:] else [])

    def serve(self, job: ObjectJob) -> None:
        """End the rows that it has. No other thread may have the job yet."""
        if not self._kept:
            return
        contents = {}
        with self._lock:
            self._drop_old()
            for number, key in job.keys.items():
                if (found := self._take(key)) and found.entry == job.blobs[number][1:]:
                    contents[number] = memoryview(found.content)
                    job.note_version(number, found.entry[1])
        for row, number in enumerate(job.ranges[:, BLOB].tolist() if contents else ()):
            if number in contents:
                _, offset, length, _ = job.ranges[row].tolist()
                if land_row(job.address, row, contents[number][offset : offset + length]):
                    job.end_landed_row(length)

    def clear(self) -> None:
        with self._lock:
            for key in list(self._kept):
                self._take(key)

    def _take(self, key: str) -> Found | None:
        if kept := self._kept.pop(key, None):
            self._free_bytes += kept.found.entry[0]
        return kept and kept.found

    def _drop_old(self) -> None:
        now = time.monotonic()
        while self._kept and next(iter(self._kept.values())).until < now:
            self._take(next(iter(self._kept)))
