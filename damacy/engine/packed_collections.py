"""Names to a rank group the chunks that lie in an archive, behind references or in Icechunk.

A peer asks for a key, and the owner finds it through its own store, with its own trust.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from damacy.agent import Blob
from damacy.agent.chunks.pieces import Collection
from damacy.store.catalog.arrays import ArrayEntry
from damacy.store.kinds.interface import Extent, Store, is_copied


def with_key(
    collection: Collection | None,
    array: ArrayEntry,
    number: int,
    blob: Blob,
    server_of: Callable[[str], str],
) -> Collection | None:
    """For one file of the array. Bytes that only a store can give are not shared."""
    if collection is None or is_copied(blob):
        return None
    key = array.metadata.key_encoding.key(array.file_position(number))
    return collection._replace(key=key, server=server_of(blob.uri))


def blobs_of(store: Store, array_uri: str, keys: Sequence[str]) -> list[Blob | None]:
    found = store.locate([f"{array_uri}/{key}" for key in keys])
    blobs = (each.blob if isinstance(each, Extent) else None for each in found)
    return [None if blob is None or is_copied(blob) else blob for blob in blobs]
