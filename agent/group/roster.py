"""A rank's copy of its group's keys, and what follows from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from damacy.agent.arrays import Ints2
from damacy.agent.group.messages import NOBODY
from damacy.agent.group.records import (
    DONE,
    JOINING,
    LAYOUT,
    PROBE,
    SHARE,
    STATE,
    GroupKeys,
    KeyValue,
    Member,
    NodeShare,
)

_GREETERS = 3


@dataclass(frozen=True)
class View:
    """The members at one moment. This rank is always among them."""

    members: dict[str, Member]  # by agent
    metadata: dict[str, bytes]  # by agent
    owners: list[list[Member]]  # the ranks of each node that has a cache
    shares: Ints2  # the NodeShare of each owner
    own_node: int  # among the owners, or NOBODY
    exporters: dict[str, list[Member]]  # by the export's name


class Roster:
    """Not safe between threads.

    A key may be stale, until its lease ends. Only a write that is seen to happen proves life.
    """

    def __init__(self, keys: GroupKeys, own: Member) -> None:
        self._keys = keys
        self._own = own
        self._entries: dict[str, KeyValue] = {}
        self.members: dict[int, Member] = {}  # the others that fit this one
        self.misfits: dict[int, str] = {}  # the rest, each with the reason
        self.arrived = {own.rank}
        self.unseen: set[int] = set()  # that were not waited for, and may yet come to read
        self.spoke: set[int] = set()
        self.formed = False  # a live member is past joining
        self.conflict: str | None = None  # with a live process
        self.should_speak = False
        self.own_share = NodeShare(own.rank, 0)
        self.known_exports: dict[str, Member] = {}  # also of those that have gone

    def value(self, rank: int, kind: str) -> bytes | None:
        entry = self._entries.get(self._keys.of_rank(rank, kind))
        return entry.value if entry else None

    @property
    def others_are_done(self) -> bool:
        return not self.unseen and all(self.value(rank, STATE) == DONE for rank in self.members)

    @property
    def others_serve(self) -> bool:
        return all(map(self._metadata_of, self.members.values()))

    def neighbours(self) -> list[Member]:
        """The ranks of this node, with this one."""
        return [self._own, *(each for each in self.members.values() if each.node == self._own.node)]

    def replace(self, entries: list[KeyValue], live: bool) -> None:
        kept = {entry.key for entry in entries}
        gone = [KeyValue(key, None, 0) for key in self._entries if key not in kept]
        new = [entry for entry in entries if self._entries.get(entry.key) != entry]
        self.apply(gone + sorted(new), live)  # a layout sorts before its state

    def apply(self, entries: Iterable[KeyValue], live: bool = True) -> None:
        for entry in entries:
            if not (place := self._keys.parse(entry.key)):
                continue
            if entry.value is None:
                self._entries.pop(entry.key, None)
            else:
                self._entries[entry.key] = entry
            if place.rank == self._own.rank:
                self._note_own(place.kind, entry.value, live)
            elif place.kind == LAYOUT:
                self._note_layout(place.rank, entry.value, live)
            elif place.kind == STATE and entry.value:
                self._note_state(place.rank, entry.value, live)

    def view(self) -> View:
        metadata = {
            member.agent: found
            for member in self.members.values()
            if (found := self._metadata_of(member))
        }
        members = [self._own, *(each for each in self.members.values() if each.agent in metadata)]
        nodes, exporters = defaultdict(list), defaultdict(list)
        for member in sorted(members, key=attrgetter("rank")):  # so that all ranks agree
            nodes[member.node].append(member)
            for name in member.exports:
                exporters[name].append(member)
        shares = {
            node: share
            for node, ranks in nodes.items()
            if (share := self._share_of(ranks[0])) and share.cache_bytes
        }
        return View(
            members={member.agent: member for member in members},
            metadata=metadata,
            owners=[nodes[node] for node in shares],
            shares=np.array(list(shares.values()), np.int64).reshape(-1, 2),
            own_node=list(shares).index(self._own.node) if self._own.node in shares else NOBODY,
            exporters=dict(exporters),
        )

    def _metadata_of(self, member: Member) -> bytes | None:
        entry = self._entries.get(self._keys.of_metadata(member.agent))
        return entry.value if entry else None

    def _share_of(self, member: Member) -> NodeShare | None:
        if member is self._own:
            return self.own_share
        return NodeShare.decode(self.value(member.rank, SHARE) or b"")

    def _note_own(self, kind: str, value: bytes | None, live: bool) -> None:
        if kind == STATE and value and live:
            self.spoke.add(self._own.rank)
        if (kind == PROBE and value) or (kind == LAYOUT and value != self._own.encode()):
            self.should_speak = True

    def _note_layout(self, rank: int, record: bytes | None, live: bool) -> None:
        self.members.pop(rank, None)
        self.misfits.pop(rank, None)
        if record is not None:
            member = Member.decode(record)
            if not member or member.rank != rank:
                self.misfits[rank] = f"rank {rank} runs another version of damacy; install one"
            elif reason := self._own.disagreement(member):
                self.misfits[rank] = reason
            else:
                self.members[rank] = member
                self.unseen.discard(rank)
                self.known_exports.update(dict.fromkeys(member.exports, member))
        if live and (rank in self.misfits or (self.formed and self._greets(rank))):
            self.should_speak = True

    def _greets(self, newcomer: int) -> bool:
        """A few members tell one that comes late that it need not wait for the rest."""
        lower = sum(rank < self._own.rank and rank != newcomer for rank in self.members)
        return lower < _GREETERS

    def _note_state(self, rank: int, state: bytes, live: bool) -> None:
        if rank in self.misfits:
            self.conflict = self.misfits[rank] if live else self.conflict
        elif rank in self.members and (live or state == JOINING):
            self.arrived.add(rank)
            self.formed |= state != JOINING
