"""The caches of other nodes, as a tier of a rank's chunk store."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

import numpy as np

from damacy.agent.arrays import Ints, Ints2
from damacy.agent.backend import BLOB, LENGTH, Blob, Failures, Job, Settings
from damacy.agent.chunks.pieces import PIECE_OFFSET, Blobs, Collection, Reads
from damacy.agent.chunks.tiers import Read, Tier, TierGaveUp
from damacy.agent.errors import AgentClosed
from damacy.agent.group.compiled import deal, length_of, owners_of, request_table, split_reads
from damacy.agent.group.labels import label_of
from damacy.agent.group.messages import NOBODY, Message, MessageKind
from damacy.agent.group.node.cache import can_be_shared
from damacy.agent.group.peers import Peers
from damacy.agent.group.pull import Pulled, Wanted
from damacy.agent.group.records import Member
from damacy.agent.group.roster import View
from damacy.agent.memory import Region
from damacy.agent.transfer import Transfer, TransferPart
from damacy.agent.workers import Workers

_THREADS = 16
_STUCK_CHECK_S = 0.2


@dataclass
class _Order:
    reads: Reads  # none is longer than a request
    below: Read
    doubted: bytearray
    moved: Counter[str] = field(default_factory=Counter)
    asked: dict[Future[Pulled], Ints] = field(default_factory=dict)  # with the rows of each
    passed_on: list[tuple[Transfer, Ints]] = field(default_factory=list)

    def pass_on(self, rows: Ints) -> None:
        if len(rows):
            self.passed_on.append((self.below(self.reads.take(rows)), rows))

    def progress(self) -> object:
        return self.moved.copy(), [transfer.progress() for transfer, _ in self.passed_on]


class PeerTier(Tier):
    """Asks one rank of the node that owns a piece. What that does not give is passed on."""

    def __init__(self, peers: Peers, settings: Settings) -> None:
        self._peers = peers
        self._timeout_s = settings.timeout_s and 2 * settings.timeout_s  # the owner's, then ours
        self._workers = Workers("group-fetch", _THREADS, settings.cpus)
        self._blocks: list[Region] = []
        self._stopped = Future[Pulled]()  # so that it can be awaited beside the answers

    def register(self, region: Region) -> None:
        self._blocks.append(region)

    def read(self, reads: Reads, below: Read) -> Transfer:
        view, owned = self._peers.view(), self._peers.owned
        # What this node has claimed, peers may be waiting for: asking them could close a circle.
        is_claimed = owned and reads.region is owned.filler.cache.region
        if is_claimed or len(view.owners) == (view.own_node != NOBODY):
            return below(reads)
        table, rows = split_reads(reads.table)
        if not len(table):  # a chunk's file may be empty
            return below(reads)
        order = _Order(reads._replace(table=table), below, bytearray(len(reads.source.blobs)))
        outcome = self._workers.submit(self._fetch, order, view)
        # Each byte counts for its true mover, so none is left for the job's own.
        job = Job(0, outcome, "", order.moved, order.doubted, order.progress)
        uri = reads.source.blobs[table[0, BLOB]].uri
        part = TransferPart(job, rows, uri, int(table[:, LENGTH].sum()))
        return Transfer([part], len(table), self._timeout_s)

    def discard(self, reads: Reads) -> None:
        """Their owners may hold copies that were damaged on their way."""
        view, table = self._peers.view(), reads.table[reads.table[:, LENGTH] > 0]
        table[:, LENGTH] = 1  # any part names its piece
        owners = owners_in(view, reads.source, table, PIECE_OFFSET)
        dealt, requests = deal(table, owners, len(view.owners))
        for owner, first, stop in requests.tolist():
            if peer := self._asked_of(view, owner):
                request = _request(reads._replace(table=table), dealt[first:stop])
                self._peers.exchange.tell(peer, request._replace(kind=MessageKind.DAMAGED))

    def stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_exception(AgentClosed())
        self._workers.stop()
        self._peers.exchange.forget(self._blocks)
        self._blocks = []

    def join(self, deadline: float) -> bool:
        return self._workers.join(deadline)

    def _fetch(self, order: _Order, view: View) -> Failures:
        try:
            stuck = self._ask_owners(order, view)
        finally:  # also after an error: once this job is done, the region may be lent again
            list(self._answers(order))
            failures = self._await_below(order)
        return failures | stuck

    def _ask_owners(self, order: _Order, view: View) -> Failures:
        reads, table = order.reads, order.reads.table
        owners = owners_in(view, reads.source, table, PIECE_OFFSET)
        dealt, requests = deal(table, owners, len(view.owners))
        unasked = [dealt[:0]]
        for owner, first, stop in requests.tolist():
            rows = dealt[first:stop]
            if peer := self._asked_of(view, owner):
                wanted = Wanted(_request(reads, rows), table, rows, reads.region, reads.hold)
                order.asked[self._peers.pull(peer, wanted)] = rows
            else:
                unasked.append(rows)
        order.pass_on(np.sort(np.concatenate(unasked)))

        stuck: Failures = {}
        for outcome in self._answers(order):
            pulled, rows = outcome.result(), order.asked[outcome]
            nbytes = length_of(table, rows) - length_of(table, pulled.missing)
            order.moved[self._peers.settings.transport] += nbytes
            if pulled.is_stuck:
                stuck |= dict.fromkeys(rows.tolist(), TierGaveUp(pulled.reason))
            else:
                order.pass_on(pulled.missing)
        return stuck

    def _answers(self, order: _Order) -> Iterator[Future[Pulled]]:
        """As they come. A rank that closes waits for none: its owners may be waiting for it."""
        awaited = set(order.asked)
        while awaited:
            ended = wait([*awaited, self._stopped], return_when=FIRST_COMPLETED).done
            self._check_open(0)
            awaited -= ended
            yield from ended

    def _check_open(self, after_s: float) -> None:
        if wait([self._stopped], after_s).done:
            raise AgentClosed("the agent is closed")

    def _asked_of(self, view: View, owner: int) -> Member | None:
        """Always the same rank of a node, while it answers; and another for each neighbour."""
        if owner in (NOBODY, view.own_node):
            return None
        down = self._peers.exchange.down
        usable = [member for member in view.owners[owner] if member.agent not in down]
        return usable[self._peers.settings.rank % len(usable)] if usable else None

    def _await_below(self, order: _Order) -> Failures:
        failures: Failures = {}
        for transfer, rows in order.passed_on:
            failures.update({int(rows[row]): error for row, error in transfer.failures().items()})
            while not transfer.done:  # and so this job is not done either
                self._check_open(_STUCK_CHECK_S)
            order.moved.update(transfer.bytes_by_backend)
            for number in transfer.doubted:
                order.doubted[number] = 1
        return failures


def owners_in(view: View, source: Blobs, table: Ints2, offset_column: int) -> Ints:
    """For each row, the node that owns the piece which starts at the offset in that column."""
    keys = np.array(list(map(_key, source.blobs, source.collections)), np.int64)
    return owners_of(table, offset_column, keys, view.shares)


def _key(blob: Blob, collection: Collection | None) -> int:
    if not (collection and can_be_shared(blob)):
        return NOBODY
    return zlib.crc32(blob.uri.encode(errors="surrogatepass"))


def _request(reads: Reads, rows: Ints) -> Message:
    table, named = request_table(reads.table, rows)
    blobs, contents, collections = reads.source
    labels = [
        label_of(collection, blobs[number], contents[number])
        for number in named.tolist()
        if (collection := collections[number])
    ]
    return Message(MessageKind.CHUNKS, labels, table)
