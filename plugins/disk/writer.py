"""Adds ranges to the disk cache, on a thread of its own. A fault of the disk fails no read."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Ints2, Records
from damacy.agent.backend import BLOB, LENGTH, OFFSET
from damacy.agent.checksums import crc32c
from damacy.agent.errors import AgentClosed
from damacy.agent.workers import Workers
from damacy.plugins.compiled import append_ranges
from damacy.plugins.disk.contents import DiskContents
from damacy.plugins.disk.folder import CacheFolder, opened
from damacy.plugins.disk.space import DiskSpace, Room
from damacy.plugins.disk.tables import DISK_RECORD

_log = logging.getLogger("damacy")

_PAUSE_S = 30.0  # after the cache or the disk was found full, or failed
_SPOIL_WAIT_S = 10.0


class Landed(NamedTuple):
    """Rows of a `Reads` that are to be kept."""

    keys: Ints2
    table: Ints2
    base: int  # the address that their targets count from
    release: Callable[[], object]


class DiskWriter:
    def __init__(
        self, folder: CacheFolder, contents: DiskContents, space: DiskSpace, cpus: frozenset[int]
    ) -> None:
        self._folder, self._contents, self._space = folder, contents, space
        self._thread = Workers("disk-cache", 1, cpus)
        self._waiting: deque[Landed] = deque()
        self._paused_until = 0.0
        self._has_warned = False

    def shrink(self) -> None:
        """An earlier job may have had a larger size."""
        with contextlib.suppress(TimeoutError), self._folder.locked():
            self._space.shrink()

    def wants(self, missed_bytes: int) -> bool:
        """Whether there may be room for what the cache lacked."""
        with contextlib.suppress(OSError):
            if self._space.note_missed(missed_bytes):
                self._contents.mark_again()
                self._paused_until = 0.0
        return time.monotonic() > self._paused_until

    def add(self, landed: Landed) -> None:
        self._waiting.append(landed)
        with contextlib.suppress(AgentClosed):
            self._thread.submit(self._write_waiting)

    def spoil(self, keys: Ints2, table: Ints2) -> None:
        """Overwrite what is here of these rows, so that it fails its check in every process."""
        with contextlib.suppress(AgentClosed, OSError):  # a TimeoutError is one
            self._thread.submit(self._spoil, keys, table).result(_SPOIL_WAIT_S)

    def finish(self, deadline: float) -> bool:
        """Write what is waiting, since the next job would else fetch it again."""
        if self._waiting:
            with contextlib.suppress(AgentClosed, TimeoutError):
                self._thread.submit(self._write_waiting).result(deadline - time.monotonic())
        self._thread.stop()
        return self._thread.join(deadline)

    def _write_waiting(self) -> None:
        """All under one lock: each system call gives up the GIL, which is slow to come back."""
        batch = [self._waiting[number] for number in range(len(self._waiting))]
        try:
            if batch and time.monotonic() > self._paused_until:
                self._write(batch)
        except OSError as error:
            self._paused_until = time.monotonic() + _PAUSE_S
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "the disk cache in %r takes nothing new for now, so more is read from storage:"
                    " %s",
                    self._folder.parent,
                    error.strerror or error,
                )
        finally:
            for _ in batch:
                self._waiting.popleft().release()

    def _write(self, batch: list[Landed]) -> None:
        if not os.path.isdir(self._folder.path):  # someone has removed it
            self._folder.create()
        with self._folder.locked():
            self._contents.catch_up()  # another rank may just have written the same
            for landed in batch:
                writes = self._contents.index.writes(landed.keys, landed.table, landed.base)
                while len(writes):
                    if not (room := self._space.find_room()):
                        self._paused_until = time.monotonic() + _PAUSE_S
                        return
                    writes = writes[self._append(room, writes) :]
                    self._contents.catch_up()

    def _append(self, room: Room, writes: Records) -> int:
        """Returns how many are finished."""
        records = np.empty(min(len(writes), room.records), DISK_RECORD)
        data_path, index_path = (
            self._folder.data_path(room.segment),
            self._folder.index_path(room.segment),
        )
        with opened(data_path) as data, opened(index_path) as index:
            position = os.fstat(data).st_size
            count, finished, problem = append_ranges(
                data, position, room.nbytes, writes, records, crc32c()
            )
            size = os.fstat(index).st_size  # a killed writer may have left half a record
            os.pwrite(index, records[:count].tobytes(), size - size % DISK_RECORD.itemsize)
        if problem and not (problem in (errno.ENOSPC, errno.EDQUOT) and self._space.remove_one()):
            raise OSError(problem, os.strerror(problem))
        return finished

    def _spoil(self, keys: Ints2, table: Ints2) -> None:
        self._contents.catch_up()
        ranges, checks, segments, _ = self._contents.index.find(keys, table, in_part=True)
        self._contents.index.forget(checks)
        for row in ranges.tolist():
            with open(self._contents.data_paths[segments[row[BLOB]]], "r+b") as data:
                data.seek(row[OFFSET])
                data.write(os.urandom(row[LENGTH]))
