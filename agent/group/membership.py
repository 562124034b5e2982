"""Joins a group, and stays in it. One thread follows the store, and one keeps the lease.

Readers only ever see the latest `view`, so the store is on no batch's path. While it is down, the
view stays as it was.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Set

from damacy.agent.errors import AgentError
from damacy.agent.group.records import (
    JOINING,
    LAYOUT,
    PROBE,
    READING,
    SHARE,
    STATE,
    GroupKeys,
    KeyValueStore,
    Member,
    NodeShare,
)
from damacy.agent.group.roster import Roster, View
from damacy.agent.group.settings import (
    GroupError,
    GroupSettings,
    StoreUnreachable,
    check_wanted,
    missing_ranks,
)
from damacy.agent.workers import join_threads, start_thread

_log = logging.getLogger("damacy")

_RETRY_S = 0.25
_QUIET_LEASES = 3  # after which a silent watch is renewed, in case its connection is dead


class Membership:
    def __init__(self, settings: GroupSettings, store: KeyValueStore, own: Member) -> None:
        self.own = own
        self.displaced: str | None = None  # says who has taken this rank
        self._settings = settings
        self._store = store
        self._keys = GroupKeys(settings.namespace, settings.name, settings.job)
        self._offer: dict[str, bytes] = {}  # the keys that `serve` adds
        self._written_offer = self._offer
        self._roster = Roster(self._keys, own)
        self._view: View | None = None
        self._changed = threading.Condition()
        self._state = JOINING
        self._lease = 0
        self._claimed = self._leaving = self._store_is_down = False
        self._keeper: threading.Thread | None = None

    @property
    def view(self) -> View:
        if view := self._view:
            return view
        with self._changed:
            self._view = view = self._roster.view()
        return view

    def last_exporter(self, name: str) -> Member | None:
        return self._roster.known_exports.get(name)

    def exporting_ranks(self) -> set[int]:
        """One for each export."""
        with self._changed:
            return {member.rank for member in self._roster.known_exports.values()}

    def join(self, is_wanted: Callable[[], bool], excused: Set[int]) -> None:
        """Returns when all but the excused have come, or a live member says that they once had.

        Raises AgentClosed once it is not wanted: Ctrl-C reaches no thread but the main one.
        """
        deadline = time.monotonic() + self._settings.join_timeout_s
        self._roster.arrived |= excused
        self._roster.unseen |= excused
        self._until_reachable(self._start, deadline, is_wanted)
        self._until_reachable(self._take_rank, deadline, is_wanted)
        self._await_others(deadline, is_wanted)

    def await_neighbours(self, count: int, is_wanted: Callable[[], bool]) -> dict[int, int]:
        """Returns the cache bytes of each rank of this node.

        In a node that comes back to a running group, the first waits a while for `count` of them.
        """
        roster, size = self._roster, self._settings.world_size
        with self._changed:
            self._await(
                lambda: len(roster.arrived) >= size or len(roster.neighbours()) >= count,
                time.monotonic() + self._settings.patience_s,
                is_wanted,
            )
            return {member.rank: member.cache_bytes for member in roster.neighbours()}

    def serve(self, metadata: bytes, share: NodeShare, is_wanted: Callable[[], bool]) -> None:
        """Tell peers how to reach this rank. It waits a while for theirs, to agree on owners."""
        keys, deadline = self._keys, time.monotonic() + self._settings.patience_s
        with self._changed:
            self._offer = {
                keys.of_metadata(self.own.agent): metadata,
                keys.of_rank(self.own.rank, SHARE): share.encode(),
            }
            self._roster.own_share, self._view = share, None
            self.set_state(READING)
            self._await(lambda: self._roster.others_serve, deadline, is_wanted)

    def post(self, key: str, value: str) -> str:
        """Returns the key's first value, which lasts while its rank does. Without etcd, `value`."""
        name = self._keys.of_post(key)
        try:
            first = self._store.put_if(name, None, {name: value.encode()}, self._lease)
        except (StoreUnreachable, GroupError):  # ranks go on through an outage
            return value
        return first.decode(errors="replace") if first else value

    def set_state(self, state: bytes) -> None:
        with self._changed:
            if state == self._state:
                return
            self._state = state
            self._roster.formed = self._roster.should_speak = True
            self._changed.notify_all()

    def await_others_done(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._roster.others_are_done, timeout_s)

    def leave(self, deadline: float) -> None:
        """If the store does not answer by `deadline`, the lease runs out by itself."""
        with self._changed:
            self._leaving = True
            self._changed.notify_all()
        join_threads(filter(None, [self._keeper]), deadline)

    def _until_reachable(
        self, step: Callable[[], None], deadline: float, is_wanted: Callable[[], bool]
    ) -> None:
        while True:
            check_wanted(is_wanted)
            try:
                return step()
            except StoreUnreachable as error:
                if time.monotonic() >= deadline:
                    raise GroupError(
                        f"{error}; check that etcd runs, and NIXL_ETCD_ENDPOINTS"
                    ) from None
                self._note_store(error)
                time.sleep(_RETRY_S)

    def _start(self) -> None:
        entries, revision = self._store.snapshot(self._keys.prefix)
        self._lease = self._store.grant(self._settings.lease_s)
        self._roster.replace(entries, live=False)
        start_thread("group-watch", lambda: self._follow(revision), frozenset())
        self._keeper = start_thread("group-lease", self._keep, frozenset())

    def _take_rank(self) -> None:
        rank, expected = self.own.rank, None
        while (held := self._claim(expected)) not in (expected, self.own.encode()):
            expected = held
            if held and self._holder_answers(held):
                raise GroupError(
                    f"{Member.decode(held) or 'another process'} is running, and this process is"
                    f" rank {rank} too; give each process its own rank, and each job its own name"
                )
        self._claimed = True

    def _claim(self, expected: bytes | None) -> bytes | None:
        keys, rank = self._keys, self.own.rank
        changes: dict[str, bytes | None] = {
            keys.of_rank(rank, LAYOUT): self.own.encode(),
            keys.of_rank(rank, STATE): self._state,
            keys.of_rank(rank, PROBE): None,
            keys.of_rank(rank, SHARE): None,
            **self._offer,
        }
        stale = Member.decode(expected) if expected else None
        if stale and (key := keys.of_metadata(stale.agent)).startswith(keys.prefix):
            changes[key] = None
        return self._store.put_if(keys.of_rank(rank, LAYOUT), expected, changes, self._lease)

    def _holder_answers(self, held: bytes) -> bool:
        """That tells a second process from a restart, well before the old lease ends."""
        keys, rank, roster = self._keys, self.own.rank, self._roster
        probe = {keys.of_rank(rank, PROBE): self.own.agent.encode()}
        if self._store.put_if(keys.of_rank(rank, LAYOUT), held, probe, self._lease) != held:
            return False
        with self._changed:
            return self._changed.wait_for(
                lambda: rank in roster.spoke, self._settings.peer_timeout_s
            )

    def _await_others(self, deadline: float, is_wanted: Callable[[], bool]) -> None:
        roster, settings = self._roster, self._settings

        def is_settled() -> bool:
            complete = roster.formed or len(roster.arrived) >= settings.world_size
            return complete or bool(roster.conflict or self.displaced)

        with self._changed:
            settled = self._await(is_settled, deadline, is_wanted)
            # One that disagrees may be a leftover. If it is not, it answers.
            self._changed.wait_for(
                lambda: roster.conflict or not roster.misfits, settings.peer_timeout_s
            )
            if problem := roster.conflict or self.displaced:
                raise GroupError(problem)
            if not settled:
                raise GroupError(missing_ranks(settings, roster.arrived, "with this etcd"))

    def _await(
        self, holds: Callable[[], bool], deadline: float, is_wanted: Callable[[], bool]
    ) -> bool:
        while not (has_held := holds()) and (left := deadline - time.monotonic()) > 0:
            check_wanted(is_wanted)
            self._changed.wait(min(left, _RETRY_S))
        return has_held

    def _follow(self, revision: int | None) -> None:
        prefix, quiet_s = self._keys.prefix, _QUIET_LEASES * self._settings.lease_s
        while not self._leaving:
            try:
                if revision is None:
                    entries, revision = self._store.snapshot(prefix)
                    with self._changed:
                        self._roster.replace(entries, live=True)
                        self._publish()
                for entries in self._store.watch(prefix, revision, quiet_s):
                    if self._leaving:  # the end of its own lease wakes it
                        return
                    revision = entries[-1].revision
                    with self._changed:
                        self._roster.apply(entries)
                        self._publish()
            except AgentError as error:
                _log.debug("the watch on the group ended: %s", error)
                revision = None
                with self._changed:
                    self._changed.wait_for(lambda: self._leaving, _RETRY_S)

    def _publish(self) -> None:
        self._view = None
        self._changed.notify_all()

    def _keep(self) -> None:
        roster, period = self._roster, self._settings.lease_s / 3
        due, speak = time.monotonic() + period, False
        while not (self._leaving or self.displaced):
            with self._changed:
                self._changed.wait_for(
                    lambda: self._leaving or (self._claimed and roster.should_speak),
                    due - time.monotonic(),
                )
                if self._claimed:
                    speak, roster.should_speak = speak or roster.should_speak, False
            due = time.monotonic() + period
            try:
                if not (self._leaving or self._store.refresh(self._lease)):
                    self._lease, speak = self._store.grant(self._settings.lease_s), self._claimed
                # Also on the way out: one that disagrees waits for this answer.
                if speak:
                    self._speak()
                speak = False
                self._note_store(None)
            except AgentError as error:
                self._note_store(error)
        with contextlib.suppress(AgentError):
            if self._claimed and roster.should_speak and not self.displaced:
                self._speak()
            self._store.revoke(self._lease)

    def _speak(self) -> None:
        """Writes the state, and the whole entry if it has expired."""
        keys, rank, record = self._keys, self.own.rank, self.own.encode()
        changes, offer = {keys.of_rank(rank, STATE): self._state}, self._offer
        if offer is not self._written_offer:
            changes |= offer
        held = self._store.put_if(keys.of_rank(rank, LAYOUT), record, changes, self._lease)
        if held is None and not self._leaving:
            held = self._claim(None)
        self._written_offer = offer
        if held not in (None, record):
            with self._changed:
                self.displaced = (
                    f"{Member.decode(held or b'') or 'another process'} has taken the place of"
                    f" this process in the group {self._settings.name!r}; give each its own rank"
                )
                self._changed.notify_all()

    def _note_store(self, error: AgentError | None) -> None:
        if error and not self._store_is_down and not self._leaving:
            _log.warning("%s; trying again, and keeping the members as they are", error)
        elif self._store_is_down and not error:
            _log.info("etcd answers again")
        self._store_is_down = bool(error)
