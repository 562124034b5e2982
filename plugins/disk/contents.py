"""What this process knows to be in the disk cache, which other processes write to as well."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Ints, Ints2, Records
from damacy.plugins.compiled import DiskIndex
from damacy.plugins.disk.folder import CacheFolder, FolderNews
from damacy.plugins.disk.holds import SegmentHolds
from damacy.plugins.disk.tables import DISK_RECORD

_MARK_EVERY_S = 30.0


class OnDisk(NamedTuple):
    """Where rows of a `Reads` lie."""

    ranges: Ints2
    checks: Records  # one for each range
    data_paths: list[str]  # which the ranges count
    lacking: Ints  # the rows that are not here whole


class DiskContents:
    """Follows the segments' index files. What it misses only costs a read from storage."""

    def __init__(self, folder: CacheFolder) -> None:
        self._index = DiskIndex()
        self._index_lock = threading.Lock()  # its calls to NumPy may give up the GIL
        self._data_paths: list[str] = []  # by the index's number for a segment
        self._folder = folder
        self._numbers: dict[str, int] = {}  # of the segments that exist, by name
        self._loaded: dict[str, int] = {}  # records
        self._taken_in = 0  # records, of all segments that there ever were
        self._news: FolderNews | None = None
        self._catching_up = threading.Lock()
        self.holds = SegmentHolds(folder)
        self._marked: set[str] = set()
        self._marks_end_at = 0.0

    def find(self, keys: Ints2, table: Ints2, in_part: bool = False) -> OnDisk:
        """The rows that are here whole, or if `in_part`, all that is here of any row."""
        with self._index_lock:
            ranges, checks, segments, lacking = self._index.find(keys, table, in_part)
        return OnDisk(ranges, checks, [self._data_paths[each] for each in segments], lacking)

    def find_newest(self, keys: Ints2, table: Ints2) -> OnDisk:
        """As `find`, but it looks at the folder before it says that a row is lacking."""
        taken_in = self._taken_in
        found = self.find(keys, table)
        if len(found.lacking) and keys.any():
            self.catch_up()
            if self._taken_in != taken_in:  # by this thread, or by one that it waited for
                return self.find(keys, table)
        return found

    def writes(self, keys: Ints2, table: Ints2, base: int) -> Records:
        """What is not here yet of rows that have landed at `base`."""
        with self._index_lock:
            return self._index.writes(keys, table, base)

    def forget(self, checks: Records) -> None:
        with self._index_lock:
            self._index.forget(checks)

    def catch_up(self) -> None:
        """Take in what has been written and removed."""
        with self._catching_up, contextlib.suppress(OSError):
            if (news := self._folder.news()) == self._news:
                self._load(news.newest)
                return
            names = self._folder.names()
            for name in self._numbers.keys() - names:
                self._forget_segment(name)
            for name in names:
                self._load(name)
            self._news = news

    def mark_used(self, data_paths: Iterable[str]) -> None:
        """A data file's time tells every job when the segment was in use, and a hold that it is."""
        if (now := time.monotonic()) > self._marks_end_at:
            self._marked, self._marks_end_at = set(), now + _MARK_EVERY_S
        for path in set(data_paths) - self._marked:
            self._marked.add(path)
            self.holds.add(path)
            with contextlib.suppress(OSError):
                os.utime(path)

    def mark_again(self) -> None:
        self._marks_end_at = 0.0

    def _load(self, name: str) -> None:
        try:
            with open(self._folder.index_path(name), "rb", 0) as file:
                file.seek(self._loaded.get(name, 0) * DISK_RECORD.itemsize)
                content = bytearray(file.readall())
        except FileNotFoundError:
            if name in self._numbers:  # a cleaner of old files took it, and it may start anew
                self._forget_segment(name)
            return
        if name not in self._numbers:
            self._numbers[name], self._loaded[name] = len(self._data_paths), 0
            self._data_paths.append(self._folder.data_path(name))
        count = len(content) // DISK_RECORD.itemsize  # the last may be half written
        with self._index_lock:
            self._index.add(self._numbers[name], np.frombuffer(content, DISK_RECORD, count))
        self._loaded[name] += count
        self._taken_in += count

    def _forget_segment(self, name: str) -> None:
        del self._loaded[name]
        with self._index_lock:
            self._index.forget_segment(self._numbers.pop(name))
