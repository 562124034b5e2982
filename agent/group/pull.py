"""One request to a peer, from the question to the checked bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from damacy.agent.arrays import Ints, Ints2
from damacy.agent.errors import AgentClosed
from damacy.agent.group.checksums import unpack
from damacy.agent.group.compiled import spans_of
from damacy.agent.group.exchange import Exchange
from damacy.agent.group.landing import InPlace
from damacy.agent.group.messages import Message, MessageKind
from damacy.agent.group.records import Member
from damacy.agent.group.settings import GroupError, PeerError, ReadStuck
from damacy.agent.memory import Lease, Region
from damacy.agent.workers import Workers


class Wanted(NamedTuple):
    """Some rows of a table of ranges, and the request that asks for them."""

    request: Message
    ranges: Ints2
    rows: Ints
    region: Region
    # Keeps the region's bytes until its result is called. With it, a read fills them in place.
    hold: Callable[[], Callable[[], None]] | None = None


class Pulled(NamedTuple):
    missing: Ints  # rows
    reason: str = ""
    is_final: bool = False  # the peer cannot read them, so another try gains nothing
    doubted: Sequence[str] = ()  # the labels of exported files that may have changed
    is_stuck: bool = False  # a read may still fill them in place, so nothing else may


class Pull:
    """When `outcome` is done, nothing more is written, unless it `is_stuck`.

    It raises GroupError for a conflict.
    """

    def __init__(self, exchange: Exchange, copiers: Workers, peer: Member, wanted: Wanted) -> None:
        self.outcome: Future[Pulled] = Future()
        self._exchange = exchange
        self._copiers = copiers
        self._peer = peer
        self._wanted = wanted
        self._answer: Message | None = None
        exchange.ask(peer, wanted.request, self._answered)

    def _answered(self, answer: Message | PeerError) -> None:
        _, ranges, rows, region, hold = self._wanted
        if isinstance(answer, PeerError):
            self._end(rows, str(answer))
        elif answer.kind == MessageKind.CONFLICT:
            self.outcome.set_exception(GroupError(" ".join(answer.texts)))
        elif answer.kind != MessageKind.PLACES or len(answer.table) != len(rows):
            self._end(rows, " ".join(answer.texts), is_final=answer.kind == MessageKind.FAILED)
        else:
            self._answer = answer
            spans, nbytes = spans_of(answer.table, ranges, rows, region.address if hold else 0)
            if nbytes:
                in_place = InPlace(region, hold) if hold else None
                self._exchange.read(self._peer, spans, nbytes, in_place, self._landed)
            else:
                self._end(rows, "it does not hold them")

    def _landed(self, lease: Lease | PeerError | None) -> None:
        if isinstance(lease, ReadStuck) and self._wanted.hold:
            return self.outcome.set_result(Pulled(self._wanted.rows, str(lease), is_stuck=True))
        if isinstance(lease, PeerError):
            return self._end(self._wanted.rows, str(lease))
        try:
            copy = self._copiers.submit(self._unpack, lease)
        except AgentClosed as error:
            return self.outcome.set_exception(error)
        return copy.add_done_callback(self._copied)

    def _unpack(self, lease: Lease | None) -> Ints:
        assert self._answer
        _, ranges, rows, region, _ = self._wanted
        landed = lease.address if lease else 0
        missing = unpack(landed, self._answer.table, ranges, rows, region.address)
        if lease:
            self._exchange.release(lease)
        return missing

    def _copied(self, copy: Future[Ints]) -> None:
        if error := copy.exception():
            self.outcome.set_exception(error)
        else:
            self._end(copy.result(), "its bytes changed on the way")

    def _end(self, missing: Ints, reason: str, is_final: bool = False) -> None:
        answer = self._answer
        if answer and self._wanted.request.kind == MessageKind.FILES:
            self._exchange.tell(self._peer, Message(MessageKind.RELEASE, number=answer.number))
        self.outcome.set_result(Pulled(missing, reason, is_final, answer.texts if answer else ()))
