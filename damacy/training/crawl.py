"""Reads the metadata of whole hierarchies, a level at a time and many nodes at once."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from damacy.agent import Agent, AgentError, Settings
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.uris import normalize
from damacy.catalog.nodes import Node, naming, node_uri, read_node
from damacy.catalog.requests import Requests
from damacy.config import LatencyModel
from damacy.engine.results import typed
from damacy.errors import BudgetExceeded, DamacyError, NotFound, raised_again
from damacy.formats import parse_document
from damacy.formats.limits import MAX_METADATA_BYTES
from damacy.plugins import select_backend
from damacy.plugins.options import StorageOptions as CheckedOptions
from damacy.stats import Recorder
from damacy.training.nodes import Array, Group, StorageOptions
from damacy.training.ome import Ome, is_inner_path
from damacy.training.progress import Progress
from damacy.training.pyramids import Pyramids, axes_of

Item = TypeVar("Item")
Result = TypeVar("Result")

_CONCURRENCY = 64
_AT_ONCE = 1024  # between two reports of progress
_MAX_NODES = 2_000_000
_MAX_DEPTH = 16


class _Entry(NamedTuple):
    node: Node
    attrs: dict[str, Any]
    members: list[str]  # paths still to visit
    consolidated: dict[str, Any]  # paths to entries, which need no visit


_Tree = dict[str, _Entry | DamacyError]  # by path from its root


def crawl(uris: Sequence[str], options: StorageOptions) -> list[Array | Group]:
    agent = Agent(select_backend, Settings(storage_options=CheckedOptions(options or {})))
    requests = Requests(agent, _CONCURRENCY, Recorder(), LatencyModel())
    try:
        with Progress("Opening arrays and groups") as progress:
            roots = [node_uri(normalize(uri)) for uri in uris]
            return _Crawler(requests, options, progress).open(roots)
    except (AgentError, DamacyError) as error:
        raise _typed(error) from error.__cause__
    finally:
        requests.stop()
        agent.close()
        requests.join(time.monotonic() + CLOSE_TIMEOUT_S)


def _typed(error: Exception) -> DamacyError:
    if not isinstance(error, AgentError | DamacyError):
        raise error
    return raised_again(typed(error), "open")


class _Crawler:
    def __init__(self, requests: Requests, options: StorageOptions, progress: Progress) -> None:
        self._requests = requests
        self._options = options
        self._progress = progress
        self._pyramids = Pyramids()

    def open(self, roots: list[str]) -> list[Array | Group]:
        trees = self._read_trees(roots)
        # An array's axes and channels are named by the image that it is a level of.
        alone = [root for root, tree in trees.items() if not _root_of(root, tree).node.is_group]
        parents = list(dict.fromkeys(root.rpartition("/")[0] for root in alone))
        above = dict(zip(parents, self._each(self._attributes_at, parents), strict=True))
        for parent, attrs in above.items():
            self._pyramids.add(parent, attrs if isinstance(attrs, dict) else {})
        opened = {root: self._build(root, tree) for root, tree in trees.items()}
        return [opened[root] for root in roots]

    def _each(
        self, job: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result | Exception]:
        self._progress.total += len(items)
        results: list[Result | Exception] = []
        for start in range(0, len(items), _AT_ONCE):
            results += self._requests.each(job, items[start : start + _AT_ONCE])
            self._progress.advance(len(results) - start)
        return results

    def _read_trees(self, roots: list[str]) -> dict[str, _Tree]:
        trees: dict[str, _Tree] = {root: {} for root in roots}
        level = [(root, "") for root in trees]
        while level:
            below = []
            for (root, path), entry in zip(level, self._each(self._visit, level), strict=True):
                if isinstance(entry, Exception):
                    trees[root][path] = _typed(entry)
                elif entry:
                    trees[root] |= {path: entry} | entry.consolidated
                    below += [(root, f"{path}/{name}".lstrip("/")) for name in entry.members]
            level = [(root, path) for root, path in dict.fromkeys(below) if path not in trees[root]]
            too_many = self._progress.total + len(level) > _MAX_NODES
            if deep := [each for each in level if too_many or each[1].count("/") >= _MAX_DEPTH]:
                raise BudgetExceeded(
                    f"{deep[0][0]} has more than {_MAX_NODES} members or {_MAX_DEPTH} levels of"
                    " groups; open a part of it, and check it for links that form a loop"
                )
        return trees

    def _visit(self, place: tuple[str, str]) -> _Entry | None:
        root, path = place
        node = read_node(self._requests, f"{root}/{path}" if path else root)
        if node is None:
            return None
        attrs = self._attributes(node)
        if not node.is_group:
            return _Entry(node, attrs, [], {})
        if not path and (consolidated := self._consolidated(node)):
            return _Entry(node, attrs, [], consolidated)
        members = Ome(attrs).declared + Ome(attrs).customary
        try:
            members += self._requests.children(node.uri, _MAX_NODES)
        except AgentError:
            if not members:
                raise
        return _Entry(node, attrs, members, {})

    def _document(self, uri: str) -> dict[str, Any]:
        found = self._requests.fetch(uri, slice(MAX_METADATA_BYTES + 1))
        with naming(uri):
            return parse_document(found[1]) if found else {}

    def _attributes(self, node: Node) -> dict[str, Any]:
        if node.document_uri.endswith("zarr.json"):
            return _object(node.document.get("attributes"))
        return self._document(f"{node.uri}/.zattrs")

    def _attributes_at(self, uri: str) -> dict[str, Any]:
        """A failure only leaves the array without names: it may be all that we can read."""
        node = read_node(self._requests, uri) if uri and not uri.endswith("/") else None
        return self._attributes(node) if node else {}

    def _consolidated(self, group: Node) -> dict[str, _Entry]:
        if group.document_uri.endswith("zarr.json"):
            held = _object(_object(group.document.get("consolidated_metadata")).get("metadata"))
            files = {f"{path}/zarr.json": document for path, document in held.items()}
        else:
            files = {}
            with contextlib.suppress(DamacyError):  # the members' own files say the same
                files = _object(self._document(f"{group.uri}/.zmetadata").get("metadata"))
        entries = {}
        for key, document in files.items():
            path, _, name = key.rpartition("/")
            if name != ".zattrs" and is_inner_path(path):
                node = Node(f"{group.uri}/{path}", f"{group.uri}/{key}", _object(document))
                attrs = node.document.get("attributes", files.get(f"{path}/.zattrs"))
                entries[path] = _Entry(node, _object(attrs), [], {})
        return entries

    def _build(self, root: str, tree: _Tree) -> Array | Group:
        top = _root_of(root, tree)
        if not top.node.is_group:
            return self._array(top)
        groups = {"": Group(root, top.attrs)}
        self._pyramids.add(root, top.attrs)

        def add(path: str, member: Array | Group | DamacyError) -> None:
            parent, _, name = path.rpartition("/")
            if parent not in groups and parent not in tree:  # writers leave out a plate's rows
                add(parent, Group(f"{root}/{parent}", {}))
            if parent in groups:
                groups[parent]._members[name] = member
            if isinstance(member, Group):
                groups[path] = member
                self._pyramids.add(member.uri, member.attrs)

        for path, entry in sorted(tree.items())[1:]:
            if isinstance(entry, DamacyError):
                add(path, entry)
            elif entry.node.is_group:
                add(path, Group(entry.node.uri, entry.attrs))
            else:
                try:
                    add(path, self._array(entry))
                except DamacyError as error:
                    add(path, raised_again(error, "open"))
        return groups[""]

    def _array(self, entry: _Entry) -> Array:
        metadata, document = entry.node.array(), entry.node.document
        shape = metadata.shape
        has_fill = metadata.zarr_format == 2 and document.get("fill_value") is not None
        return Array(
            uri=entry.node.uri,
            shape=shape,
            dtype=metadata.dtype,
            chunks=metadata.chunk_shape,
            attrs=entry.attrs,
            _axes=axes_of(entry.node, entry.attrs, shape, self._pyramids),
            _v2_fill_value=float(metadata.fill_value.item()) if has_fill else None,
            _storage_options=self._options,
        )


def _root_of(root: str, tree: _Tree) -> _Entry:
    entry = tree.get("") or NotFound(
        f"{root} holds no zarr.json, .zarray or .zgroup; check the path"
    )
    if isinstance(entry, DamacyError):
        raise entry
    return entry


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
