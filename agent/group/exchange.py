"""One thread that talks to all peers, and decides when one has been silent for too long."""

from __future__ import annotations

import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from damacy.agent.arrays import Ints2
from damacy.agent.errors import NixlStatus, nixl_error
from damacy.agent.group import messages
from damacy.agent.group.landing import InPlace, Landing, LandingPlace
from damacy.agent.group.link import MAX_READS, Link
from damacy.agent.group.messages import ANSWERS, MAX_MESSAGE_BYTES, Message, MessageKind
from damacy.agent.group.records import Member
from damacy.agent.group.roster import View
from damacy.agent.group.settings import GroupSettings, PeerError, ReadStuck
from damacy.agent.memory import Lease, Region
from damacy.agent.nixl.library import ucx_warning_timeout_s
from damacy.agent.workers import join_threads, start_thread

_log = logging.getLogger("damacy")

_READS_PER_PEER = 2  # which bounds what a frozen one keeps of the pool
_CHECKS_PER_TIMEOUT = 8
_MAX_DOUBLINGS = 9
_MAX_EARLY_MESSAGES = 64
_LAST_READS_S = 0.5
_QUIET_S = 0.2  # without a message, after which peers are taken to know that this rank has left
_NEWS_S = 1.0  # for the store to say that a peer has left by its own will

# These run on the exchange's thread, and must not block.
Answered = Callable[[Message | PeerError], None]
Landed = Callable[[Lease | PeerError | None], None]  # None for a read in place


@dataclass
class _PeerRead:
    peer: _Peer
    spans: Ints2
    nbytes: int
    in_place: InPlace | None
    landed: Landed | None  # None once it is given up
    warn_at: float = math.inf


@dataclass
class _Peer:
    member: Member
    metadata: bytes
    connected: bool = False
    broken: bool = False  # to be disconnected, once its reads have ended
    questions: dict[int, Answered] = field(default_factory=dict)
    waiting: deque[_PeerRead] = field(default_factory=deque)
    reading: list[_PeerRead] = field(default_factory=list)
    heard: float = 0.0
    progressed: float = 0.0
    advances: int = 0  # as its last PONG had them
    next_ping: float = 0.0
    connects: int = 0  # since it was last heard
    reconnect_at: float = 0.0  # if its connection has broken since it was last heard
    shunned_until: float = 0.0
    warning: tuple[float, str] | None = None  # when it is due, and the reason

    @property
    def is_awaited(self) -> bool:
        return bool(self.questions or self.waiting or any(read.landed for read in self.reading))


class Exchange:
    """`ask`, `read` and `tell` are safe from any thread. Each callback is called exactly once."""

    def __init__(self, settings: GroupSettings, link: Link, advances: Callable[[], int]) -> None:
        self.down: set[str] = set()  # agents that are not worth asking now
        self._settings = settings
        self._link = link
        self._advances = advances
        self._warning_s = ucx_warning_timeout_s()
        self._landing = Landing(link)
        self._orders: deque[Callable[[], None]] = deque()
        self._peers: dict[str, _Peer] = {}
        self._queued: dict[str, _Peer] = {}  # those with reads that wait for their turn
        self._reads: dict[int, tuple[_PeerRead, LandingPlace]] = {}
        self._heard_at = -math.inf
        self._early: deque[tuple[str, bytes]] = deque(maxlen=_MAX_EARLY_MESSAGES)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._is_leaving = self._stopped = self._ended = False
        self._thread: threading.Thread | None = None

    def start(self, view: Callable[[], View], serve: Callable[[Member, Message], None]) -> None:
        self._link.register(self._landing.pool.region)
        self._thread = start_thread("group-link", partial(self._run, view, serve), frozenset())

    def ask(self, peer: Member, question: Message, answered: Answered) -> None:
        self._order(partial(self._ask, peer, question, answered))

    def read(
        self, peer: Member, spans: Ints2, nbytes: int, in_place: InPlace | None, landed: Landed
    ) -> None:
        """Rows of (address, length, target). Unless `in_place`, targets count in a lease."""
        self._order(partial(self._queue_read, peer, spans, nbytes, in_place, landed))

    def forget(self, regions: Iterable[Region]) -> None:
        """Start no more reads into these: their reader has closed."""
        self._order(partial(self._forget, list(regions)))

    def tell(self, peer: Member, message: Message) -> None:
        self._order(partial(self._tell, peer.agent, message))

    def release(self, lease: Lease) -> None:
        lease.release()
        if self._queued:
            self._link.wake()

    def stop_asking(self) -> None:
        """This rank is about to leave, and then hears no more of who else has."""
        self._is_leaving = True

    def await_quiet(self, deadline: float) -> None:
        """After leaving, so that peers finish their reads and find no broken connection."""
        left_at = time.monotonic()
        while self._peers:
            left = min(max(self._heard_at, left_at) + _QUIET_S, deadline) - time.monotonic()
            if left <= 0:
                return
            time.sleep(left)

    def close(self, deadline: float) -> bool:
        """False if a read is stuck. The link and its memory are then kept for good."""
        self._stopped = True
        self._link.wake()
        if not self._thread:
            self._link.close()
        return join_threads(filter(None, [self._thread]), deadline) and not self._reads

    def _order(self, order: Callable[[], None]) -> None:
        with self._lock:
            if not self._ended:
                self._orders.append(order)
                return self._link.wake()
        return order()  # there are no peers any more, so it fails at once

    def _run(self, view: Callable[[], View], serve: Callable[[Member, Message], None]) -> None:
        period = self._settings.peer_timeout_s / _CHECKS_PER_TIMEOUT
        seen, checked = None, time.monotonic()
        try:
            while not self._stopped:
                ended = self._link.wait(period)
                arrived = self._link.receive(MAX_MESSAGE_BYTES)
                orders = len(self._orders)  # counted first: none is newer than the view
                if (current := view()) is not seen:
                    self._adopt(seen := current)
                    arrived[:0] = [self._early.popleft() for _ in range(len(self._early))]
                for _ in range(orders):
                    self._orders.popleft()()
                for sender, data in arrived:
                    self._receive(sender, data, serve)
                for number, problem in ended:
                    self._end_read(number, problem)
                self._start_reads()
                if (now := time.monotonic()) >= checked + period:
                    self._check(now, overslept=now - checked - period)
                    checked = now
        except Exception:
            _log.exception("the link to the group has failed; reading from storage from now on")
        self._end()

    def _end(self) -> None:
        peers, self._peers = self._peers, {}
        for peer in peers.values():
            self._drop_work(peer, "this rank has left the group")
        with self._lock:
            self._ended = True
        while self._orders:
            self._orders.popleft()()
        deadline = time.monotonic() + _LAST_READS_S
        while self._reads and (left := deadline - time.monotonic()) > 0:
            for number, _ in self._link.wait(left):
                self._reads.pop(number)[1].let_go()
            self._link.receive(0)
        if not self._reads:
            self._link.close()

    def _adopt(self, view: View) -> None:
        for agent in self._peers.keys() - view.metadata.keys():
            peer = self._peers.pop(agent)
            self.down.discard(agent)
            self._drop_work(peer, "it has left the group")
            self._disconnect(peer)
        for agent in view.metadata.keys() - self._peers.keys():
            peer = self._peers[agent] = _Peer(view.members[agent], view.metadata[agent])
            # One whose lease had run out may be back, with reads of its earlier stay in flight.
            for read, _ in self._reads.values():
                if read.peer.member.agent == agent:
                    self._peers[agent] = read.peer

    def _usable(self, member: Member) -> _Peer | PeerError:
        if self._is_leaving:
            return PeerError("this rank has left the group")
        peer = self._peers.get(member.agent)
        if not peer or member.agent in self.down:
            return PeerError("it does not answer" if peer else "it has left the group")
        if not peer.is_awaited:
            peer.heard = peer.progressed = time.monotonic()
        return peer

    def _ask(self, member: Member, question: Message, answered: Answered) -> None:
        if isinstance(peer := self._usable(member), PeerError):
            return answered(peer)
        number = next(self._numbers)
        peer.questions[number] = answered
        return self._tell(member.agent, question._replace(number=number))

    def _tell(self, agent: str, message: Message) -> None:
        if not (peer := self._peers.get(agent)):
            return
        try:
            if not peer.connected:
                if time.monotonic() < peer.reconnect_at:
                    return
                peer.connects += 1
                self._link.connect(agent, peer.metadata)
                peer.connected = True
            self._link.send(agent, messages.encode(message))
        except PeerError as error:
            self._lose_connection(peer, error)

    def _receive(self, sender: str, data: bytes, serve: Callable[[Member, Message], None]) -> None:
        if not (peer := self._peers.get(sender)):  # news of it may be on its way from the store
            self._early.append((sender, data))
            return
        try:
            message = messages.decode(data)
        except ValueError as error:
            _log.debug("ignoring a message from %s: %s", peer.member, error)
            return
        peer.heard = self._heard_at = now = time.monotonic()
        if peer.connects > 1:
            peer.next_ping = now
        peer.connects, peer.reconnect_at = 0, 0.0
        if sender in self.down and message.kind == MessageKind.PONG and now >= peer.shunned_until:
            self.down.remove(sender)
            _log.info("%s answers again", peer.member)
        if message.kind == MessageKind.PING:
            self._tell(sender, Message(MessageKind.PONG, number=self._advances()))
        elif message.kind == MessageKind.PONG:
            # A slow store explains a late answer, but not a read of its memory that is stuck.
            if message.number != peer.advances and not peer.reading:
                peer.progressed = now
            peer.advances = message.number
        elif message.kind in ANSWERS:
            if answered := peer.questions.pop(message.number, None):
                peer.progressed = now
                answered(message)
        else:
            serve(peer.member, message)

    def _queue_read(
        self, member: Member, spans: Ints2, nbytes: int, in_place: InPlace | None, landed: Landed
    ) -> None:
        if isinstance(peer := self._usable(member), PeerError):
            return landed(peer)
        self._queued[member.agent] = peer
        return peer.waiting.append(_PeerRead(peer, spans, nbytes, in_place, landed))

    def _start_reads(self) -> None:
        for agent, peer in list(self._queued.items()):
            while peer.waiting and len(peer.reading) < _READS_PER_PEER:
                if len(self._reads) == MAX_READS or not self._start_read(peer):
                    break
            if not peer.waiting:
                del self._queued[agent]

    def _start_read(self, peer: _Peer) -> bool:
        """Start or fail its first. False if that has to wait for memory."""
        read = peer.waiting[0]
        try:
            place = self._landing.take(read.nbytes, read.in_place)
        except PeerError as error:
            if landed := peer.waiting.popleft().landed:
                landed(error)
            return True
        if not place:
            lost = sum(bool(at.lease and not each.landed) for each, at in self._reads.values())
            if lost and lost == self._landing.pool.lent:
                self._drop_work(peer, "lost peers hold all the memory for reads")
            return False
        try:
            base = place.lease.address if place.lease else 0
            self._reads[self._link.read(peer.member.agent, read.spans, base)] = read, place
            peer.reading.append(peer.waiting.popleft())
            read.warn_at = time.monotonic() + self._warning_s
        except PeerError as error:
            place.let_go()
            self._lose_connection(peer, error)
        return True

    def _end_read(self, number: int, problem: str) -> None:
        read, place = self._reads.pop(number)
        peer, reason = read.peer, f"the connection to it broke ({problem})"
        landed, was_awaited = read.landed, peer.is_awaited
        peer.reading = [each for each in peer.reading if each is not read]
        if problem or not (landed and place.lease):  # else the lease goes to the reader
            place.let_go()
        if problem:
            self._delay_reconnecting(peer)
            self._give_up(peer, reason, was_awaited=was_awaited)
        elif landed:
            peer.heard = peer.progressed = time.monotonic()
        if landed:
            landed(PeerError(reason) if problem else place.lease)
        if peer.broken or problem:
            self._disconnect(peer)

    def _forget(self, regions: list[Region]) -> None:
        if not self._ended:
            self._landing.forget(regions)

    def _check(self, now: float, overslept: float) -> None:
        settings = self._settings
        for read, _ in self._reads.values():
            if now > read.warn_at:
                read.warn_at, action = math.inf, f"read from {read.peer.member}"
                _log.warning("%s", nixl_error(NixlStatus.IN_PROGRESS, settings.transport, action))
        for agent, peer in () if self._is_leaving else self._peers.items():
            if peer.warning and now >= peer.warning[0]:
                self._warn(peer, peer.warning[1])
            if agent in self.down:
                if now >= max(peer.next_ping, peer.shunned_until):
                    backoff = 2 ** min(max(peer.connects - 1, 0), _MAX_DOUBLINGS)
                    peer.next_ping = now + backoff * settings.peer_timeout_s / 2
                    self._tell(agent, Message(MessageKind.PING))
            elif not peer.is_awaited:
                continue
            elif overslept > settings.peer_timeout_s / 2:  # it was this process that stood still
                peer.heard = peer.progressed = now
            elif now - peer.heard > settings.peer_timeout_s:
                self._give_up(peer, f"it was silent for {settings.peer_timeout_s:g} s", 0)
            elif now - peer.progressed > settings.patience_s:
                peer.shunned_until = now + settings.patience_s
                self._give_up(peer, f"it completed no request in {settings.patience_s:g} s", 0)
            elif (
                now - peer.heard > settings.peer_timeout_s / 4
                or now - peer.progressed > settings.patience_s / 2
            ):
                self._tell(agent, Message(MessageKind.PING))

    def _give_up(
        self, peer: _Peer, reason: str, warn_after_s: float = _NEWS_S, was_awaited: bool = False
    ) -> None:
        """A broken connection is no cause for a warning if the peer turns out to have left."""
        agent, now = peer.member.agent, time.monotonic()
        if agent in self._peers and agent not in self.down:
            self.down.add(agent)
            peer.next_ping = now + self._settings.peer_timeout_s / 2
            if not (was_awaited or peer.is_awaited):
                _log.debug("cannot reach %s: %s", peer.member, reason)
            elif warn_after_s:
                peer.warning = now + min(warn_after_s, self._settings.peer_timeout_s), reason
            else:
                self._warn(peer, reason)
        self._drop_work(peer, reason)

    def _warn(self, peer: _Peer, reason: str) -> None:
        peer.warning = None
        _log.warning("doing without %s until it answers: %s", peer.member, reason)

    def _drop_work(self, peer: _Peer, reason: str) -> None:
        unstarted: list[Callable[[PeerError], None]] = [*peer.questions.values()]
        unstarted += filter(None, (read.landed for read in peer.waiting))
        started = list(filter(None, (read.landed for read in peer.reading)))
        for read in peer.reading:
            read.landed = None
        peer.questions.clear()
        peer.waiting.clear()
        for callback in unstarted:
            callback(PeerError(reason))
        for callback in started:
            callback(ReadStuck(reason))

    def _lose_connection(self, peer: _Peer, error: PeerError) -> None:
        self._delay_reconnecting(peer)
        self._disconnect(peer)
        self._give_up(peer, str(error))

    def _delay_reconnecting(self, peer: _Peer) -> None:
        """UCX leaks a socket for each connect that is refused. So let a dead peer's lease run out.

        One with exports is tried on, since nothing else has their bytes.
        """
        if not (peer.reconnect_at or peer.member.exports):
            peer.reconnect_at = time.monotonic() + self._settings.lease_s + _NEWS_S

    def _disconnect(self, peer: _Peer) -> None:
        peer.broken = bool(peer.reading)
        if peer.connected and not peer.broken:
            peer.connected = False
            self._link.disconnect(peer.member.agent)
