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
from damacy.agent.chunks.pieces import Reads
from damacy.agent.chunks.tiers import Read, Tier
from damacy.agent.compiled import prepare_ranges, total_length
from damacy.agent.errors import AgentClosed
from damacy.agent.group.compiled import (
    copy_own,
    deal,
    length_of,
    owners_of,
    request_table,
    split_reads,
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
    reads: Reads
    below: Read
    ranges: Ints2
    pieces: Ints2
    region: Region
    moved: Counter[str]
    doubted: bytearray
    transfers: _Transfers  # from storage


class Fetcher(Tier):
    """For one reader of the group's data. `agent` is its own way to storage."""

    def __init__(self, session: GroupSession, agent: Agent) -> None:
        self._joined: GroupSession | None = session
        self._agent = agent
        self._workers = Workers("group-fetch", _THREADS, agent.settings.cpus)
        self._stopped = threading.Event()

    @property
    def _session(self) -> GroupSession:
        if session := self._joined:
            return session
        raise AgentClosed("this rank has left the group")

    def read(self, reads: Reads, below: Read) -> Transfer:
        """A blob of no collection comes from `below`. An owner keeps whole pieces."""
        (blobs, _, collections), region = reads.source, reads.region
        table, rows = prepare_ranges(reads.table, len(blobs), region.nbytes, MAX_WANTED_BYTES)
        if not len(table):
            return Transfer([], 0, None)
        split, pieces = split_reads(reads.table, table, rows)
        results = Counter[str](), bytearray(len(blobs))
        asked = reads._replace(table=split), below, table, pieces, region
        order = _Order(blobs, collections, *asked, *results, [])
        # Each byte counts for its true mover, so none is left for the job's own.
        job = Job(
            0, self._workers.submit(self._fetch, order), "", *results, partial(_progress, order)
        )
        part = TransferPart(job, rows, blobs[table[0, BLOB]].uri, total_length(table))
        timeout_s = self._agent.settings.timeout_s
        return Transfer([part], len(table), timeout_s and 2 * timeout_s)  # the owner's, then ours

    def discard(self, reads: Reads) -> None:
        """A piece's owner may hold a copy that was damaged on its way."""
        blobs, _, collections = reads.source
        for number, offset, nbytes, *_ in reads.table.tolist():
            self._discard(blobs[number], collections[number], offset, nbytes)

    def _discard(self, blob: Blob, collection: Collection | None, offset: int, nbytes: int) -> None:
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
        self._joined = None  # it holds the cache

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
        return order.below(order.reads.take(rows)), rows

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
