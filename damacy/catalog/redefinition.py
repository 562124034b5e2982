"""Notices an array that was made anew during a run, whose files the old metadata would misread."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from damacy.agent import AgentClosed, AgentError, Blob
from damacy.catalog.arrays import Array, storage_format
from damacy.catalog.nodes import read_node
from damacy.catalog.requests import Requests
from damacy.errors import DamacyError, StorageError


def check_documents(requests: Requests, arrays: Sequence[Array]) -> dict[Array, Exception]:
    """The error of each array that has changed, other than by growing or in its attributes."""
    faults: dict[Array, Exception] = {}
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


def _compare(requests: Requests, array: Array) -> None:
    node = read_node(requests, array.uri)
    if not node:
        raise StorageError(f"{array.uri} was removed or unmounted while in use")
    old, new = array.metadata, None if node.is_group else node.array()
    is_same = new and storage_format(new) == storage_format(old)
    if not (new and is_same and all(map(operator.ge, new.shape, old.shape))):
        raise StorageError(
            f"{array.uri} changed while in use: it has shrunk, or has another type, chunk shape,"
            " fill value or codec; make a new loader or pipeline"
        )
    array.document = node.document_blob
