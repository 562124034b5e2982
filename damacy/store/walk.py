"""Walks a hierarchy breadth first. Its callers say what to read, and where to go from there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple, TypeVar

from damacy.agent import TransferError
from damacy.agent.uris import uri_below
from damacy.errors import BudgetExceeded, DamacyError
from damacy.store.nodes import Node, read_node
from damacy.store.requests import Requests

Found = TypeVar("Found")
Listed = Node | DamacyError | TransferError | None  # None for a folder without metadata


class Lead(IntEnum):
    """Why a path is looked at, from the weakest reason."""

    GUESS = 0
    COPY = 1
    DECLARED = 2
    LISTED = 3


class Place(NamedTuple):
    """A path that a walk visits."""

    root: str
    path: str = ""
    lead: Lead = Lead.LISTED
    plain_folders: int = 0  # how many of those directly above it have no metadata

    @property
    def uri(self) -> str:
        return uri_below(self.root, self.path)

    def below(self, path: str, lead: Lead = Lead.LISTED, plain_folders: int = 0) -> Place:
        return Place(self.root, f"{self.path}/{path}" if self.path else path, lead, plain_folders)


def walk(
    level: list[Place],
    read: Callable[[list[Place]], Iterable[Found]],
    after: Callable[[Place, Found], Iterable[Place]],
) -> Iterator[tuple[Place, Found]]:
    """Each place with what `read` finds there, a level at a time. `after` gives the next level.

    A path is visited once, for its strongest lead. One where nothing was found is visited again
    if a listing then shows it, since that makes it a folder.
    """
    visited: dict[tuple[str, str], bool] = {}  # whether that settled it
    while level:
        below: dict[tuple[str, str], Place] = {}
        for place, found in zip(level, read(level), strict=True):
            visited[place[:2]] = found is not None or place.lead is Lead.LISTED
            yield place, found
            for each in after(place, found):
                below[each[:2]] = max(each, below.get(each[:2], each))
        level = [
            place
            for key, place in below.items()
            if key not in visited or (place.lead is Lead.LISTED and not visited[key])
        ]


def walk_listings(requests: Requests, root: str, max_folders: int) -> Iterator[tuple[str, Listed]]:
    """What listings show under `root`, by path from there. It uses no other thread.

    A folder that cannot be listed comes again at the end, with that error. If there are more
    than `max_folders`, the last item is a BudgetExceeded.
    """
    left, faults = max_folders, list[tuple[str, Listed]]()

    def read(place: Place) -> Listed:
        try:
            return read_node(requests, place.uri) if place.path else None
        except (DamacyError, TransferError) as error:
            return error

    def after(place: Place, found: Listed) -> list[Place]:
        nonlocal left
        # Some writers leave out the groups' metadata.
        if left < 0 or not (found is None or (isinstance(found, Node) and found.is_group)):
            return []
        try:
            names = requests.children(place.uri, left + 1)
        except TransferError as error:
            faults.append((place.path, error))
            return []
        places = [place.below(name) for name in names[:left]]
        left -= len(names)
        return places

    places = walk([Place(root)], partial(map, read), after)
    yield from ((place.path, found) for place, found in places if place.path)
    yield from faults
    if left < 0:
        yield "", BudgetExceeded(f"what lies past {max_folders} folders; name a folder in it")
