"""The shared file that has a record for each rank of a node, and the locks that show life.

A process holds the lock on a byte of it, which the kernel takes back however the process ends.
No rank ever waits for a lock, so one that is frozen holds up nobody.
"""

from __future__ import annotations

import fcntl
import os
import struct
from typing import NamedTuple

from damacy.agent.byte_locks import is_locked, try_lock
from damacy.agent.group.node.meeting import Meeting
from damacy.agent.group.settings import MAX_WORLD_SIZE

_RECORD = struct.Struct("<qqqq")
# As <fcntl.h> has them. A Python that was built for an old C library, as conda's is, lacks them.
_ADD_SEALS, _GET_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 1034, 2, 4
_SEALS = _SEAL_SHRINK | _SEAL_GROW
_FIRST_RANK_AT = MAX_WORLD_SIZE * _RECORD.size  # behind the records
_POSTS_AT = _FIRST_RANK_AT + 8


class RankRecord(NamedTuple):
    pid: int  # 0 if the rank has not come
    cache_bytes: int  # what it gives to the node's cache
    beats: int  # goes up while it is awake
    advances: int  # goes up while its reads into the cache move on


class RankTable:
    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting
        self._files = meeting.files

    @property
    def is_settled(self) -> bool:
        """Whether the cache has its size."""
        return bool(fcntl.fcntl(self._files.chunks, _GET_SEALS) & _SEALS)

    def settle(self, parts: dict[int, int]) -> tuple[int, int]:
        """Size the cache by the bytes that each rank gives, unless another rank was first.

        Returns the lowest rank that it had then, and its size. Both stay as ranks come and go.
        """
        ranks, _, chunks = self._files
        try:
            if not self.is_settled:
                os.pwrite(ranks, min(parts).to_bytes(8), _FIRST_RANK_AT)
                os.ftruncate(chunks, sum(parts.values()))
                fcntl.fcntl(chunks, _ADD_SEALS, _SEALS)
        except PermissionError:
            if not self.is_settled:
                raise
        return int.from_bytes(os.pread(ranks, 8, _FIRST_RANK_AT)), os.fstat(chunks).st_size

    def read(self, rank: int) -> RankRecord:
        content = os.pread(self._files.ranks, _RECORD.size, rank * _RECORD.size)
        return RankRecord(*_RECORD.unpack(content.ljust(_RECORD.size, b"\0")))

    def write(self, rank: int, record: RankRecord) -> None:
        os.pwrite(self._files.ranks, _RECORD.pack(*record), rank * _RECORD.size)

    def post(self, key: str, value: str) -> str:
        """Returns the key's first value. An append needs no lock. Call `settle` first."""
        with open(f"/proc/self/fd/{self._files.ranks}", "a+b", buffering=0) as file:
            file.write(f"{key}\t{value}\n".encode())
            file.seek(_POSTS_AT)
            posts = (line.partition("\t") for line in file.read().decode().splitlines())
        return next(first for name, _, first in posts if name == key)

    def others(self) -> dict[int, RankRecord]:
        """The ranks whose lock another process holds."""
        held = filter(self.is_locked, range(self._meeting.world_size))
        return {rank: record for rank in held if (record := self.read(rank)).pid}

    def try_lock(self, byte: int) -> bool:
        return try_lock(self._meeting.own_ranks_file, byte)

    def is_locked(self, byte: int) -> bool:
        """By another process."""
        return is_locked(self._meeting.own_ranks_file, byte)
