"""Keeps the disk cache to its size, and decides what makes way.

A job removes only segments that no running job holds, and that no job has used since it began. So a
new data set displaces an old one at once, while one that is too large keeps the part that fits.
Dropping the least recently used would instead drop each chunk of an epoch just before its next use.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from damacy.plugins.disk.folder import CacheFolder, SegmentSize
from damacy.plugins.disk.holds import is_held
from damacy.plugins.disk.tables import MIN_CACHE_BYTES

MAX_RECORDS = 1 << 24  # each rank holds about 100 bytes of memory for one
_SEGMENTS = 64
_SMALL_SEGMENT_BYTES = 128 << 10
_BLOCK_BYTES = 4096  # each of a segment's two files may take this much more than its size
_OWN_BYTES = 4 * _BLOCK_BYTES  # the folders, and the lock
# After it has missed this many times the cache's size, a job keeps only what was used meanwhile.
_MISSED_SIZES = 16


class Room(NamedTuple):
    """What a segment can still take."""

    segment: str
    nbytes: int
    records: int


class DiskSpace:
    """Whoever asks it for room, or to remove segments, holds the folder's lock."""

    def __init__(self, folder: CacheFolder, nbytes: int | None) -> None:
        self.nbytes = nbytes or default_bytes(folder)
        self._folder = folder
        self._usable = self.nbytes - _OWN_BYTES
        smallest = min(self._usable // 4, _SMALL_SEGMENT_BYTES)
        self._segment_bytes = max(self._usable // _SEGMENTS, smallest)
        self._began = self._keeps_since = self._counts_since = folder.now()
        self._missed = 0
        self._set_aside = ""  # the segment whose whole size is known to fit

    def note_missed(self, nbytes: int) -> bool:
        """Returns whether segments that were safe may now be removed."""
        self._missed += nbytes
        if self._missed < _MISSED_SIZES * self.nbytes:
            return False
        self._keeps_since, self._counts_since = self._counts_since, self._folder.now()
        self._missed = 0
        return True

    def find_room(self) -> Room | None:
        """In the newest segment, or in a new one. None if the cache is full of what is in use."""
        folder = self._folder
        room = self._room_in(folder.news().newest or folder.start_segment())
        if room.nbytes < _BLOCK_BYTES or room.records <= 0:
            room = self._room_in(folder.start_segment())
        if room.segment != self._set_aside:
            others = [each for each in folder.sizes() if each.name != room.segment]
            if not self._remove(others, self._usable - self._segment_bytes, self._is_unused):
                return None
            self._set_aside = room.segment
        return room

    def make_room(self, nbytes: int) -> bool:
        """For a file beside the segments, unless it would take over half of the cache."""
        down_to = self._usable - self._segment_bytes - nbytes - 2 * _BLOCK_BYTES
        if nbytes > self._usable // 2:
            return False
        return self._remove(self._folder.sizes(), down_to, self._is_unused)

    def is_too_large(self) -> bool:
        """This one needs no lock."""
        return sum(map(self._cost, self._folder.sizes())) > self._usable

    def shrink(self) -> None:
        self._remove(self._folder.sizes(), self._usable, may_go=lambda segment: True)

    def remove_one(self) -> bool:
        """For a disk that is full. Returns whether there was a segment that is not in use."""
        segments = self._folder.sizes()
        return self._remove(segments, sum(map(self._cost, segments)) - 1, self._is_unused)

    def _room_in(self, name: str) -> Room:
        size = self._folder.size_of(name)
        nbytes = self._segment_bytes - size.nbytes - 2 * _BLOCK_BYTES
        return Room(name, nbytes, MAX_RECORDS // _SEGMENTS - size.records)

    def _is_unused(self, segment: SegmentSize) -> bool:
        if segment.used_at >= self._keeps_since:
            return False
        # By then the times tell. A hold may be of a job that has moved on to other data.
        has_missed_for_long = self._keeps_since != self._began
        return has_missed_for_long or not is_held(self._folder.data_path(segment.name))

    def _remove(
        self, segments: list[SegmentSize], down_to: int, may_go: Callable[[SegmentSize], bool]
    ) -> bool:
        """The least recently used go first."""
        total = sum(map(self._cost, segments))
        for segment in sorted(segments, key=attrgetter("used_at")):
            if total > down_to and may_go(segment):
                self._folder.remove(segment.name)
                total -= self._cost(segment)
        return total <= down_to

    def _cost(self, segment: SegmentSize) -> int:
        return max(segment.nbytes + 2 * _BLOCK_BYTES, segment.records * self._usable // MAX_RECORDS)


def default_bytes(folder: CacheFolder) -> int:
    """Half of what would be free without the cache, so that all ranks and jobs agree."""
    held = sum(segment.nbytes for segment in folder.sizes())
    return max((shutil.disk_usage(folder.path).free + held) // 2, MIN_CACHE_BYTES)
