"""The cache of a node, as the memory tier of a rank's chunk store."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from damacy.agent.arrays import Ints, Ints2
from damacy.agent.backend import BLOB, OFFSET, Failures, Job
from damacy.agent.chunks.pieces import PIECE_LENGTH, PIECE_OFFSET, Blobs, CacheUse, Pieces, Reads
from damacy.agent.chunks.tiers import Held, MemoryTier, Read, TierGaveUp
from damacy.agent.group.compiled import copy_own, count_hits, sort_shared
from damacy.agent.group.messages import NOBODY
from damacy.agent.group.node.cache import CLAIM_ALL, CLAIM_NONE
from damacy.agent.group.node.filling import Filler, Lookup
from damacy.agent.group.peer_tier import owners_in
from damacy.agent.group.peers import Peers
from damacy.agent.transfer import Transfer, TransferPart


class NodeTier(MemoryTier):
    """Gives all that the node holds, and takes in what the node owns."""

    def __init__(self, filler: Filler, peers: Peers | None) -> None:
        self.filler = filler
        self._peers = peers

    def hold(self, pieces: Pieces, rows: range, below: Read) -> Held:
        source, table = pieces.source, pieces.table[rows.start : rows.stop]
        return self._hold(source, table, pieces.use, below, rows.start)

    def copy(self, reads: Reads, below: Read) -> Ints:
        """Copy parts of pieces, which it takes in whole and waits for. Returns the rows left."""
        wholes = _whole_pieces(reads.table)
        held = self._hold(reads.source, wholes, reads.use, below, 0)
        rows = np.arange(len(wholes))
        if any(transfer.failures() or transfer.doubted for _, transfer in held.transfers):
            return rows  # whoever reads those meets the cause
        inside = reads.table[:, OFFSET] - reads.table[:, PIECE_OFFSET]
        addresses = np.where(held.addresses, held.addresses + inside, 0)
        return copy_own(addresses, reads.table, rows, reads.region.address)

    def _hold(self, source: Blobs, table: Ints2, use: CacheUse, below: Read, first: int) -> Held:
        may_claim = self._owned(source, table) if use is CacheUse.FILL else CLAIM_NONE
        lookup = self.filler.look_up(source, table, may_claim, below)
        held = _Shared(self.filler, lookup, first)
        held.addresses = lookup.found.address
        held.is_hit, claimed, awaited = sort_shared(lookup.found.state)
        if len(claimed):
            held.transfers.append((table[claimed], self.filler.fill(lookup, claimed)[0]))
        if len(awaited):
            outcome = self.filler.waiters.submit(self._await_others, lookup, awaited)
            part = TransferPart(Job(0, outcome, ""), np.arange(len(table)), "", 0)
            held.transfers.append((table, Transfer([part], 0, None)))
        return held

    def _owned(self, source: Blobs, table: Ints2) -> Ints:
        """A flag for each piece. What cannot be asked of another node is every node's own."""
        if not self._peers:
            return CLAIM_ALL
        view = self._peers.view()
        if len(view.owners) == 1:
            return CLAIM_ALL
        owners = owners_in(view, source, table, OFFSET)
        return np.isin(owners, [view.own_node, NOBODY]).astype(np.int64)

    def _await_others(self, lookup: Lookup, rows: Ints) -> Failures:
        lost = self.filler.wait(lookup, rows).tolist()
        return dict.fromkeys(lost, TierGaveUp("another rank did not read it into the node's cache"))


class _Shared(Held):
    """Its claims need no word from the batch: they end with their reads."""

    def __init__(self, filler: Filler, lookup: Lookup, first: int) -> None:
        self.transfers = []
        self._cache, self._found, self._first = filler.cache, lookup.found, first

    def confirm(self, rows: range) -> tuple[int, int]:
        own = slice(rows.start - self._first, rows.stop - self._first)
        return count_hits(self._found.state[own])

    def reject(self, damaged: Sequence[int]) -> None:
        rows = [row - self._first for row in damaged if self.addresses[row - self._first]]
        self._cache.discard(self._found.entry[rows])


def _whole_pieces(reads: Ints2) -> Ints2:
    return np.ascontiguousarray(reads[:, [BLOB, PIECE_OFFSET, PIECE_LENGTH, PIECE_LENGTH]])
