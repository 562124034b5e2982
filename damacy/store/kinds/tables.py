"""Tables for millions of keys, with no Python object for each. Lookups keep the GIL."""

from __future__ import annotations

import bisect
import weakref
from array import array
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from damacy.agent import Blob
from damacy.store.kinds.plain import PlainStore

Table = TypeVar("Table")

DOCUMENT_NAMES = "zarr.json", ".zarray", ".zgroup", ".zattrs"
_MAX_DEPTH = 64  # of folders; each takes memory for its whole path

_in_use = weakref.WeakValueDictionary[tuple[str, Blob], Any]()  # with the blob's server


def table_of(files: PlainStore, blob: Blob, load: Callable[[PlainStore, Blob], Table]) -> Table:
    """What `load` makes of this version of a file, unless someone in the process still has that."""
    key = files.agent.server_of(blob.uri), blob
    table: Table | None = None if blob.version.is_weak else _in_use.get(key)
    if table is None:
        table = _in_use[key] = load(files, blob)
    return table


class ByteStrings:
    """A list of them, end to end."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._ends = array("q", [0])

    def append(self, content: bytes) -> int:
        """Returns its number."""
        self._bytes += content
        self._ends.append(len(self._bytes))
        return len(self._ends) - 2

    def __getitem__(self, number: int) -> bytes:
        return bytes(self._bytes[self._ends[number] : self._ends[number + 1]])


class SortedIntegers:
    """Finds the rows of a column that hold a value."""

    def __init__(self, column: Any) -> None:
        values = np.asarray(column, np.int64)
        order = values.argsort(kind="stable")
        self._values, self._rows = values[order].data, order.astype(np.int32).data

    def rows_of(self, value: int) -> list[int]:
        first = stop = bisect.bisect_left(self._values, value)
        while stop < len(self._values) and self._values[stop] == value:
            stop += 1
        return self._rows[first:stop].tolist()


class Folders:
    """The folders that lead to metadata. Those of chunks may be as many as the chunks."""

    def __init__(self) -> None:
        self._children: dict[str, set[str]] = {}
        self._nodes: set[str] = set()

    def add(self, key: str) -> None:
        *names, last = key.split("/", _MAX_DEPTH)
        if last not in DOCUMENT_NAMES or not {"", ".", "..", "__MACOSX"}.isdisjoint(names):
            return
        path = ""
        for name in names:
            self._children.setdefault(path, set()).add(name)
            path = f"{path}/{name}" if path else name
        self._nodes.add(path)

    def __contains__(self, path: str) -> bool:
        return path in self._nodes or path in self._children

    def children(self, path: str, limit: int) -> list[str]:
        return sorted(self._children.get(path, ()))[:limit]

    def top(self) -> str:
        """The deepest folder that holds all metadata."""
        path = ""
        while path not in self._nodes and len(names := self._children.get(path, ())) == 1:
            path = "/".join(filter(None, [path, *names]))
        return path
