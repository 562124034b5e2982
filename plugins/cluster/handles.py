"""The groups that this process is in. A rank is one process, so its pipelines share one session."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from damacy.agent import Agent, AgentClosed, Settings
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.at_exit import ExitTurn, call_at_exit
from damacy.agent.chunks.tiers import Tier
from damacy.agent.group.formation import Formation
from damacy.agent.group.peers import Cluster, Peers
from damacy.agent.group.records import DONE, READING
from damacy.agent.group.session import GroupSession
from damacy.agent.group.settings import GroupError, GroupSettings
from damacy.agent.workers import start_thread
from damacy.plugins import select_backend

_log = logging.getLogger("damacy")

_LINGER_CHECK_S = 0.1


class _SharedSession:
    """A session, for as long as it has a user or its exports are needed."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while it joins or leaves
        self.session: GroupSession | None = None
        self.formation: Formation | None = None  # of the last session
        self.users: set[object] = set()

    @property
    def exporter(self) -> Peers | None:
        peers = self.session and self.session.peers
        return peers if peers and peers.exports else None

    def linger(self, session: GroupSession, peers: Peers) -> None:
        since = time.monotonic()
        while self.session is session and not self.users:
            idle_s = time.monotonic() - max(since, peers.server.exports_used_at)
            if peers.membership.await_others_done(_LINGER_CHECK_S):
                break
            if idle_s > session.settings.linger_s:
                _log.warning("ending the exports, which no rank has read for %.0f s", idle_s)
                break
        self.close_if_empty(session)

    def close_if_empty(self, session: GroupSession) -> None:
        with self.lock:
            if self.session is session and not self.users:
                self.session = None
                session.close()


# By process, since a fork is in no group, and name.
_sessions: dict[tuple[int, str], _SharedSession] = {}
_handles = weakref.WeakSet["GroupHandle"]()


class GroupHandle:
    """One user's share of a group. It joins when first needed, and finds its settings then."""

    def __init__(
        self,
        find_settings: Callable[[], GroupSettings],
        cache_bytes: int,
        keys: re.Pattern[str],
        agent_settings: Settings,
        open_tiers: Callable[[Agent], Sequence[Tier]],
    ) -> None:
        self.close_reader: weakref.WeakMethod[Callable[[], None]] | None = None  # for the exit
        self._open_tiers = open_tiers
        self._agent_settings = agent_settings
        self._find_settings = find_settings
        self._cache_bytes = cache_bytes
        self._keys = keys
        self._uris: list[str] = []
        self._session: GroupSession | None = None
        self._leave: Callable[[], object] = lambda: None
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._closed = False
        _handles.add(self)

    def declare(self, uris: Iterable[str], storage_options: Mapping[str, object]) -> None:
        """What its user will read, and how, if that was not known at first."""
        self._uris = list(uris)
        self._agent_settings = dataclasses.replace(
            self._agent_settings, storage_options=storage_options
        )
        if self._session:
            self._session.declared.add(self._uris)

    def session(self) -> GroupSession:
        """Joins, once: all who ask get the same failure, and do not each wait for their own."""
        if not (self._session or self._closed):
            with self._lock:
                try:
                    if not (self._session or self._failure or self._closed):
                        self._attach()
                except GroupError as error:
                    self._failure = str(error)
            if self._closed:  # by another thread, meanwhile
                self.close()
        if session := self._session:
            return session
        raise GroupError(self._failure) if self._failure else AgentClosed("it has left the group")

    def close(self) -> None:
        self._closed = True
        self._session = None
        self._leave()

    def _attach(self) -> None:
        settings, user = self._find_settings(), object()
        shared = _sessions.setdefault((self._pid, settings.name), _SharedSession())
        with shared.lock:
            shared.users.add(user)  # first, since a finalizer may run here, and find it empty
            self._leave = leave = weakref.finalize(self, _leave, shared, user, self._pid)
            leave.atexit = False
            try:
                if shared.session:
                    self._check_same(settings, shared.session)
                    if peers := shared.session.peers:
                        peers.membership.set_state(READING)
                session = shared.session = shared.session or self._join(settings, shared)
            except BaseException:
                leave()
                raise
        session.declared.add(self._uris)
        self._session = session
        call_at_exit(_end_at_exit, ExitTurn.GROUPS)

    def _join(self, settings: GroupSettings, shared: _SharedSession) -> GroupSession:
        cluster = None
        if settings.endpoints:
            from damacy.plugins.cluster.etcd import Etcd  # one node needs neither
            from damacy.plugins.cluster.ucx import NixlLink

            cluster = Cluster(
                Etcd(settings.endpoints, first=settings.rank),
                partial(NixlLink, settings.transport),
                Agent(select_backend, self._agent_settings),
                self._open_tiers,
            )
        earlier = shared.formation
        if earlier and earlier.settings != settings:
            earlier = None
        session = GroupSession(
            settings, self._cache_bytes, self._keys, cluster, lambda: bool(shared.users), earlier
        )
        shared.formation = session.formation
        return session

    def _check_same(self, settings: GroupSettings, session: GroupSession) -> None:
        held = session.cache_bytes
        if settings != session.settings or self._cache_bytes not in (0, held):
            raise GroupError(
                f"this process is already in the group {settings.name!r}, with other settings and"
                f" host_cache_bytes={held}; give the same to share its cache, or another name"
            )


def open_handles() -> list[GroupHandle]:
    """Those that have joined come first."""
    handles = [
        handle for handle in list(_handles) if handle._pid == os.getpid() and not handle._closed
    ]
    return sorted(handles, key=lambda handle: handle._session is None)


def _leave(shared: _SharedSession, user: object, pid: int) -> None:
    if os.getpid() != pid:
        return
    if threading.current_thread().name.startswith("damacy-"):
        # The garbage collector runs on any thread, and leaving waits for some of these.
        threading.Thread(target=_leave, args=(shared, user, pid), name="closing-damacy").start()
        return
    shared.users.discard(user)  # first, which ends a join that holds the lock
    with shared.lock:
        if shared.users or not (session := shared.session):
            return
        if peers := shared.exporter:
            peers.membership.set_state(DONE)
            start_thread("group-linger", partial(shared.linger, session, peers), frozenset())
        else:
            shared.close_if_empty(session)


def _end_at_exit() -> None:
    """A rank with exports stays until the others are done, unless it ends by an exception."""
    sessions = [shared for (pid, _), shared in _sessions.items() if pid == os.getpid()]
    failed = hasattr(sys, "last_value")
    for shared in sessions:
        shared.users.add(_end_at_exit)  # so that closing a reader does not leave the group yet
    for handle in open_handles():  # other ranks can take over only claims whose reads have ended
        if close_reader := handle.close_reader and handle.close_reader():
            close_reader()
    for shared in sessions:
        shared.users.clear()
        if peers := shared.exporter:
            peers.membership.set_state(DONE)
    for shared in sessions:
        if session := shared.session:
            if (peers := shared.exporter) and not failed:
                shared.linger(session, peers)
            shared.close_if_empty(session)
        if shared.lock.acquire(timeout=CLOSE_TIMEOUT_S):  # another thread may be closing it
            shared.lock.release()
