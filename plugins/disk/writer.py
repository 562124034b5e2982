"""Adds ranges to the disk cache, on a thread of its own. A fault of the disk fails no read."""

from __future__ import annotations

import contextlib
import errno
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.arrays import Ints, Ints2, Records
from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.agent.checksums import crc32
from damacy.agent.chunks.pieces import PIECE_OFFSET
from damacy.agent.errors import AgentClosed
from damacy.agent.memory import Region
from damacy.agent.workers import Workers
from damacy.plugins.compiled import append_ranges
from damacy.plugins.disk.contents import DiskContents
from damacy.plugins.disk.folder import CacheFolder, opened
from damacy.plugins.disk.space import DiskSpace, Room
from damacy.plugins.disk.tables import DISK_RECORD, KEY, SALT

_log = logging.getLogger("damacy")

_PAUSE_S = 30.0  # after the cache or the disk was found full, or failed
_SPOIL_WAIT_S = 10.0
_LAST_WRITES_S = CLOSE_TIMEOUT_S / 2  # after `stop`
_MOST_BYTES_A_CALL = 32 << 20  # so that a slow drive ends the last of them in time
_MOST_COPIED_BYTES = 256 << 20  # that wait


class Landed(NamedTuple):
    """Rows of a `Reads` that are to be kept."""

    keys: Ints2
    table: Ints2
    base: int  # the address that their targets count from
    release: Callable[[], object]
    copied_bytes: int = 0  # the memory that it takes, unless it is lent


class DiskWriter:
    def __init__(
        self, folder: CacheFolder, contents: DiskContents, space: DiskSpace, cpus: frozenset[int]
    ) -> None:
        self._folder, self._contents, self._space = folder, contents, space
        self._thread = Workers("disk-cache", 1, cpus)
        self._waiting: deque[Landed] = deque()
        self._spoiled: set[int] = set()  # the hashes of pieces
        self._paused_until = 0.0
        self._ends_at = math.inf
        self._has_warned = False

    @property
    def is_taking(self) -> bool:
        return time.monotonic() > self._paused_until

    def shrink(self) -> None:
        """An earlier job may have had a larger size."""
        if self._space.is_too_large():
            with contextlib.suppress(TimeoutError), self._folder.locked():
                self._space.shrink()

    def wants(self, missed_bytes: int) -> bool:
        """Whether there may be room for what the cache lacked."""
        with contextlib.suppress(OSError):
            if self._space.note_missed(missed_bytes):
                self._contents.mark_again()
                self._paused_until = 0.0
        return self.is_taking

    def add(self, landed: Landed) -> None:
        """A slow drive holds the reads back: by the memory that it borrows, or else here."""
        self._waiting.append(landed)
        with contextlib.suppress(AgentClosed):
            written = self._thread.submit(self._write_waiting)
            if landed.copied_bytes and self._copied_bytes() > _MOST_COPIED_BYTES:
                written.result()

    def spoil(self, keys: Ints2, table: Ints2) -> None:
        """Make these whole pieces fail their check in every process, and never write them again.

        Other reads of the same bytes may yet end, or wait to be written.
        """
        new = self._unspoiled(keys, table)
        self._spoiled.update(_piece_hashes(keys, new).tolist())
        with contextlib.suppress(AgentClosed, OSError):  # a TimeoutError is one
            self._thread.submit(self._spoil, keys, table, new).result(_SPOIL_WAIT_S)

    def stop(self) -> None:
        """It still writes for a moment, since the next job would else fetch that again."""
        self._ends_at = min(self._ends_at, time.monotonic() + _LAST_WRITES_S)

    def join(self, deadline: float) -> bool:
        if self._waiting:
            with contextlib.suppress(AgentClosed, TimeoutError):
                self._thread.submit(self._write_waiting).result(deadline - time.monotonic())
        self._thread.stop()
        return self._thread.join(deadline)

    def _copied_bytes(self) -> int:
        return sum(each.copied_bytes for each in self._waiting.copy())

    def _check_open(self) -> None:
        if time.monotonic() > self._ends_at:
            raise AgentClosed("the disk cache is closed")

    def _write_waiting(self) -> None:
        """All under one lock: each system call gives up the GIL, which is slow to come back."""
        batch = list(self._waiting.copy())
        try:
            if batch and self.is_taking:
                self._write([it._replace(table=self._unspoiled(it.keys, it.table)) for it in batch])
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
        with self._folder.locked(self._check_open):
            self._contents.catch_up()  # another rank may just have written the same
            for landed in batch:
                writes = self._contents.writes(landed.keys, landed.table, landed.base)
                while len(writes):
                    self._check_open()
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
            self._contents.mark_used([data_path])
            position = os.fstat(data).st_size
            count, finished, problem = append_ranges(
                data, position, min(room.nbytes, _MOST_BYTES_A_CALL), writes, records, crc32()
            )
            size = os.fstat(index).st_size  # a killed writer may have left half a record
            os.pwrite(index, records[:count].tobytes(), size - size % DISK_RECORD.itemsize)
        if problem and not (problem in (errno.ENOSPC, errno.EDQUOT) and self._space.remove_one()):
            raise OSError(problem, os.strerror(problem))
        return finished

    def _unspoiled(self, keys: Ints2, table: Ints2) -> Ints2:
        if not self._spoiled:
            return table
        return table[~np.isin(_piece_hashes(keys, table), list(self._spoiled))]

    def _fill_with_unsound(self, keys: Ints2, table: Ints2) -> None:
        """What is not here yet of these pieces. Other ranks then drop their writes of it."""
        if not (self.is_taking and len(self._contents.writes(keys, table, 0))):
            return
        keys, table = keys.copy(), table.copy()
        keys[:, SALT] ^= 1
        table[:, TARGET] = 0
        zeros = Region.of(np.zeros(table[:, LENGTH].max(), np.uint8))
        with contextlib.suppress(AgentClosed, OSError):
            self._write([Landed(keys, table, zeros.address, tuple)])

    def _spoil(self, keys: Ints2, table: Ints2, new: Ints2) -> None:
        self._fill_with_unsound(keys, new)
        self._contents.catch_up()
        ranges, checks, paths, _ = self._contents.find(keys, table, in_part=True)
        self._contents.forget(checks)
        for row in ranges.tolist():
            with contextlib.suppress(FileNotFoundError), open(paths[row[BLOB]], "r+b") as data:
                data.seek(row[OFFSET])
                data.write(os.urandom(row[LENGTH]))


def _piece_hashes(keys: Ints2, table: Ints2) -> Ints:
    """Of the piece that each row lies in."""
    hashes: Ints = keys[table[:, BLOB], KEY] ^ table[:, PIECE_OFFSET]
    return hashes
