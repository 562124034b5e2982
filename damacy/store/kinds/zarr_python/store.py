"""Reads any store of zarr-python's through its own async interface, on zarr-python's event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

import zarr.abc.store
from zarr.core.buffer.cpu import buffer_prototype
from zarr.core.sync import sync

from damacy.agent import Blob, TransferError
from damacy.agent.backend import NO_VERSION
from damacy.agent.errors import TransferTimeout
from damacy.errors import DamacyError
from damacy.formats.limits import MAX_METADATA_BYTES
from damacy.store.kinds.interface import Extent, Located, Span, Store, changed, copied_uri
from damacy.store.kinds.tables import DOCUMENT_NAMES

Result = TypeVar("Result")

_AT_ONCE = 64  # requests of one call
_KEPT_BYTES = 256 << 20


class ZarrPythonStore(Store):
    mover = "zarr-python"
    version = NO_VERSION  # its interface has none

    def __init__(self, root: str, store: Any, timeout_s: float | None) -> None:
        self.root = root
        self._store = store
        self._timeout_s = timeout_s
        # Most stores tell a size only by reading all. That is kept for the read that follows.
        self._tells_sizes = type(store).getsize is not zarr.abc.store.Store.getsize
        self._kept: dict[str, bytes] = {}
        self._kept_bytes = 0
        self._lock = threading.Lock()

    def locate(self, uris: Sequence[str], again: bool = False) -> list[Located]:
        sizes = self.run_each(self._size, uris)
        return [
            Extent.copied(uri, size, self.version) if isinstance(size, int) else size
            for uri, size in zip(uris, sizes, strict=True)
        ]

    def read(self, uri: str, span: slice) -> tuple[Extent, bytes] | None:
        is_document = not span.start and (span.stop is None or span.stop > MAX_METADATA_BYTES)
        if is_document or not self._tells_sizes:
            content = self.run(uri, self.get(uri))
            if content is None:
                return None
            return Extent.copied(uri, len(content), self.version), content[span]
        if (size := self.run(uri, self._size(uri))) is None:
            return None
        extent, (start, stop, _) = Extent.copied(uri, size, self.version), span.indices(size)
        return extent, bytes(self.copy(extent.blob, [(start, stop)])[0]) if start < stop else b""

    def copy(self, blob: Blob, spans: Sequence[Span]) -> Sequence[bytes | memoryview]:
        uri = copied_uri(blob)
        found: Sequence[bytes | TransferError | None]
        if spans == [(0, blob.size)]:  # with no range, so that a longer one is noticed
            found = [self._take_kept(uri) or self.run(uri, self.get(uri))]
        else:
            found = self.run_each(lambda _, span: self.get(uri, *span), [uri] * len(spans), spans)
        contents = []
        for (start, stop), content in zip(spans, found, strict=True):
            if not isinstance(content, bytes) or len(content) != stop - start:
                raise content if isinstance(content, TransferError) else changed(uri)
            contents.append(content)
        return contents

    def children(self, uri: str, limit: int) -> list[str]:
        """It lists files too, which then turn out to hold nothing."""

        async def listed() -> list[str]:
            names = set()
            async for name in self._store.list_dir(self.key_of(uri)):
                names.add(name.strip("/"))
                if len(names) > limit + len(DOCUMENT_NAMES):
                    break
            return sorted(names - {*DOCUMENT_NAMES, ".zmetadata", "", ".", ".."})[:limit]

        return self.run(uri, listed()) if self._store.supports_listing else []

    def has_listings(self, uri: str) -> bool:
        return bool(self._store.supports_listing)

    async def get(self, uri: str, start: int = 0, stop: int | None = None) -> bytes | None:
        span = None if stop is None else zarr.abc.store.RangeByteRequest(start, stop)
        found = await self._store.get(self.key_of(uri), buffer_prototype, span)
        return None if found is None else bytes(found.to_bytes())

    def run(self, uri: str, call: Coroutine[Any, Any, Result]) -> Result:
        try:
            return sync(call, timeout=self._timeout_s)
        except DamacyError:
            raise
        except Exception as error:  # a store may raise any kind
            raise explained(uri, error) from error

    def run_each(
        self, job: Callable[..., Awaitable[Result]], uris: Sequence[str], *columns: Sequence[Any]
    ) -> list[Result | TransferError]:
        """`job(uri, ...)` for each row, all at once."""
        turns = asyncio.Semaphore(_AT_ONCE)

        async def run_one(uri: str, *rest: object) -> Result | TransferError:
            try:
                async with turns:
                    return await job(uri, *rest)
            except Exception as error:
                return explained(uri, error)

        async def run_all() -> list[Result | TransferError]:
            return await asyncio.gather(*map(run_one, uris, *columns))

        return self.run(uris[0], run_all()) if uris else []

    async def _size(self, uri: str) -> int | None:
        key = self.key_of(uri)
        if not self._tells_sizes:
            self._keep(uri, content := await self.get(uri))
            return None if content is None else len(content)
        try:
            size = int(await self._store.getsize(key))
        except (FileNotFoundError, KeyError):
            return None
        return size if size or await self._store.exists(key) else None  # Icechunk gives 0

    def _keep(self, uri: str, content: bytes | None) -> None:
        self._take_kept(uri)
        with self._lock:
            if content:
                self._kept[uri] = content
                self._kept_bytes += len(content)
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= len(self._kept.pop(next(iter(self._kept))))

    def _take_kept(self, uri: str) -> bytes:
        with self._lock:
            content = self._kept.pop(uri, b"")
            self._kept_bytes -= len(content)
            return content


def explained(uri: str, error: BaseException) -> TransferError:
    if isinstance(error, TimeoutError):
        return TransferTimeout(f"cannot read {uri}: its store does not answer")
    if isinstance(error, DamacyError):
        return TransferError(str(error))
    return TransferError(f"cannot read {uri}: {summary(error)}")


def summary(error: BaseException) -> str:
    """Icechunk goes on with a backtrace."""
    words = str(error).partition("context:")[0].replace("|", " ").split()
    return f"{type(error).__name__}: {' '.join(words).removeprefix('x ')}"
