"""Finds the arrays of a hierarchy, and what an incomplete copy of it lacks."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator

from damacy.agent import AgentError, Blob
from damacy.agent.uris import scheme_of, uri_below
from damacy.cli.verify.declared import Role, check_role, declared_members
from damacy.errors import DamacyError, NotFound
from damacy.store.documents import read_optional
from damacy.store.nodes import Node, read_node
from damacy.store.other_formats import is_icechunk
from damacy.store.requests import Requests
from damacy.store.walk import Lead, Place, walk, walk_listings

Members = dict[str, Node | Exception]  # by path from the root, which is ""

MAX_FOLDERS = 1_000_000
_ZIPPED_ZARR = ".zarr.zip", ".ozx"
_INDEX = "(?:0|[1-9][0-9]{0,18})"
_INDEX_NAME, _CHUNK_NAME = re.compile(_INDEX), re.compile(rf"(?:c\.)?{_INDEX}(?:\.{_INDEX})*")
_FIRST_CHUNKS = [prefix + ".".join("0" * rank) for rank in range(1, 9) for prefix in ("", "c.")]


class NotChecked(Exception):
    """Something may be there, and cannot be looked at."""


def arrays_under(requests: Requests, root: str, top: Node | None) -> list[Node | Exception]:
    """An error stands for each that is missing, or whose metadata cannot be read."""
    members: Members = {"": top} if top else {}
    listed = list(walk_listings(requests, root, MAX_FOLDERS))
    unlisted = [node for path, node in listed if node and not path]  # faults of the whole listing
    members |= {path: node for path, node in listed if node and path}
    is_listed = requests.has_listings(root) or any(node for _, node in listed)
    if members and not unlisted:
        members |= dict(_besides_members(requests, root, members, [path for path, _ in listed]))
    problems = _add_declared(requests, root, members, is_listed)
    return [node for node in (*members.values(), *problems, *unlisted) if not _is_group(node)]


def _is_group(member: Node | Exception) -> bool:
    return isinstance(member, Node) and member.is_group


def _add_declared(
    requests: Requests, root: str, members: Members, is_listed: bool
) -> list[Exception]:
    """They are looked up by name, so they are found on a web server too.

    Gives what is wrong with the groups themselves.
    """
    problems: list[Exception] = []
    copied: set[str] = set()  # a consolidated copy names the members of these too

    def follow(place: Place, group: Node | Exception) -> Iterator[Place]:
        if not (isinstance(group, Node) and group.is_group):
            return
        try:
            declared = declared_members(requests, group)
        except (DamacyError, AgentError) as error:
            problems.append(error)
            return
        problems.extend(declared.faults)
        copied.update(place.below(name).path for name in declared.copied)
        if not (is_listed or declared.names_all or place.path in copied):
            problems.append(
                NotChecked(
                    f"{group.uri} may have members that no metadata names, and a web server has no"
                    " listings; name its arrays, or write their names with"
                    " zarr.consolidate_metadata"
                )
            )
        for name, role in declared.roles.items():
            member = place.below(name, Lead.DECLARED)
            path = member.path
            try:
                node = members.get(path) or read_node(
                    requests, member.uri, is_guess=role is Role.OPTIONAL
                )
                if path not in members and node:
                    members[path] = node
                    yield member
                if not isinstance(node, Exception):
                    check_role(requests, group, name, node, role)
            except (DamacyError, AgentError) as error:
                if members.setdefault(path, error) is not error:
                    problems.append(error)

    first = [Place(root, path) for path in members]
    list(walk(first, lambda level: [members[place.path] for place in level], follow))
    return problems


def _besides_members(
    requests: Requests, root: str, members: Members, folders: list[str]
) -> Iterator[tuple[str, Exception]]:
    """Arrays without their metadata, and those stored in ways that cannot be checked.

    A folder with a member below it is no array, even if it is named as chunks are.
    """
    above = {path[:end] for path in members for end, c in enumerate(path) if c == "/"} | {""}
    searched = set()
    for path in "", *folders:
        is_reached = not path or path.rpartition("/")[0] in searched
        if not is_reached or (path in members and not _is_group(members[path])):
            continue
        uri = uri_below(root, path)
        try:
            if path not in members and path not in above and (problem := _problem(requests, uri)):
                yield path, problem
                continue
            for name in sorted(_files(requests, uri)) if _is_on_disk(requests, uri) else ():
                if name.endswith(_ZIPPED_ZARR):
                    yield (
                        posixpath.join(path, name),
                        NotChecked(f"{uri}/{name} is an archive; verify it by its own name"),
                    )
            searched.add(path)
        except (AgentError, DamacyError, OSError) as error:
            yield path, error


def _problem(requests: Requests, uri: str) -> Exception | None:
    """Of a folder that is no member, and holds none."""
    if is_icechunk(requests, uri):
        return NotChecked(f"{uri} is an Icechunk repository; verify it by its own name")
    if key := _some_chunk(requests, uri):
        return NotFound(
            f"{uri} holds chunks, such as {key}, but no zarr.json or .zarray; complete the copy"
        )
    if "_ARRAY_DIMENSIONS" in (read_optional(requests, f"{uri}/.zattrs").content or {}):
        return NotFound(f"{uri} holds .zattrs, but no .zarray; complete the copy")
    return None


def _some_chunk(requests: Requests, uri: str) -> str | None:
    """The key of a file in the folder that is named as a chunk is."""
    waiting = [""]
    while waiting:
        folder = uri_below(uri, path := waiting.pop())
        if name := next(filter(_CHUNK_NAME.fullmatch, _files(requests, folder)), None):
            return posixpath.join(path, name)
        for name in reversed(requests.children(folder, MAX_FOLDERS)):
            if _INDEX_NAME.fullmatch(name) or (name == "c" and not path):
                waiting.append(posixpath.join(path, name))
    return None


def _is_on_disk(requests: Requests, uri: str) -> bool:
    return not scheme_of(uri) and requests.mounts.store_of(uri) is requests.mounts.plain


def _files(requests: Requests, folder: str) -> Iterator[str]:
    """Backends list only folders, so a store is asked for what a first chunk may be called."""
    if not _is_on_disk(requests, folder):
        found = requests.stat([f"{folder}/{name}" for name in _FIRST_CHUNKS])
        yield from (blob.uri.rpartition("/")[2] for blob in found if isinstance(blob, Blob))
        return
    with os.scandir(folder) as entries:
        yield from (entry.name for entry in entries if entry.is_file())
