"""Reads the metadata of one array or group."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from damacy.agent import AgentError, Blob, TransferError
from damacy.agent.errors import AccessDenied
from damacy.errors import DamacyError, NotFound
from damacy.formats import is_group, parse_array
from damacy.formats.cf import PACKING_ATTRIBUTES
from damacy.formats.metadata import ArrayMetadata
from damacy.store.documents import (
    Document,
    as_object,
    may_mean_absent,
    naming,
    read_document,
    read_optional,
)
from damacy.store.netcdf import settle_shuffle
from damacy.store.other_formats import format_of_file
from damacy.store.requests import Requests

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
_CHUNK_KEY = re.compile(r"(?<!/)(?:/(?:c|(?:c\.)?[0-9][0-9.]*)){1,32}$")


class NoListings(TransferError):
    """The store cannot say what a folder holds."""


@dataclass(frozen=True)
class Node:
    uri: str
    document_uri: str
    document: dict[str, Any]
    document_blob: Blob

    @property
    def is_group(self) -> bool:
        return self.document_uri.endswith(".zgroup") or is_group(self.document)

    def array(self) -> ArrayMetadata:
        with naming(self.document_uri):
            return parse_array(self.document)


def node_uri(uri: str) -> str:
    """People also name a node by its metadata file."""
    parent, _, name = uri.rpartition("/")
    return parent if name in (*_DOCUMENTS, ".zattrs") else uri


def read_node(requests: Requests, uri: str, *, is_guess: bool = False) -> Node | None:
    """With `is_guess`, a store that denies absent keys may say in that way that there is none."""
    denials: dict[str, AccessDenied] = {}
    node = None
    for name in _DOCUMENTS:
        try:
            found = read_document(requests, f"{uri}/{name}")
        except AccessDenied as denial:
            if denial.is_outage:
                raise
            denials[f"{uri}/{name}"] = denial
            continue
        except TransferError:
            if isinstance(requests.stat([uri])[0], Blob):
                raise _is_a_file(requests, uri) from None
            raise
        if found:
            node = Node(uri, f"{uri}/{name}", found[1], found[0])
            break
    if denials:
        denied, first = next(iter(denials.items()))
        if not ((node or is_guess) and may_mean_absent(requests, denied, first)):
            raise first
    if node and node.document.get("zarr_format") == 2:
        settle_shuffle(requests, uri, node.document)
    return node


def read_attributes(requests: Requests, node: Node) -> Document:
    if node.document_uri.endswith("zarr.json"):
        return Document(as_object(node.document.get("attributes")))
    return read_optional(requests, f"{node.uri}/.zattrs")


def stated_packing(node: Node, attributes: dict[str, Any]) -> str:
    """All that says how an array's values are packed by the CF conventions, to compare it."""
    fill = node.document.get("fill_value") if node.document.get("zarr_format") == 2 else None
    return json.dumps([fill, *map(attributes.get, PACKING_ATTRIBUTES)])


def consolidated_paths(requests: Requests, group: Node) -> list[str]:
    """The members that it had when its metadata was consolidated. The copy's rest may be stale."""
    if group.document_uri.endswith("zarr.json"):
        inline = as_object(group.document.get("consolidated_metadata"))
        return list(as_object(inline.get("metadata")))
    copy = read_optional(requests, f"{group.uri}/.zmetadata").content or {}
    keys = [key.rpartition("/") for key in as_object(copy.get("metadata"))]
    return [path for path, _, name in keys if name in _DOCUMENTS]


def children(requests: Requests, uri: str, limit: int) -> list[str]:
    """The folders in a folder. Raises where a lack of them may only be a lack of listings."""
    names = requests.children(uri, limit)
    if not names and not requests.has_listings(uri):
        raise NoListings(f"cannot list {uri}: a web server has no listings")
    return names


def _is_a_file(requests: Requests, uri: str) -> NotFound:
    fix = enclosing_array(requests, uri) or format_of_file(requests, uri)
    fix = fix or "unpack it if it is an archive other than zip"
    return NotFound(f"{uri} is a file, and a Zarr array is a folder; {fix}")


def enclosing_array(requests: Requests, uri: str) -> str | None:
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
