"""Reads the metadata of whole hierarchies, a level at a time and many nodes at once.

Each member's own documents decide what it is. Listings, OME metadata and consolidated copies only
say where to look, and any of them may be out of date or not to be had.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from damacy.agent import AgentError, TransferError
from damacy.agent.errors import AccessDenied
from damacy.diagnostics.log import log
from damacy.diagnostics.progress import Progress
from damacy.errors import BudgetExceeded, DamacyError, raised_again, typed
from damacy.formats.ome import SERIES_AHEAD, Ome, is_inner_path, is_series_number
from damacy.store.documents import Document, read_optional
from damacy.store.nodes import (
    Node,
    NoListings,
    children,
    consolidated_paths,
    read_attributes,
    read_node,
)
from damacy.store.requests import Requests
from damacy.store.walk import Lead, Place, walk

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 1024  # between two reports of progress
_MAX_NODES = 2_000_000
_MAX_DEPTH = 16
_MAX_PLAIN_FOLDERS = 3  # in a row, on the way to a member


@dataclass
class TreeEntry:
    node: Node | None  # None for a folder without metadata of its own
    attributes: Document
    leads: dict[str, Lead] = field(default_factory=dict)  # by path from here
    listing_fault: DamacyError | None = None
    copied: frozenset[str] = frozenset()  # the paths in its consolidated copy
    counts_series: bool = False  # its images are found by trying their numbers

    @property
    def attrs(self) -> dict[str, Any]:
        return self.attributes.content or {}

    @property
    def is_array(self) -> bool:
        return self.node is not None and not self.node.is_group


class Unreadable(NamedTuple):
    error: DamacyError
    is_array: bool = False


Tree = dict[str, TreeEntry | Unreadable | None]  # by path from its root; None where nothing is


def as_open_error(error: Exception) -> DamacyError:
    if not isinstance(error, AgentError | DamacyError):
        raise error
    return raised_again(typed(error), "open")


class TreeReader:
    def __init__(self, requests: Requests, progress: Progress) -> None:
        self.requests = requests
        self._progress = progress

    def each(
        self, job: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result | Exception]:
        self._progress.total += len(items)
        results: list[Result | Exception] = []
        for start in range(0, len(items), _AT_ONCE):
            results += self.requests.each(job, items[start : start + _AT_ONCE])
            self._progress.advance(len(results) - start)
        return results

    def read(self, roots: list[str], lead: Lead) -> dict[str, Tree]:
        trees: dict[str, Tree] = {root: {} for root in roots}
        leads: dict[tuple[str, str], Lead] = {}
        first = [Place(root, "", lead) for root in trees]
        for place, entry in walk(
            first, self._read, lambda at, _: _places_after(at, trees[at.root])
        ):
            trees[place.root][place.path], leads[place[:2]] = entry, place.lead
        for (root, path), reason in leads.items():
            if reason is Lead.COPY and trees[root][path] is None:
                log.warning(
                    "%r is in the consolidated metadata of %r, but no longer exists", path, root
                )
        return trees

    def _read(self, level: list[Place]) -> Iterator[TreeEntry | Unreadable | None]:
        self._check_limits(level)
        for place, entry in zip(level, self.each(self._visit, level), strict=True):
            if isinstance(entry, Exception):
                is_no_member = isinstance(entry, AgentError) and _is_of_a_tool(place)
                entry = None if is_no_member else Unreadable(as_open_error(entry))
            yield entry

    def _check_limits(self, level: list[Place]) -> None:
        too_many = self._progress.total + len(level) > _MAX_NODES
        if deep := [each for each in level if too_many or each.path.count("/") >= _MAX_DEPTH]:
            raise BudgetExceeded(
                f"{deep[0].root} has more than {_MAX_NODES} members or {_MAX_DEPTH} levels of"
                " groups; open a part of it, and check it for links that form a loop"
            )

    def _visit(self, place: Place) -> TreeEntry | Unreadable | None:
        node = read_node(self.requests, place.uri, is_guess=place.lead is Lead.GUESS)
        if node is None:
            return self._plain_folder(place) if _may_hold_members(place) else None
        try:
            entry = TreeEntry(node, read_attributes(self.requests, node))
        except (AgentError, DamacyError) as error:
            return Unreadable(as_open_error(error), is_array=not node.is_group)
        if node.is_group:
            self._find_leads(place, entry)
        return entry

    def _plain_folder(self, place: Place) -> TreeEntry:
        """Some writers leave out the metadata of groups, and some copies lose it."""
        entry = TreeEntry(None, read_optional(self.requests, f"{place.uri}/.zattrs"))
        self._find_leads(place, entry)
        return entry

    def _find_leads(self, place: Place, entry: TreeEntry) -> None:
        ome, listed, copied, failure = Ome(entry.attrs), [], [], None
        try:
            listed = children(self.requests, place.uri, _MAX_NODES)
        except TransferError as error:
            failure, entry.listing_fault = error, as_open_error(error)
        # Below the root, a copy of version 2 would cost each group a request.
        if entry.node and (not place.path or (failure and not ome.declared)):
            with contextlib.suppress(AgentError, DamacyError):  # the members' own files decide
                copied = list(filter(is_inner_path, consolidated_paths(self.requests, entry.node)))
        entry.copied = frozenset(copied)
        is_usual = isinstance(failure, AccessDenied | NoListings) and not failure.is_outage
        if copied and failure and not is_usual:
            log.warning(
                "only the members in its consolidated metadata are known: %s", entry.listing_fault
            )
        series = self._series(place) if ome.has_series else []
        entry.counts_series = ome.has_series and not series and failure is not None
        guesses = ome.customary + ["0"] * entry.counts_series
        for paths, lead in zip((guesses, copied, ome.declared + series, listed), Lead, strict=True):
            entry.leads |= dict.fromkeys(paths, lead)

    def _series(self, place: Place) -> list[str]:
        with contextlib.suppress(AgentError, DamacyError):  # its own visit meets them again
            if node := read_node(self.requests, f"{place.uri}/OME", is_guess=True):
                return Ome(read_attributes(self.requests, node).content or {}).series.valid
        return []


def _is_of_a_tool(place: Place) -> bool:
    """Such as .git, or an editor's lock, which is a link to nowhere."""
    name = place.path.rpartition("/")[2]
    return place.lead is Lead.LISTED and (name.startswith(".") or name == "lost+found")


def _may_hold_members(place: Place) -> bool:
    """The search is bounded: it may be among the chunks of an array that has lost its metadata."""
    is_like_chunks = place.plain_folders > 0 and place.path.endswith("/c")
    is_near = place.plain_folders < _MAX_PLAIN_FOLDERS
    return place.lead is Lead.LISTED and is_near and not (is_like_chunks or _is_of_a_tool(place))


def _places_after(place: Place, tree: Tree) -> list[Place]:
    entry, places = tree[place.path], []
    if isinstance(entry, TreeEntry):
        plain = 0 if entry.node else place.plain_folders + 1
        places = [place.below(path, lead, plain) for path, lead in entry.leads.items()]
    folder, slash, name = place.path.rpartition("/")
    parent = tree.get(folder)
    if (
        isinstance(entry, TreeEntry)
        and isinstance(parent, TreeEntry)
        and parent.counts_series
        and is_series_number(name)
    ):
        ahead = range(int(name) + 1, int(name) + 1 + SERIES_AHEAD)
        places += [Place(place.root, f"{folder}{slash}{n}", Lead.GUESS) for n in ahead]
    return places
