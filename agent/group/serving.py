"""Answers peers' requests. What is at hand never queues behind what waits for storage."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import numpy as np

from damacy.agent.backend import NO_VERSION, Blob
from damacy.agent.errors import AgentClosed, TransferError
from damacy.agent.group.checksums import places_of
from damacy.agent.group.exchange import Exchange
from damacy.agent.group.exports import Exports
from damacy.agent.group.messages import MAX_MESSAGE_BYTES, Message, MessageKind, encode
from damacy.agent.group.owned_chunks import OwnedChunks
from damacy.agent.group.records import Member
from damacy.agent.group.settings import GroupError
from damacy.agent.workers import Workers

_log = logging.getLogger("damacy")

ABSENT, UNREADABLE = -1, -2  # in place of a size, in the answer to STAT
_MAX_BACKLOG_BYTES = 64 << 20
_BYTES_PER_REQUEST = 4096  # about what Python takes for one, besides its contents

_Handler = Callable[[Member, Message], Message | None]


class Server:
    def __init__(
        self, own: Member, exchange: Exchange, owned: OwnedChunks | None, exports: Exports | None
    ) -> None:
        self.quick = Workers("group-copy", 4)
        self.filling = Workers("group-fill", 64)
        self._exporting = Workers("group-export", 16)
        self.pools = self.quick, self.filling, self._exporting
        self.exports_used_at = time.monotonic()
        self._own = own
        self._exchange = exchange
        self._owned = owned
        self._exports = exports
        self._backlog = 0
        self._lock = threading.Lock()

    def serve(self, peer: Member, request: Message) -> None:
        if request.kind == MessageKind.RELEASE:
            if self._exports:
                self._exports.end_loan((peer.agent, request.number))
        elif request.kind == MessageKind.DAMAGED:
            if self._owned:  # at once, since the peer may be about to ask again
                with contextlib.suppress(AgentClosed):
                    self._owned.discard(request.texts, request.table)
        elif self._backlog > _MAX_BACKLOG_BYTES:
            self._answer(peer, request, Message(MessageKind.REFUSED, ["it is too busy"]))
        elif request.kind == MessageKind.CHUNKS and self._owned:
            self._queue(self.quick, self._chunks_at_hand, peer, request)
        elif request.kind != MessageKind.CHUNKS and self._exports:
            self.exports_used_at = time.monotonic()
            self._queue(self._exporting, self._exported, peer, request)
        else:
            self._answer(
                peer, request, Message(MessageKind.REFUSED, ["it has nothing of that kind"])
            )

    def _queue(self, pool: Workers, handler: _Handler, peer: Member, request: Message) -> None:
        nbytes = _BYTES_PER_REQUEST + request.table.nbytes + sum(map(len, request.texts))

        def handle() -> None:
            try:
                answer = handler(peer, request)
            except AgentClosed:
                answer = Message(MessageKind.REFUSED, ["it is leaving the group"])
            except Exception as error:
                _log.exception("cannot answer %s", peer)
                answer = Message(MessageKind.REFUSED, [f"it failed with {type(error).__name__}"])
            with self._lock:
                self._backlog -= nbytes
            if answer:
                self._answer(peer, request, answer)

        with self._lock:
            self._backlog += nbytes
        with contextlib.suppress(AgentClosed):
            pool.submit(handle)

    def _answer(self, peer: Member, request: Message, answer: Message) -> None:
        self._exchange.tell(peer, answer._replace(number=request.number))

    def _chunks_at_hand(self, peer: Member, request: Message) -> Message | None:
        assert self._owned
        addresses = self._owned.at_hand(request.texts, request.table)
        if addresses is not None:
            return Message(MessageKind.PLACES, (), places_of(request.table, addresses))
        self._queue(self.filling, self._chunks, peer, request)
        return None

    def _chunks(self, peer: Member, request: Message) -> Message:
        assert self._owned
        try:
            contents = self._owned.verify_labels(request.texts)
        except GroupError as collection:
            problem = (
                f"{peer} and {self._own} disagree on the metadata of {collection}; a URI must mean"
                " the same array on all ranks, and it must not change while they run"
            )
            return Message(MessageKind.CONFLICT, [problem])
        addresses = self._owned.hold(contents, request.table)
        return Message(MessageKind.PLACES, (), places_of(request.table, addresses))

    def _exported(self, peer: Member, request: Message) -> Message:
        assert self._exports
        exports, (kind, texts, table, number) = self._exports, request
        try:
            if kind == MessageKind.FILES:
                addresses, lease, doubted = exports.read(texts, table)
                answer = Message(MessageKind.PLACES, doubted, places_of(table, addresses))
                exports.lend((peer.agent, number), lease)
                return answer
            if kind == MessageKind.STAT:
                answer = _found(exports.stat(texts))
            elif len(texts) == len(table) == 1:
                answer = Message(
                    MessageKind.FOUND, exports.children(texts[0], max(int(table[0, 0]), 0))
                )
            else:
                raise TransferError("the request names no folder")
            if len(encode(answer)) > MAX_MESSAGE_BYTES:
                raise TransferError(f"the answer takes over {MAX_MESSAGE_BYTES} bytes")
            return answer
        except TransferError as error:
            return Message(MessageKind.FAILED, [str(error)])


def _found(blobs: list[Blob | TransferError | None]) -> Message:
    rows = [
        (blob.size, *blob.version)
        if isinstance(blob, Blob)
        else (UNREADABLE if blob else ABSENT, *NO_VERSION)
        for blob in blobs
    ]
    errors = [str(blob) if isinstance(blob, TransferError) else "" for blob in blobs]
    return Message(
        MessageKind.FOUND, errors, np.array(rows, np.int64).reshape(-1, 1 + len(NO_VERSION))
    )
