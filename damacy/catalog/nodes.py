"""Finds arrays and groups in a store."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from damacy.agent import AgentError, Blob, TransferError
from damacy.catalog.requests import Requests
from damacy.errors import BudgetExceeded, DamacyError, NotFound
from damacy.formats import is_group, parse_array, parse_document
from damacy.formats.limits import MAX_METADATA_BYTES
from damacy.formats.metadata import ArrayMetadata

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
# Notepad adds ".txt", and Explorer hides it.
_MISNAMED = {"zarr.json.txt": "zarr.json", ".zarray.txt": ".zarray", "zarr.JSON": "zarr.json"}
_CHUNK_KEY = re.compile(r"(?<!/)(?:/(?:c|(?:c\.)?[0-9][0-9.]*)){1,32}$")
_MAX_FOLDERS_FOR_A_HINT = 256
_ARRAYS_IN_A_HINT = 12


@dataclass(frozen=True)
class Node:
    uri: str
    document_uri: str
    document: dict[str, Any]

    @property
    def is_group(self) -> bool:
        return self.document_uri.endswith(".zgroup") or is_group(self.document)

    def array(self) -> ArrayMetadata:
        with naming(self.document_uri):
            return parse_array(self.document)


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Say in an error where it arose."""
    try:
        yield
    except DamacyError as error:
        raise type(error)(f"{place}: {error}") from None


def node_uri(uri: str) -> str:
    """People also name a node by its metadata file."""
    parent, _, name = uri.rpartition("/")
    return parent if name in (*_DOCUMENTS, ".zattrs") else uri


def read_node(requests: Requests, uri: str) -> Node | None:
    for name in _DOCUMENTS:
        try:
            found = requests.fetch(f"{uri}/{name}", slice(MAX_METADATA_BYTES + 1))
        except TransferError:
            if isinstance(requests.stat([uri])[0], Blob):
                fix = _enclosing_array(requests, uri) or "unpack it if it is an archive"
                raise NotFound(f"{uri} is a file, and a Zarr array is a folder; {fix}") from None
            raise
        if found:
            with naming(found[0].uri):
                return Node(uri, found[0].uri, parse_document(found[1]))
    return None


def read_array_node(requests: Requests, uri: str) -> Node:
    node = read_node(requests, uri)
    if node and not node.is_group:
        return node
    below = walk(requests, uri, _MAX_FOLDERS_FOR_A_HINT)
    arrays = (path for path, each in below if isinstance(each, Node) and not each.is_group)
    names = list(itertools.islice(arrays, _ARRAYS_IN_A_HINT + 1))
    listed = ", ".join(names[:_ARRAYS_IN_A_HINT]) + (", ..." if names[_ARRAYS_IN_A_HINT:] else "")
    problem = "is a group, not an array" if node else "holds no zarr.json or .zarray"
    fix = f"add the path of an array in it: {listed}" if names else "check the path"
    if not node and not names:
        fix = _misnamed_document(requests, uri) or _enclosing_array(requests, uri) or fix
    raise NotFound(f"{uri} {problem}; {fix}")


def _misnamed_document(requests: Requests, uri: str) -> str | None:
    found = requests.stat([f"{uri}/{name}" for name in _MISNAMED])
    for (name, right), blob in zip(_MISNAMED.items(), found, strict=True):
        if isinstance(blob, Blob):
            return f"rename its {name} to {right}"
    return None


def _enclosing_array(requests: Requests, uri: str) -> str | None:
    """For the path of a chunk, or of a folder of chunks. Only such parts of it are dropped."""
    parent = _CHUNK_KEY.sub("", uri)
    for part in uri[len(parent) :].split("/")[1:]:
        with suppress(DamacyError, AgentError):
            found = [requests.stat([f"{parent}/{name}"])[0] for name in _DOCUMENTS[:2]]
            if any(isinstance(blob, Blob) for blob in found):
                node = read_node(requests, parent)
                if node and not node.is_group:
                    return f"name the array that it lies in, {parent}"
        parent += f"/{part}"
    return None


def walk(
    requests: Requests, root: str, max_folders: int
) -> Iterator[tuple[str, Node | DamacyError | TransferError]]:
    """The nodes under `root`, breadth first, each with its path from there.

    If there are more than `max_folders`, the last item is a BudgetExceeded.
    """
    folders, left = deque([""]), max_folders
    while folders:
        parent = folders.popleft()
        try:
            names = requests.children(f"{root}/{parent}".rstrip("/"), left + 1)
        except TransferError as error:
            yield parent.rstrip("/"), error
            continue
        for path in (parent + name for name in names[:left]):
            try:
                node = read_node(requests, f"{root}/{path}")
            except (DamacyError, TransferError) as error:
                yield path, error
                continue
            if node:
                yield path, node
            if not node or node.is_group:  # some writers leave out the groups' metadata
                folders.append(f"{path}/")
        left -= len(names)
        if left < 0:
            yield "", BudgetExceeded(f"what lies past {max_folders} folders; name a folder in it")
            return
