"""The store in which each key is a file or an object. The others read their own files with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from damacy.agent import Agent, Backend, Blob, TransferError
from damacy.agent.uris import scheme_of
from damacy.agent.workers import Workers
from damacy.store.kinds.interface import Extent, Located, Store, changed

Item = TypeVar("Item")
Result = TypeVar("Result")
_Found = list[Blob | TransferError | None]

_PIECE_BYTES = 8 << 20


class PlainStore(Store):
    root = ""

    def __init__(self, agent: Agent, workers: Workers) -> None:
        self.agent = agent
        self._workers = workers

    def locate(self, uris: Sequence[str], again: bool = False) -> list[Located]:
        return _extents(self.stat(uris, again))

    def locate_to_read(self, uris: Sequence[str], nbytes: int) -> list[Located]:
        return _extents(self._ask(uris, lambda backend, some: backend.stat_to_read(some, nbytes)))

    def read(self, uri: str, span: slice) -> tuple[Extent, bytes] | None:
        found = self.agent.backend(uri).fetch(uri, span)
        return found and (Extent.whole(found[0]), found[1])

    def children(self, uri: str, limit: int) -> list[str]:
        return self.agent.backend(uri).children(uri, limit)

    def request_bytes(self, uri: str) -> int:
        return self.agent.backend(uri).request_bytes

    def has_listings(self, uri: str) -> bool:
        """An Azure blob's URL may have them, which shows when it lists something."""
        return scheme_of(uri) not in ("http", "https")

    def stat(self, uris: Sequence[str], again: bool = False) -> _Found:
        return self._ask(uris, lambda each, some: (each.stat_again if again else each.stat)(some))

    def _ask(self, uris: Sequence[str], ask: Callable[[Backend, list[str]], _Found]) -> _Found:
        by_scheme = defaultdict(list)
        for uri in uris:
            by_scheme["" if uri[:1] == "/" else scheme_of(uri)].append(uri)
        found: dict[str, Blob | TransferError | None] = {}
        for some in by_scheme.values():
            found.update(zip(some, ask(self.agent.backend(some[0]), some), strict=True))
        return list(map(found.__getitem__, uris))

    def current(self, uri: str) -> Blob:
        """The present version of a file that was there before."""
        (blob,) = self.stat([uri], again=True)
        if not isinstance(blob, Blob):
            raise blob or TransferError(f"{uri} was removed or unmounted while in use")
        return blob

    def read_range(self, blob: Blob, start: int, stop: int) -> tuple[Blob, bytes]:
        """Also gives the blob as it was seen. Raises if that is another version for certain."""
        found = self.agent.backend(blob.uri).fetch(blob.uri, slice(start, stop))
        if not found or blob.has_changed(*found[0][1:]):
            raise changed(blob.uri)
        return found

    def read_extent(self, extent: Extent, span: slice) -> tuple[Extent, bytes]:
        start, stop, _ = span.indices(extent.length)
        if start >= stop:
            return extent, b""
        return extent, self.read_range(extent.blob, extent.offset + start, extent.offset + stop)[1]

    def pieces(self, blob: Blob, start: int, stop: int) -> Iterator[bytes]:
        for first in range(start, stop, _PIECE_BYTES):
            yield self.read_range(blob, first, min(first + _PIECE_BYTES, stop))[1]

    def each(
        self, job: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result | Exception]:
        """Run `job` on all items at once. It may not call `each`."""
        return each_on(self._workers, job, items)


def _extents(found: _Found) -> list[Located]:
    return [Extent(each, 0, each.size) if isinstance(each, Blob) else each for each in found]


def each_on(
    workers: Workers, job: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result | Exception]:
    results: list[Result | Exception] = []
    for future in [workers.submit(job, item) for item in items]:
        error = future.exception()
        results.append(error if isinstance(error, Exception) else future.result())
    return results
