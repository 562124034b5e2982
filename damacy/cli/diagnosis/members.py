"""The arrays of a hierarchy, and what an incomplete copy of it lacks."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from damacy.agent import AgentError, Blob
from damacy.agent.uris import scheme_of
from damacy.catalog.nodes import Node, naming, read_node, walk
from damacy.catalog.requests import Requests
from damacy.errors import DamacyError, NotFound
from damacy.formats import parse_document
from damacy.formats.limits import MAX_METADATA_BYTES
from damacy.training.ome import Ome, is_inner_path

Members = dict[str, Node | Exception]  # by path from the root, which is ""

MAX_FOLDERS = 1_000_000
_INDEX = "(?:0|[1-9][0-9]{0,18})"
_INDEX_NAME, _CHUNK_NAME = re.compile(_INDEX), re.compile(rf"(?:c\.)?{_INDEX}(?:\.{_INDEX})*")
_FIRST_CHUNKS = [prefix + ".".join("0" * rank) for rank in range(1, 9) for prefix in ("", "c.")]


def arrays_under(requests: Requests, root: str, top: Node | None) -> list[Node | Exception]:
    """An error stands for each that is missing, or whose metadata cannot be read."""
    members: Members = {"": top} if top else {}
    listed = list(walk(requests, root, MAX_FOLDERS))
    unlisted = [node for path, node in listed if not path]  # faults of the root's own listing
    members |= {path: node for path, node in listed if path}
    if members and not unlisted:
        members |= dict(_chunks_without_metadata(requests, root, members))
    _add_declared(requests, root, members)
    return [node for node in (*members.values(), *unlisted) if not _is_group(node)]


def _is_group(member: Node | Exception) -> bool:
    return isinstance(member, Node) and member.is_group


def _joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def _add_declared(requests: Requests, root: str, members: Members) -> None:
    """They are looked up by name, so they are found on a web server too."""
    waiting = deque(members)
    while waiting:
        group = members[parent := waiting.popleft()]
        if not (isinstance(group, Node) and group.is_group):
            continue
        try:
            declared = _declared(requests, group)
        except (DamacyError, AgentError) as error:
            members[parent] = error
            continue
        for name, is_needed in declared.items():
            if (path := _joined(parent, name)) in members:
                continue
            try:
                if node := read_node(requests, _joined(root, path)):
                    members[path] = node
                    waiting.append(path)
                elif is_needed:
                    members[path] = NotFound(
                        f"{group.uri} lists {name!r} in its metadata, but has no such array or"
                        " group; complete the copy"
                    )
            except (DamacyError, AgentError) as error:
                members[path] = error


def _declared(requests: Requests, group: Node) -> dict[str, bool]:
    """The paths in its OME and consolidated metadata, and whether each has to exist."""
    if group.document_uri.endswith("zarr.json"):
        attributes = _object(group.document.get("attributes"))
        held = list(_object(_object(group.document.get("consolidated_metadata")).get("metadata")))
    else:
        attributes = _document(requests, f"{group.uri}/.zattrs")
        files = _object(_document(requests, f"{group.uri}/.zmetadata").get("metadata"))
        held = [key.rpartition("/")[0] for key in files if not key.endswith(".zattrs")]
    ome = Ome(attributes)
    needed = [*ome.declared, *filter(is_inner_path, held)]
    return dict.fromkeys(ome.customary, False) | dict.fromkeys(needed, True)


def _document(requests: Requests, uri: str) -> dict[str, Any]:
    found = requests.fetch(uri, slice(MAX_METADATA_BYTES + 1))
    with naming(uri):
        return parse_document(found[1]) if found else {}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _chunks_without_metadata(
    requests: Requests, root: str, members: Members
) -> Iterator[tuple[str, Exception]]:
    """A folder with a member below it is no array, even if it is named as chunks are."""
    above = {path[:end] for path in members for end, c in enumerate(path) if c == "/"} | {""}
    waiting = deque([""])
    while waiting:
        uri = _joined(root, path := waiting.popleft())
        if path in members and not _is_group(members[path]):
            continue
        try:
            if path not in members and path not in above and (key := _some_chunk(requests, uri)):
                problem = f"{uri} holds chunks, such as {key}, but no zarr.json or .zarray"
                yield path, NotFound(f"{problem}; complete the copy")
            else:
                waiting += [_joined(path, name) for name in requests.children(uri, MAX_FOLDERS)]
        except (AgentError, OSError) as error:
            yield path, error


def _some_chunk(requests: Requests, uri: str) -> str | None:
    """The key of a file in the folder that is named as a chunk is."""
    waiting = [""]
    while waiting:
        folder = _joined(uri, path := waiting.pop())
        if name := next(filter(_CHUNK_NAME.fullmatch, _files(requests, folder)), None):
            return _joined(path, name)
        for name in reversed(requests.children(folder, MAX_FOLDERS)):
            if _INDEX_NAME.fullmatch(name) or (name == "c" and not path):
                waiting.append(_joined(path, name))
    return None


def _files(requests: Requests, folder: str) -> Iterator[str]:
    """Backends list only folders, so a store is asked for what a first chunk may be called."""
    if scheme_of(folder):
        found = requests.stat([f"{folder}/{name}" for name in _FIRST_CHUNKS])
        yield from (blob.uri.rpartition("/")[2] for blob in found if isinstance(blob, Blob))
        return
    with os.scandir(folder) as entries:
        yield from (entry.name for entry in entries if entry.is_file())
