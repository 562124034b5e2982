"""Makes arrays and groups out of the metadata in a store."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from damacy.agent import Agent, AgentError, Settings
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.uris import normalize, uri_below
from damacy.config import LatencyModel
from damacy.diagnostics.log import log
from damacy.diagnostics.progress import Progress
from damacy.diagnostics.stats import Recorder
from damacy.errors import DamacyError, NotFound, raised_again
from damacy.formats.ome import Ome
from damacy.hierarchy.ancestors import follow_links, read_ancestors
from damacy.hierarchy.array import Array, StorageOptions
from damacy.hierarchy.group import Group, Member, Unlisted
from damacy.hierarchy.pyramids import Pyramids, axes_of
from damacy.plugins import select_backend
from damacy.plugins.objects.options import StorageOptions as CheckedOptions
from damacy.store.coordinates import CoordinateCache
from damacy.store.lookup import no_node
from damacy.store.nodes import Node, node_uri, stated_packing
from damacy.store.requests import Requests
from damacy.store.trees import Tree, TreeEntry, TreeReader, Unreadable, as_open_error
from damacy.store.walk import Lead

_CONCURRENCY = 64


def crawl(uris: Sequence[str], options: StorageOptions) -> list[Array | Group]:
    with _reading(options) as reader:
        roots = [node_uri(normalize(uri)) for uri in uris]
        opened = _open(reader, roots, Lead.DECLARED, options)
        nodes = []
        for root in roots:
            node = opened[root]
            if node is None:
                raise no_node(reader.requests, root)
            if isinstance(node, DamacyError):
                raise node
            nodes.append(node)
        return nodes


def look_up(uri: str, options: StorageOptions) -> Member | None:
    """A member that no listing has shown."""
    with _reading(options) as reader:
        return _open(reader, [uri], Lead.GUESS, options)[uri]


@contextmanager
def _reading(options: StorageOptions) -> Iterator[TreeReader]:
    agent = Agent(select_backend, Settings(storage_options=CheckedOptions(options or {})))
    requests = Requests(agent, _CONCURRENCY, Recorder(), LatencyModel())
    try:
        with Progress("Opening arrays and groups") as progress:
            yield TreeReader(requests, progress)
    except (AgentError, DamacyError) as error:
        raise as_open_error(error) from error.__cause__
    finally:
        requests.stop()
        agent.close()
        requests.join(time.monotonic() + CLOSE_TIMEOUT_S)


def _open(
    reader: TreeReader, roots: list[str], lead: Lead, options: StorageOptions
) -> dict[str, Member | None]:
    trees, pyramids = reader.read(roots, lead), Pyramids()
    for root, tree in trees.items():
        for path, entry in tree.items():
            if isinstance(entry, TreeEntry) and not entry.is_array:
                pyramids.add(uri_below(root, path), entry.attrs)
    inner = [root for root, tree in trees.items() if _may_lie_in_an_image(tree[""])]
    faults = read_ancestors(reader, inner, pyramids)
    arrays = [
        entry.node.uri
        for tree in trees.values()
        for entry in tree.values()
        if isinstance(entry, TreeEntry) and entry.node and entry.is_array
    ]
    faults |= follow_links(reader, arrays, pyramids)
    coordinates = CoordinateCache(options)
    return {
        root: _Builder(root, tree, pyramids, faults, options, coordinates).build()
        for root, tree in trees.items()
    }


def _may_lie_in_an_image(top: TreeEntry | Unreadable | None) -> bool:
    """As a level, or as a folder on the way to one."""
    return isinstance(top, TreeEntry) and (top.is_array or not Ome(top.attrs).declared)


class _Builder:
    def __init__(
        self,
        root: str,
        tree: Tree,
        pyramids: Pyramids,
        faults_above: dict[str, DamacyError],
        options: StorageOptions,
        coordinates: CoordinateCache,
    ) -> None:
        self._root = root
        self._tree = tree
        self._pyramids = pyramids
        self._faults_above = faults_above
        self._options = options
        self._coordinates = coordinates
        self._look_up = partial(look_up, options=options)
        self._groups: dict[str, Group] = {}

    def build(self) -> Member | None:
        top = self._tree[""]
        if not isinstance(top, TreeEntry):
            return top.error if top else None
        if top.node and top.is_array:
            return self._array(top.node, top)
        self._groups[""] = self._group("", top)
        for path in sorted(self._tree)[1:]:
            entry = self._tree[path]
            if entry is None:
                self._note_absent(path)
            elif isinstance(entry, Unreadable):
                self._add(path, entry.error, entry.is_array)
            elif entry.node and entry.is_array:
                has_shape = "shape" in entry.node.document  # else it may be a damaged group
                self._add(path, self._array(entry.node, entry), is_array=has_shape)
            elif entry.node or entry.listing_fault or Ome(entry.attrs).declared:
                self._add(path, self._group(path, entry))
            elif "_ARRAY_DIMENSIONS" in entry.attrs:
                lost = f"{self._root}/{path} holds .zattrs, but no .zarray; complete the copy"
                self._add(path, NotFound(lost, "open"), is_array=True)
        self._warn_of_lost_arrays()
        return self._groups[""]

    def _warn_of_lost_arrays(self) -> None:
        """Folders that are no members, but hold attributes, or chunks as version 3 names them."""
        for path, entry in self._tree.items():
            if not isinstance(entry, TreeEntry) or entry.node or path in self._groups:
                continue
            folder, _, name = path.rpartition("/")
            if (parent := self._groups.get(folder)) is None or name in parent._members:
                continue
            if entry.attributes.content is not None or entry.leads.get("c") is Lead.LISTED:
                log.warning(
                    "%r is left out: it looks like an array, but has no zarr.json or .zarray",
                    uri_below(self._root, path),
                )

    def _add(self, path: str, member: Member, is_array: bool = False) -> None:
        folder, _, name = path.rpartition("/")
        above = self._tree.get(folder)
        if folder not in self._groups and _is_plain_folder(above):  # such as a plate's row
            self._add(folder, self._group(folder, above if isinstance(above, TreeEntry) else None))
        if (parent := self._groups.get(folder)) is None:
            return
        parent._members[name] = member
        if isinstance(member, Group):
            self._groups[path] = member
        elif is_array and isinstance(member, DamacyError):
            parent._unreadable_arrays.add(name)

    def _note_absent(self, path: str) -> None:
        """So that it is not looked up again."""
        folder, _, name = path.rpartition("/")
        if (parent := self._groups.get(folder)) is not None and parent._unlisted:
            parent._unlisted.asked[name] = None

    def _group(self, path: str, entry: TreeEntry | None) -> Group:
        """With no `entry`, it is known only as a part of a member's path."""
        group = Group(uri_below(self._root, path), entry.attrs if entry else {})
        if entry is None:
            group._unlisted = Unlisted(self._look_up, None, {})
        elif entry.listing_fault:
            fault = (
                None if self._names_members(path, entry) else _unknown_members(entry.listing_fault)
            )
            group._unlisted = Unlisted(self._look_up, fault, {})
        return group

    def _names_members(self, path: str, entry: TreeEntry) -> bool:
        """Whether its own metadata does, or the consolidated copy of a group above it."""
        ome = Ome(entry.attrs)
        if entry.leads or ome.is_plate_or_well or ome.series.valid:
            return True
        for end in [0, *(i for i, letter in enumerate(path) if letter == "/")] if path else []:
            above = self._tree.get(path[:end])
            if isinstance(above, TreeEntry) and path[end:].lstrip("/") in above.copied:
                return True
        return False

    def _array(self, node: Node, entry: TreeEntry) -> Member:
        try:
            metadata = node.array()
        except DamacyError as error:
            return raised_again(error, "open")
        has_fill = metadata.zarr_format == 2 and node.document.get("fill_value") is not None
        denial = entry.attributes.denial
        fault = self._faults_above.get(node.uri) or self._faults_above.get(self._root)
        return Array(
            uri=node.uri,
            shape=metadata.shape,
            dtype=metadata.dtype,
            chunks=metadata.chunk_shape,
            attrs=entry.attrs,
            _axes=axes_of(node, entry.attrs, metadata.shape, self._pyramids),
            _v2_fill_value=metadata.fill_value.item() if has_fill else None,
            _stated_packing=stated_packing(node, entry.attrs),
            _storage_options=self._options,
            _coordinates=self._coordinates,
            _group_fault=None if self._pyramids.level_at(node.uri) else fault,
            _attrs_denial=as_open_error(denial) if denial else None,
        )


def _is_plain_folder(entry: TreeEntry | Unreadable | None) -> bool:
    return entry is None or (isinstance(entry, TreeEntry) and entry.node is None)


def _unknown_members(cause: DamacyError) -> DamacyError:
    return type(cause)(
        f"{cause}. No metadata names the group's members either: pick them by their paths, or"
        " write that with zarr.consolidate_metadata",
        "open",
    )
