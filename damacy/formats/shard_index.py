"""The index of a shard: where each of its chunks lies in the file."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from damacy.errors import DecodeError

ABSENT = -1  # the specification's 2**64 - 1, as an int64


@dataclass(frozen=True)
class ShardIndexFormat:
    nbytes: int  # as stored
    at_start: bool
    grid: tuple[int, ...]  # chunks per shard, along the axes in `axis_order`
    axis_order: tuple[int, ...]  # the array's axes as the index lists them, slowest first
    decode: Callable[[NDArray[np.uint8], NDArray[np.uint8]], None]  # undoes the index codecs

    @property
    def n_chunks(self) -> int:
        return math.prod(self.grid)

    def parse(
        self, data: bytes | memoryview | NDArray[np.uint8], file_size: int
    ) -> NDArray[np.int64]:
        """Each chunk's (offset, nbytes), in C order of the array's axes; (-1, -1) if absent.

        `data` is the first or last `nbytes` bytes of a file of `file_size` bytes.
        """
        stored = np.frombuffer(data, np.uint8)
        if stored.size != self.nbytes or file_size < self.nbytes:
            raise DecodeError(
                f"the shard is truncated: its index takes {self.nbytes} bytes, and "
                f"{stored.size} were read from a file of {file_size}"
            )
        entries = np.empty((*self.grid, 2), np.int64)
        try:
            self.decode(stored, entries.reshape(-1).view(np.uint8))
        except DecodeError as error:
            raise DecodeError(
                f"the shard index is damaged, or the file truncated: {error}"
            ) from None
        rank = len(self.grid)
        entries = entries.transpose(*map(self.axis_order.index, range(rank)), rank)
        entries = np.ascontiguousarray(entries).reshape(-1, 2)
        self._check(entries, file_size)
        return entries

    def _check(self, entries: NDArray[np.int64], file_size: int) -> None:
        start = self.nbytes if self.at_start else 0
        stop = start + file_size - self.nbytes
        offsets, lengths = entries.T
        # Values from 2**63 up are negative here, and nothing is added that could overflow.
        inside = (offsets >= start) & (lengths > 0) & (lengths <= stop - offsets)
        valid = inside | ((offsets & lengths) == ABSENT)
        if valid.all():
            return
        row = int(valid.argmin())
        offset, length = entries[row].view(np.uint64).tolist()
        if ABSENT in entries[row]:
            fault = "is marked absent in only one of its two fields"
        elif length == 0:
            fault = "is empty"
        elif offset + length > file_size:
            fault = f"runs past the end of the file ({file_size} bytes), which may be truncated"
        else:
            fault = "overlaps the index"
        raise DecodeError(f"shard index entry {row} (offset {offset}, {length} bytes) {fault}")
