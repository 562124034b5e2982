"""The places of all chunks of one array, in flat tables."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from damacy.errors import BudgetExceeded
from damacy.formats.limits import MAX_STORE_KEYS
from damacy.formats.metadata import Shape
from damacy.store.kinds.tables import ByteStrings, SortedIntegers

NATIVE, VIRTUAL, INLINE = 1, 2, 3  # as icechunk.ChunkType numbers them


class ChunkPlace(NamedTuple):
    row: int
    kind: int
    value: bytes  # the name of its file, the URL of another, or the chunk itself
    offset: int
    length: int


class Manifest:
    def __init__(self, uri: str, grid: Shape) -> None:
        self._uri, self._grid = uri, grid
        self._strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        self._values = ByteStrings()
        self._numbers, self._pieces = [np.empty(0, np.int64)], [np.empty((0, 4), np.int64)]
        self.count = self.nbytes = 0

    def add(self, batch: tuple[Any, ...]) -> None:
        """One that `array_chunk_iterator` gave."""
        positions, kinds, paths, offsets, lengths, inlined = batch
        self.count += len(kinds)
        if self.count > MAX_STORE_KEYS:
            raise BudgetExceeded(
                f"{self._uri} has more than the limit of {MAX_STORE_KEYS} chunks; use shards"
            )
        known = {path: self._values.append(path.encode()) for path in dict.fromkeys(paths)}
        values = np.fromiter(map(known.__getitem__, paths), np.int64)
        values[list(inlined)] = list(map(self._values.append, inlined.values()))
        positions = positions.astype(np.int64)[:, : len(self._grid)]
        numbers = positions @ np.array(self._strides, np.int64)
        # An array that has shrunk may keep chunks beyond its edge.
        self._numbers.append(np.where((positions < self._grid).all(axis=1), numbers, -1))
        self._pieces.append(
            np.stack([kinds, values, offsets, lengths], 1, dtype=np.int64, casting="unsafe")
        )

    def finish(self) -> None:
        self._by_number = SortedIntegers(np.concatenate(self._numbers))
        self._rows = np.concatenate(self._pieces)
        del self._numbers, self._pieces
        self.checked = bytearray(self.count)  # by row, for virtual chunks

    def find(self, position: Shape) -> ChunkPlace | None:
        if len(position) != len(self._grid) or not all(map(int.__lt__, position, self._grid)):
            return None
        for row in self._by_number.rows_of(sum(map(int.__mul__, position, self._strides))):
            kind, value, offset, length = self._rows[row].tolist()
            return ChunkPlace(row, kind, self._values[value], offset, length)
        return None
