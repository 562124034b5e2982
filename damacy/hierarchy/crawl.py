"""Makes arrays and groups out of the metadata in a store."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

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
from damacy.hierarchy.origin import Origin
from damacy.hierarchy.pyramids import Pyramids, axes_of
from damacy.plugins import select_backend
from damacy.plugins.objects.options import StorageOptions as CheckedOptions
from damacy.store.coordinates import CoordinateCache
from damacy.store.kinds.interface import Location
from damacy.store.locations import merged_options, with_given_options
from damacy.store.lookup import may_lie_in_a_store, no_node
from damacy.store.mounts import may_name_a_store
from damacy.store.nodes import Node, node_uri, stated_packing
from damacy.store.requests import Requests
from damacy.store.trees import Tree, TreeEntry, TreeReader, Unreadable, as_open_error
from damacy.store.walk import Lead

_CONCURRENCY = 64


def crawl(locations: Sequence[Location], given: StorageOptions) -> list[Array | Group]:
    of_stores = merged_options(location.options for location in locations)
    origin, options = Origin(given, of_stores), with_given_options(of_stores, given)
    with _reading(options) as reader:
        mounts = reader.requests.mounts
        names = [node_uri(normalize(location.uri)) for location in locations]
        resolved = _each_of(reader, mounts.resolve, filter(may_name_a_store, names))
        roots = {name: resolved.get(name, name) for name in names}
        opened = _open(reader, roots, Lead.DECLARED, origin)
        missed = (name for name, node in opened.items() if may_lie_in_a_store(node))
        found = _each_of(reader, mounts.search, missed)
        opened |= _open(reader, found, Lead.DECLARED, origin)
        nodes = []
        for name in names:
            node = opened[name]
            if node is None:
                raise no_node(reader.requests, found.get(name, roots[name]))
            if isinstance(node, DamacyError):
                raise node
            nodes.append(node)
        return nodes


def look_up(uri: str, origin: Origin) -> Member | None:
    """A member that no listing has shown."""
    with _reading(with_given_options(origin.store_options, origin.given_options)) as reader:
        reader.requests.mounts.reopen(origin.store_root)
        return _open(reader, {uri: uri}, Lead.GUESS, origin)[uri]


def _each_of(
    reader: TreeReader, find: Callable[[str], str | None], uris: Iterable[str]
) -> dict[str, str]:
    """By URI, for those where it finds something."""
    found, wanted = {}, list(dict.fromkeys(uris))
    for uri, root in zip(wanted, reader.requests.each(find, wanted), strict=True):
        if isinstance(root, Exception):
            raise root
        if root:
            found[uri] = root
    return found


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
    reader: TreeReader, roots: dict[str, str], lead: Lead, origin: Origin
) -> dict[str, Member | None]:
    """`roots` and the result are by the names that the user gave."""
    trees, pyramids = reader.read(list(roots.values()), lead), Pyramids()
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
    options = with_given_options(origin.store_options, origin.given_options)
    coordinates_in = cache(partial(CoordinateCache, options))
    members = {}
    for name, root in roots.items():
        store = reader.requests.mounts.store_of(root)
        own = replace(origin, named_as=name, store_root=store.root, kept=store.shared)
        builder = _Builder(root, trees[root], pyramids, faults, own, coordinates_in(store.root))
        members[name] = builder.build()
    return members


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
        origin: Origin,
        coordinates: CoordinateCache,
    ) -> None:
        self._root = root
        self._tree = tree
        self._pyramids = pyramids
        self._faults_above = faults_above
        self._origin = origin
        self._options = with_given_options(origin.store_options, origin.given_options)
        self._coordinates = coordinates
        self._look_up = partial(look_up, origin=origin)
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
        named_as = self._origin.named_as + node.uri[len(self._root) :]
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
            _origin=replace(self._origin, named_as=named_as),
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
