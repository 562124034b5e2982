"""Reads ranges through their owners, and from storage what those do not give."""

from __future__ import annotations

import threading
import zlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, as_completed, wait
from functools import partial
from typing import NamedTuple

import numpy as np

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints, Ints2
from damacy.agent.backend import BLOB, Blob, Failures, Job
from damacy.agent.compiled import prepare_ranges, total_length
from damacy.agent.errors import AgentClosed
from damacy.agent.group.compiled import (
    copy_own,
    deal,
    length_of,
    merged_reads,
    owners_of,
    request_table,
    take_pieces,
)
from damacy.agent.group.labels import Collection, label_of
from damacy.agent.group.messages import MAX_WANTED_BYTES, NOBODY, Message, MessageKind
from damacy.agent.group.pull import Pulled, Wanted
from damacy.agent.group.session import GroupSession
from damacy.agent.group.settings import CACHE, NODE_SCHEME, GroupError
from damacy.agent.memory import Region
from damacy.agent.transfer import Transfer, TransferPart
from damacy.agent.workers import Workers

_THREADS = 16
_STUCK_CHECK_S = 0.2
_EXPORTED = f"{NODE_SCHEME}://"

_Asked = dict[Future[Pulled], tuple[Ints, str]]  # the rows of each, and their mover
_Transfers = list[tuple[Transfer, Ints]]


class _Order(NamedTuple):
    blobs: Sequence[Blob]
    collections: Sequence[Collection | None]
    ranges: Ints2
    pieces: Ints2
    region: Region
    moved: Counter[str]
    doubted: bytearray
    transfers: _Transfers  # from storage


class Fetcher:
    """For one reader of the group's data. `agent` is its own way to storage."""

    def __init__(self, session: GroupSession, agent: Agent) -> None:
        self._session = session
        self._agent = agent
        self._workers = Workers("group-fetch", _THREADS, agent.settings.cpus)
        self._stopped = threading.Event()

    def gather(
        self,
        blobs: Sequence[Blob],
        collections: Sequence[Collection | None],
        ranges: Ints2,
        pieces: Ints2,
        region: Region,
    ) -> Transfer:
        """As `Agent.gather`, into host memory. A blob of no collection comes from storage.

        `pieces` has the (offset, length) of the whole that each range is part of. That is what its
        owner keeps. Ranges must be in the order of their targets, and own the gaps between them.
        """
        table, rows = prepare_ranges(ranges, len(blobs), region.nbytes, MAX_WANTED_BYTES)
        if not len(table):  # a chunk's file may be empty
            return Transfer([], 0, None)
        results = Counter[str](), bytearray(len(blobs))
        order = _Order(blobs, collections, table, take_pieces(pieces, rows), region, *results, [])
        # Each byte counts for its true mover, so none is left for the job's own.
        job = Job(
            0, self._workers.submit(self._fetch, order), "", *results, partial(_progress, order)
        )
        part = TransferPart(job, rows, blobs[table[0, BLOB]].uri, total_length(table))
        timeout_s = self._agent.settings.timeout_s
        return Transfer([part], len(table), timeout_s and 2 * timeout_s)  # the owner's, then ours

    def discard(self, blob: Blob, collection: Collection | None, offset: int, nbytes: int) -> None:
        """This piece did not decode. Its owner may hold a copy that was damaged on its way."""
        session, view = self._session, self._session.membership.view
        ranges, pieces = np.array([[0, offset, 1, 0]]), np.array([[offset, nbytes]])
        (owner,) = owners_of(ranges, pieces, np.array([_key(blob, collection)]), view.shares)
        if owner == NOBODY or not collection or nbytes <= 0:
            return
        table, _ = request_table(ranges, pieces, np.zeros(1, np.int64))
        if view.owners[owner] is not session.membership.own:
            message = Message(MessageKind.DAMAGED, [label_of(collection, blob)], table)
            session.exchange.tell(view.owners[owner], message)
        elif session.owned:
            session.owned.discard_own([blob], table)

    def stop(self) -> None:
        self._stopped.set()
        self._workers.stop()

    def _fetch(self, order: _Order) -> Failures:
        asked: _Asked = {}
        try:
            self._ask_all(order, asked)
        finally:  # also after an error: once this job is done, the region may be lent again
            wait(asked)
            failures = self._await_storage(order)
        return failures

    def _ask_all(self, order: _Order, asked: _Asked) -> None:
        session, ranges, transfers = self._session, order.ranges, order.transfers
        if displaced := session.membership.displaced:
            raise GroupError(displaced)
        view = session.membership.view
        keys = np.array(list(map(_key, order.blobs, order.collections)), np.int64)
        owners = owners_of(ranges, order.pieces, keys, view.shares)
        dealt, requests = deal(ranges, owners, len(view.owners))

        own, unowned = [], []
        for owner, first, stop in requests.tolist():
            rows = dealt[first:stop]
            if owner == NOBODY or view.owners[owner].agent in session.exchange.down:
                unowned.append(rows)
            elif view.owners[owner] is session.membership.own:
                own.append(rows)
            else:
                outcome = session.pull(view.owners[owner], _wanted(order, rows)[0])
                asked[outcome] = rows, session.settings.transport
        transfers.extend(self._from_storage(order, rows) for rows in unowned)
        for rows in own:
            left, will_fit = self._from_own_cache(order, rows)
            if will_fit:
                mover = self._agent.backend(order.blobs[ranges[left[0], BLOB]].uri).name
                asked[session.server.filling.submit(self._into_own_cache, order, left)] = (
                    left,
                    mover,
                )
            elif len(left):
                transfers.append(self._from_storage(order, left))
        for outcome in as_completed(asked):
            (rows, mover), missing = asked[outcome], outcome.result().missing
            order.moved[mover] += length_of(ranges, rows) - length_of(ranges, missing)
            if len(missing):
                transfers.append(self._from_storage(order, missing))

    def _from_own_cache(self, order: _Order, rows: Ints) -> tuple[Ints, bool]:
        """Returns the rows that it lacks, and whether it will take any of those."""
        owned, ranges = self._session.owned, order.ranges
        assert owned
        table, named = request_table(ranges, order.pieces, rows)
        addresses, pending = owned.peek([order.blobs[number] for number in named.tolist()], table)
        left = copy_own(addresses, ranges, rows, order.region.address)
        order.moved[CACHE] += length_of(ranges, rows) - length_of(ranges, left)
        return left, pending

    def _into_own_cache(self, order: _Order, rows: Ints) -> Pulled:
        owned = self._session.owned
        assert owned
        wanted, blobs = _wanted(order, rows)
        addresses = owned.hold_own(wanted.request.texts, blobs, wanted.request.table)
        return Pulled(copy_own(addresses, order.ranges, rows, order.region.address))

    def _from_storage(self, order: _Order, rows: Ints) -> tuple[Transfer, Ints]:
        blobs, agent = order.blobs, self._agent
        gap = agent.backend(blobs[order.ranges[rows[0], BLOB]].uri).request_bytes
        reads, firsts = merged_reads(order.ranges, rows, gap, agent.settings.max_read_bytes)
        return agent.gather(blobs, reads, order.region), firsts

    def _await_storage(self, order: _Order) -> Failures:
        failures: Failures = {}
        for transfer, rows in order.transfers:
            failures.update({int(rows[row]): error for row, error in transfer.failures().items()})
            while not transfer.done:  # and so this job is not done either
                if self._stopped.wait(_STUCK_CHECK_S):
                    raise AgentClosed("the agent is closed")
            order.moved.update(transfer.bytes_by_backend)
            for number in transfer.doubted:
                order.doubted[number] = 1
        return failures


def _progress(order: _Order) -> object:
    return order.moved.copy(), [transfer.progress() for transfer, _ in order.transfers]


def _key(blob: Blob, collection: Collection | None) -> int:
    """An exported file has no owner: whoever kept it would be no nearer than its node.

    Nor has one of a weak version, since its label could name two contents.
    """
    if not collection or blob.version.is_weak or blob.uri.startswith(_EXPORTED):
        return NOBODY
    return zlib.crc32(blob.uri.encode(errors="surrogatepass"))


def _wanted(order: _Order, rows: Ints) -> tuple[Wanted, list[Blob]]:
    table, named = request_table(order.ranges, order.pieces, rows)
    blobs = [order.blobs[number] for number in named.tolist()]
    collections = filter(None, (order.collections[number] for number in named.tolist()))
    request = Message(MessageKind.CHUNKS, list(map(label_of, collections, blobs)), table)
    return Wanted(request, order.ranges, rows, order.region), blobs
