"""A bounded cache in which concurrent misses on one key share one load."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from itertools import filterfalse
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    nbytes: int


Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value", bound=Sized)


class LruCache(Generic[Key, Value]):
    """Drops the least recently used entries when it has too many, or too many bytes."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self.evictions = 0
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Key, Value] = OrderedDict()
        self._nbytes = 0
        self._loading: dict[Key, Future[dict[Key, Value | Exception]]] = {}
        self._lock = threading.Lock()

    def get_all(
        self, keys: Sequence[Key], load: Callable[[list[Key]], Sequence[Value | Exception]]
    ) -> tuple[list[Value], int]:
        """The values, and how many were loaded for this call. Raises the first key's error.

        `load` gives an error per key, so that a bad one fails only those who asked for it.
        """
        with self._lock, contextlib.suppress(KeyError):  # the usual case, without a Python loop
            if 2 * len(self._entries) > self._max_entries or 2 * self._nbytes > self._max_bytes:
                deque(map(self._entries.move_to_end, keys), maxlen=0)  # order matters only now
            return list(map(self._entries.__getitem__, keys)), 0

        found, count = self._get(keys, load)
        values = []
        for value in found:
            if isinstance(value, Exception):
                raise value
            values.append(value)
        return values, count

    def get_each(
        self, keys: Sequence[Key], load: Callable[[list[Key]], Sequence[Value | Exception]]
    ) -> list[Value | Exception]:
        """As `get_all`, with an error in the place of its value."""
        return self._get(keys, load)[0]

    def grow(self, key: Key, value: Value, nbytes: int) -> None:
        """Account for memory that a value has gained."""
        with self._lock:
            value.nbytes += nbytes
            if self.holds(key, value):
                self._nbytes += nbytes
                self._evict()

    @property
    def count(self) -> int:
        return len(self._entries)

    def holds(self, key: Key, value: Value) -> bool:
        return self._entries.get(key) is value

    def keep_only(self, is_wanted: Callable[[Key], bool]) -> None:
        with self._lock:
            for key in list(filterfalse(is_wanted, self._entries)):
                self._nbytes -= self._entries.pop(key).nbytes

    def replace(self, key: Key, old: Value, new: Value) -> None:
        """Unless `old` has gone already."""
        with self._lock:
            if self.holds(key, old):
                self._entries[key] = new
                self._nbytes += new.nbytes - old.nbytes
                self._evict()

    def _get(
        self, keys: Sequence[Key], load: Callable[[list[Key]], Sequence[Value | Exception]]
    ) -> tuple[list[Value | Exception], int]:
        own: Future[dict[Key, Value | Exception]] = Future()
        found: list[Value | Future[dict[Key, Value | Exception]]] = []
        missing = []
        with self._lock:
            for key in keys:
                if (entry := self._entries.get(key)) is not None:
                    self._entries.move_to_end(key)
                    found.append(entry)
                    continue
                if key not in self._loading:
                    self._loading[key] = own
                    missing.append(key)
                found.append(self._loading[key])
        if missing:
            own.set_result(self._load(missing, load))
        pairs = zip(keys, found, strict=True)
        values = [each.result()[key] if isinstance(each, Future) else each for key, each in pairs]
        return values, len(missing)

    def _load(
        self, keys: list[Key], load: Callable[[list[Key]], Sequence[Value | Exception]]
    ) -> dict[Key, Value | Exception]:
        try:
            loaded = dict(zip(keys, load(keys), strict=True))
        except Exception as error:
            loaded = dict.fromkeys(keys, error)
        with self._lock:
            for key, value in loaded.items():
                del self._loading[key]
                if not isinstance(value, Exception):
                    self._entries[key] = value
                    self._nbytes += value.nbytes
            self._evict()
        return loaded

    def _evict(self) -> None:
        while len(self._entries) > self._max_entries or self._nbytes > self._max_bytes:
            self._nbytes -= self._entries.popitem(last=False)[1].nbytes
            self.evictions += 1
