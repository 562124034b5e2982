"""zarr-python's view of an array that our backends reach."""

from __future__ import annotations

import asyncio
import json
import warnings
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import StorePath

from damacy.agent.uris import uri_below
from damacy.store.documents import read_optional
from damacy.store.netcdf import settle_shuffle
from damacy.store.nodes import Node
from damacy.store.requests import Requests

_THREADS = 16


class _ReadOnlyStore(Store):
    """Through our backends, so that zarr-python has the same addresses and credentials."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, requests: Requests, uri: str) -> None:
        super().__init__(read_only=True)
        self._requests, self._uri = requests, uri
        # Not the loop's own threads: a request may wait for a store that needs one of those.
        self._threads = ThreadPoolExecutor(_THREADS)

    def _in_thread(self, job: Callable[..., Any], *arguments: object) -> Awaitable[Any]:
        return asyncio.wrap_future(self._threads.submit(job, *arguments))

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        content = await self._in_thread(self._content, key, _as_slice(byte_range))
        return None if content is None else prototype.buffer.from_bytes(content)

    def _content(self, key: str, span: slice) -> bytes | None:
        requests, uri = self._requests, uri_below(self._uri, key)
        if key == ".zattrs":  # they have no say in the voxels, and an absent one may be denied
            return None
        if key == ".zarray" and (document := read_optional(requests, uri).content):
            settle_shuffle(requests, self._uri, document)  # which zarr-python misreads
            return json.dumps(document).encode()[span]
        found = requests.fetch(uri, span)
        return found[1] if found else None

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, span) for key, span in key_ranges]

    async def exists(self, key: str) -> bool:
        return bool(
            await self._in_thread(self._requests.fetch, uri_below(self._uri, key), slice(1))
        )

    def __eq__(self, other: object) -> bool:
        return self is other

    def _refuse(self, *arguments: object) -> NoReturn:
        raise NotImplementedError("this store is only read, key by key")

    set = delete = list = list_prefix = list_dir = _refuse  # type: ignore[assignment]


def _as_slice(request: ByteRequest | None) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    return slice(
        request.offset if isinstance(request, OffsetByteRequest) else -request.suffix, None
    )


def array_of_node(requests: Requests, node: Node) -> Any:
    """From the metadata that was read and checked, and not from a second reading of it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = StorePath(_ReadOnlyStore(requests, node.uri))
        return zarr.Array.from_dict(path, node.document)


def open_through(requests: Requests, uri: str, zarr_format: Any) -> Any:
    with warnings.catch_warnings():  # its remarks on unusual formats are for those who write them
        warnings.simplefilter("ignore")
        return zarr.open_array(_ReadOnlyStore(requests, uri), mode="r", zarr_format=zarr_format)
