"""One thread that talks to all peers, and decides when one has been silent for too long.

A read cannot be called off, so it never aims at a batch's buffer. It fills a part of the landing
pool, which is not lent again until the read has ended, however long ago it was given up.
"""

from __future__ import annotations

import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from damacy.agent.arrays import Ints2
from damacy.agent.errors import NixlStatus, nixl_error
from damacy.agent.group import messages
from damacy.agent.group.link import MAX_READS, Link
from damacy.agent.group.messages import ANSWERS, MAX_MESSAGE_BYTES, Message, MessageKind
from damacy.agent.group.records import Member
from damacy.agent.group.roster import View
from damacy.agent.group.settings import GroupSettings, PeerError
from damacy.agent.memory import Lease, Pool, allocate_host
from damacy.agent.nixl.library import ucx_warning_timeout_s
from damacy.agent.workers import join_threads, start_thread

_log = logging.getLogger("damacy")

_READS_PER_PEER = 2  # which bounds what a frozen one keeps of the pool
_LANDING_BYTES = 16 * messages.MAX_WANTED_BYTES
_CHECKS_PER_TIMEOUT = 8
_MAX_DOUBLINGS = 9
_MAX_EARLY_MESSAGES = 64
_LAST_READS_S = 0.5

# These run on the exchange's thread, and must not block.
Answered = Callable[[Message | PeerError], None]
Landed = Callable[[Lease | PeerError], None]


@dataclass
class _PeerRead:
    peer: _Peer
    spans: Ints2
    nbytes: int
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
    next_ping: float = 0.0
    connects: int = 0  # since it was last heard
    shunned_until: float = 0.0

    @property
    def is_awaited(self) -> bool:
        return bool(self.questions or self.waiting or any(read.landed for read in self.reading))


class Exchange:
    """`ask`, `read` and `tell` are safe from any thread. Each callback is called exactly once."""

    def __init__(self, settings: GroupSettings, link: Link) -> None:
        self.down: set[str] = set()  # agents that are not worth asking now
        self._settings = settings
        self._link = link
        self._warning_s = ucx_warning_timeout_s()
        self._landing = Pool(allocate_host(_LANDING_BYTES), MAX_READS)
        link.register(self._landing.region)
        self._orders: deque[Callable[[], None]] = deque()
        self._peers: dict[str, _Peer] = {}
        self._queued: dict[str, _Peer] = {}  # those with reads that wait for their turn
        self._reads: dict[int, tuple[_PeerRead, Lease]] = {}
        self._early: deque[tuple[str, bytes]] = deque(maxlen=_MAX_EARLY_MESSAGES)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._stopped = self._ended = False
        self._thread: threading.Thread | None = None

    def start(self, view: Callable[[], View], serve: Callable[[Member, Message], None]) -> None:
        self._thread = start_thread("group-link", partial(self._run, view, serve), frozenset())

    def ask(self, peer: Member, question: Message, answered: Answered) -> None:
        self._order(partial(self._ask, peer, question, answered))

    def read(self, peer: Member, spans: Ints2, nbytes: int, landed: Landed) -> None:
        self._order(partial(self._queue_read, peer, spans, nbytes, landed))

    def tell(self, peer: Member, message: Message) -> None:
        self._order(partial(self._tell, peer.agent, message))

    def release(self, lease: Lease) -> None:
        lease.release()
        if self._queued:
            self._link.wake()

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
                del self._reads[number]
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
                peer.connects += 1
                self._link.connect(agent, peer.metadata)
                peer.connected = True
            self._link.send(agent, messages.encode(message))
        except PeerError as error:
            self._disconnect(peer)
            self._give_up(peer, str(error))

    def _receive(self, sender: str, data: bytes, serve: Callable[[Member, Message], None]) -> None:
        if not (peer := self._peers.get(sender)):  # news of it may be on its way from the store
            self._early.append((sender, data))
            return
        try:
            message = messages.decode(data)
        except ValueError as error:
            _log.debug("ignoring a message from %s: %s", peer.member, error)
            return
        peer.heard = now = time.monotonic()
        if peer.connects > 1:
            peer.next_ping = now
        peer.connects = 0
        if sender in self.down and message.kind == MessageKind.PONG and now >= peer.shunned_until:
            self.down.remove(sender)
            _log.info("%s answers again", peer.member)
        if message.kind == MessageKind.PING:
            self._tell(sender, Message(MessageKind.PONG))
        elif message.kind in ANSWERS:
            if answered := peer.questions.pop(message.number, None):
                peer.progressed = now
                answered(message)
        elif message.kind != MessageKind.PONG:
            serve(peer.member, message)

    def _queue_read(self, member: Member, spans: Ints2, nbytes: int, landed: Landed) -> None:
        if isinstance(peer := self._usable(member), PeerError):
            return landed(peer)
        self._queued[member.agent] = peer
        return peer.waiting.append(_PeerRead(peer, spans, nbytes, landed))

    def _start_reads(self) -> None:
        for agent, peer in list(self._queued.items()):
            while peer.waiting and len(peer.reading) < _READS_PER_PEER:
                if not (lease := self._landing.try_lease(peer.waiting[0].nbytes)):
                    given_up = sum(not read.landed for read, _ in self._reads.values())
                    if given_up and given_up == self._landing.lent:
                        self._drop_work(peer, "lost peers hold all the memory for reads")
                    break
                read = peer.waiting[0]
                try:
                    self._reads[self._link.read(agent, read.spans, lease.address)] = read, lease
                    peer.reading.append(peer.waiting.popleft())
                    read.warn_at = time.monotonic() + self._warning_s
                except PeerError as error:
                    lease.release()
                    self._disconnect(peer)
                    self._give_up(peer, str(error))
            if not peer.waiting:
                del self._queued[agent]

    def _end_read(self, number: int, problem: str) -> None:
        read, lease = self._reads.pop(number)
        peer = read.peer
        if problem:
            self._give_up(peer, f"the connection to it broke ({problem})")
        peer.reading = [each for each in peer.reading if each is not read]
        if read.landed:
            peer.heard = peer.progressed = time.monotonic()
            read.landed(lease)
        else:
            lease.release()
        if peer.broken or problem:
            self._disconnect(peer)

    def _check(self, now: float, overslept: float) -> None:
        settings = self._settings
        for read, _ in self._reads.values():
            if now > read.warn_at:
                read.warn_at, action = math.inf, f"read from {read.peer.member}"
                _log.warning("%s", nixl_error(NixlStatus.IN_PROGRESS, settings.transport, action))
        for agent, peer in self._peers.items():
            if agent in self.down:
                if now >= max(peer.next_ping, peer.shunned_until):
                    # UCX prints an error for each connect that is refused, and may leak a socket.
                    backoff = 2 ** min(max(peer.connects - 1, 0), _MAX_DOUBLINGS)
                    peer.next_ping = now + backoff * settings.peer_timeout_s / 2
                    self._tell(agent, Message(MessageKind.PING))
            elif not peer.is_awaited:
                continue
            elif overslept > settings.peer_timeout_s / 2:  # it was this process that stood still
                peer.heard = peer.progressed = now
            elif now - peer.heard > settings.peer_timeout_s:
                self._give_up(peer, f"it was silent for {settings.peer_timeout_s:g} s")
            elif now - peer.progressed > settings.patience_s:
                peer.shunned_until = now + settings.patience_s
                self._give_up(peer, f"it completed no request in {settings.patience_s:g} s")
            elif now - peer.heard > settings.peer_timeout_s / 4:
                self._tell(agent, Message(MessageKind.PING))

    def _give_up(self, peer: _Peer, reason: str) -> None:
        agent = peer.member.agent
        if agent in self._peers and agent not in self.down:
            self.down.add(agent)
            peer.next_ping = time.monotonic() + self._settings.peer_timeout_s / 2
            level = logging.WARNING if peer.is_awaited else logging.DEBUG
            _log.log(level, "doing without %s until it answers: %s", peer.member, reason)
        self._drop_work(peer, reason)

    def _drop_work(self, peer: _Peer, reason: str) -> None:
        callbacks: list[Callable[[PeerError], None]] = [*peer.questions.values()]
        for read in *peer.waiting, *peer.reading:
            callbacks += filter(None, [read.landed])
            read.landed = None
        peer.questions.clear()
        peer.waiting.clear()
        for callback in callbacks:
            callback(PeerError(reason))

    def _disconnect(self, peer: _Peer) -> None:
        peer.broken = bool(peer.reading)
        if peer.connected and not peer.broken:
            peer.connected = False
            self._link.disconnect(peer.member.agent)
