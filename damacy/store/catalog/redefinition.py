"""Notices an array that was made anew during a run, whose files the old metadata would misread."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future

from damacy.agent import AgentClosed, AgentError, Blob
from damacy.errors import DamacyError, StorageError
from damacy.store.catalog.arrays import ArrayEntry, storage_format
from damacy.store.nodes import read_attributes, read_node, stated_packing
from damacy.store.requests import Requests


class Packings:
    """A loader takes an array's CF packing from its attributes once, and then relies on it."""

    def __init__(self, requests: Requests) -> None:
        self.stated: Mapping[str, str] = {}  # by URI
        self._requests = requests
        self._compared: dict[str, tuple[Blob | None, str]] = {}  # the attributes' file, with what

    def start_checks(self, arrays: Iterable[ArrayEntry]) -> dict[ArrayEntry, Future[None]]:
        """That of an array which is now packed in another way raises."""
        stated, start = self.stated, self._requests.start
        return {a: start(self._check, a, stated[a.uri]) for a in arrays if a.uri in stated}

    def _check(self, array: ArrayEntry, stated: str) -> None:
        uri, requests = array.uri, self._requests
        name = ".zattrs" if array.metadata.zarr_format == 2 else "zarr.json"
        (blob,) = requests.stat([f"{uri}/{name}"], again=True)
        if isinstance(blob, Exception):
            raise blob
        is_weak = blob and blob.version.is_weak
        if self._compared.get(uri) == (blob, stated) and not is_weak:
            return
        if not (node := read_node(requests, uri)):
            raise _removed(array)
        if stated_packing(node, read_attributes(requests, node).content or {}) != stated:
            raise StorageError(
                f"{uri} changed while in use: it has another scale_factor, add_offset, _Unsigned"
                " or missing value than when it was opened; open it again, and make a new loader"
            )
        self._compared[uri] = blob, stated


def check_documents(
    requests: Requests, arrays: Sequence[ArrayEntry]
) -> dict[ArrayEntry, Exception]:
    """The error of each array that has changed, other than by growing or in its attributes."""
    faults: dict[ArrayEntry, Exception] = {}
    blobs = requests.stat([array.document.uri for array in arrays], again=True)
    for array, blob in zip(arrays, blobs, strict=True):
        if isinstance(blob, Exception):
            faults[array] = blob
        elif not isinstance(blob, Blob) or blob != array.document or blob.version.is_weak:
            try:
                _compare(requests, array)
            except AgentClosed:
                raise
            except (AgentError, DamacyError) as error:
                faults[array] = error
    return faults


def _compare(requests: Requests, array: ArrayEntry) -> None:
    node = read_node(requests, array.uri)
    if not node:
        raise _removed(array)
    old, new = array.metadata, None if node.is_group else node.array()
    is_same = new and storage_format(new) == storage_format(old)
    names = node.document.get("dimension_names")
    if names and array.dimension_names not in (None, names):
        is_same = False
    if not (new and is_same and all(map(operator.ge, new.shape, old.shape))):
        raise StorageError(
            f"{array.uri} changed while in use: it has shrunk, or has another type, chunk shape,"
            " fill value, codec or order of axes; make a new loader or pipeline"
        )
    array.document = node.document_blob


def _removed(array: ArrayEntry) -> StorageError:
    return StorageError(f"{array.uri} was removed or unmounted while in use")
