"""Reads the array at a location, or says what is there in its place."""

from __future__ import annotations

import itertools

from damacy.agent import Blob, TransferError
from damacy.errors import NotFound, StorageError
from damacy.store.nodes import Node, enclosing_array, read_node
from damacy.store.other_formats import format_of_file, format_of_folder
from damacy.store.requests import Requests
from damacy.store.walk import walk_listings

# Notepad adds ".txt", and Explorer hides it.
_MISNAMED = {"zarr.json.txt": "zarr.json", ".zarray.txt": ".zarray", "zarr.JSON": "zarr.json"}
_MAX_FOLDERS_FOR_A_HINT = 256
_ARRAYS_IN_A_HINT = 12


def read_root(requests: Requests, uri: str) -> tuple[str, Node | None]:
    """What a user names, in whichever store it lies; and the URI under which it is read there."""
    mounts = requests.mounts
    uri = mounts.resolve(uri)
    try:
        if node := read_node(requests, uri):
            return uri, node
    except (NotFound, TransferError) as error:
        if not (may_lie_in_a_store(error) and (found := mounts.search(uri))):
            raise
    else:
        if not (found := mounts.search(uri)):
            return uri, None
    return found, read_node(requests, found)


def may_lie_in_a_store(found: object) -> bool:
    """By what was found in place of a node. A path through a file is absent, denied or an error."""
    if isinstance(found, StorageError | TransferError):
        return not found.is_outage
    return found is None or isinstance(found, NotFound)


def read_array_node(requests: Requests, uri: str) -> Node:
    uri, node = read_root(requests, uri)
    if node and not node.is_group:
        return node
    if node:
        arrays = _arrays_in(requests, uri)
        fix = f"add the path of an array in it: {arrays}" if arrays else "check the path"
        raise NotFound(f"{uri} is a group, not an array; {fix}")
    raise no_node(requests, uri)


def no_node(requests: Requests, uri: str) -> NotFound:
    """For a location that has no metadata file: says what is there instead."""
    if arrays := _arrays_in(requests, uri):
        return NotFound(
            f"{uri} holds no zarr.json or .zarray; add the path of an array in it: {arrays}"
        )
    fix = (
        _misnamed_document(requests, uri)
        or enclosing_array(requests, uri)
        or format_of_folder(requests, uri)
        or format_of_file(requests, uri)  # an object store has nothing under a file, and no error
        or "check the path"
    )
    return NotFound(f"{uri} holds no zarr.json or .zarray; {fix}")


def _arrays_in(requests: Requests, uri: str) -> str:
    below = walk_listings(requests, uri, _MAX_FOLDERS_FOR_A_HINT)
    arrays = (path for path, each in below if isinstance(each, Node) and not each.is_group)
    names = list(itertools.islice(arrays, _ARRAYS_IN_A_HINT + 1))
    return ", ".join(names[:_ARRAYS_IN_A_HINT]) + (", ..." if names[_ARRAYS_IN_A_HINT:] else "")


def _misnamed_document(requests: Requests, uri: str) -> str | None:
    found = requests.stat([f"{uri}/{name}" for name in _MISNAMED])
    for (name, right), blob in zip(_MISNAMED.items(), found, strict=True):
        if isinstance(blob, Blob):
            return f"rename its {name} to {right}"
    return None
