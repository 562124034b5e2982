"""The groups that this process is in. A rank is one process, so its pipelines share one session."""

from __future__ import annotations

import atexit
import dataclasses
import logging
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from damacy.agent import Agent, AgentClosed, Settings
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.group.records import DONE, READING
from damacy.agent.group.session import GroupSession
from damacy.agent.group.settings import GroupError, GroupSettings
from damacy.agent.workers import start_thread
from damacy.plugins import select_backend
from damacy.plugins.cluster.etcd import Etcd
from damacy.plugins.cluster.ucx import NixlLink

_log = logging.getLogger("damacy")

_LINGER_CHECK_S = 0.1


class _Table:
    """A session, for as long as someone sits at it or its exports are needed."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while it joins or leaves
        self.session: GroupSession | None = None
        self.seated: set[object] = set()

    def linger(self, session: GroupSession) -> None:
        since = time.monotonic()
        while self.session is session and not self.seated:
            idle_s = time.monotonic() - max(since, session.server.exports_used_at)
            if session.membership.await_others_done(_LINGER_CHECK_S):
                break
            if idle_s > session.terms.linger_s:
                _log.warning("ending the exports, which no rank has read for %.0f s", idle_s)
                break
        self.close_if_empty(session)

    def close_if_empty(self, session: GroupSession) -> None:
        with self.lock:
            if self.session is session and not self.seated:
                self.session = None
                session.close()


_tables: dict[tuple[int, str], _Table] = {}  # by process, since a fork is in no group, and name
_seats = weakref.WeakSet["GroupHandle"]()


class GroupHandle:
    """One user's place in a group. It joins when first needed, so `terms` may be settled late."""

    def __init__(
        self,
        terms: Callable[[], GroupSettings],
        cache_bytes: int,
        keys: re.Pattern[str],
        settings: Settings,
    ) -> None:
        self._settings = settings
        self._terms = terms
        self._cache_bytes = cache_bytes
        self._keys = keys
        self._uris: list[str] = []
        self._session: GroupSession | None = None
        self._leave: Callable[[], object] = lambda: None
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._closed = False
        _seats.add(self)

    def declare(self, uris: Iterable[str], storage_options: Mapping[str, object]) -> None:
        """What its user will read, and how, if that was not known at first."""
        self._uris = list(uris)
        self._settings = dataclasses.replace(self._settings, storage_options=storage_options)
        if self._session:
            self._session.declared.add(self._uris)

    def session(self) -> GroupSession:
        """Joins, once: all who ask get the same failure, and do not each wait for their own."""
        if not (self._session or self._closed):
            with self._lock:
                try:
                    if not (self._session or self._failure or self._closed):
                        self._sit_down()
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

    def _sit_down(self) -> None:
        terms, token = self._terms(), object()
        table = _tables.setdefault((self._pid, terms.name), _Table())
        with table.lock:
            table.seated.add(token)  # first, since a finalizer may run here, and find it empty
            self._leave = leave = weakref.finalize(self, _leave, table, token, self._pid)
            leave.atexit = False
            try:
                if table.session:
                    self._check_same(terms, table.session)
                    table.session.membership.set_state(READING)
                session = table.session = table.session or self._join(terms, table)
            except BaseException:
                leave()
                raise
        session.declared.add(self._uris)
        self._session = session
        atexit.unregister(_end_at_exit)
        atexit.register(_end_at_exit)

    def _join(self, terms: GroupSettings, table: _Table) -> GroupSession:
        store = Etcd(terms.endpoints, first=terms.rank)
        agent, link = Agent(select_backend, self._settings), partial(NixlLink, terms.transport)
        return GroupSession(
            terms, self._cache_bytes, self._keys, agent, store, link, lambda: bool(table.seated)
        )

    def _check_same(self, terms: GroupSettings, session: GroupSession) -> None:
        held = session.membership.own.cache_bytes
        if terms != session.terms or self._cache_bytes not in (0, held):
            raise GroupError(
                f"this process is already in the group {terms.name!r}, with other settings and"
                f" host_cache_bytes={held}; give the same to share its cache, or another name"
            )


def open_seats() -> list[GroupHandle]:
    """Those that have joined come first."""
    seats = [seat for seat in list(_seats) if seat._pid == os.getpid() and not seat._closed]
    return sorted(seats, key=lambda seat: seat._session is None)


def _leave(table: _Table, seat: object, pid: int) -> None:
    if os.getpid() != pid:
        return
    if threading.current_thread().name.startswith("damacy-"):
        # The garbage collector runs on any thread, and leaving waits for some of these.
        threading.Thread(target=_leave, args=(table, seat, pid), name="closing-damacy").start()
        return
    table.seated.discard(seat)  # first, which ends a join that holds the lock
    with table.lock:
        if table.seated or not (session := table.session):
            return
        if session.exports:
            session.membership.set_state(DONE)
            start_thread("group-linger", partial(table.linger, session), frozenset())
        else:
            table.close_if_empty(session)


def _end_at_exit() -> None:
    """A rank with exports stays until the others are done, unless it ends by an exception."""
    tables = [table for (pid, _), table in _tables.items() if pid == os.getpid()]
    failed = hasattr(sys, "last_value")
    for table in tables:
        table.seated.clear()
        if table.session and table.session.exports:
            table.session.membership.set_state(DONE)
    for table in tables:
        if session := table.session:
            if session.exports and not failed:
                table.linger(session)
            table.close_if_empty(session)
        if table.lock.acquire(timeout=CLOSE_TIMEOUT_S):  # another thread may be closing it
            table.lock.release()
