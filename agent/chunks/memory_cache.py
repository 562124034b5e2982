"""The memory tier of a rank that has no group."""

from __future__ import annotations

from collections.abc import Sequence

from damacy.agent.cache import HIT, CacheLookup, ChunkCache
from damacy.agent.chunks.pieces import CacheUse, Pieces, Reads
from damacy.agent.chunks.tiers import Held, MemoryTier, Read
from damacy.agent.compiled import sort_found, whole_reads
from damacy.agent.memory import Region


class MemoryCache(MemoryTier):
    """Keeps the first pieces that it meets. A piece is a hit once it has decoded."""

    def __init__(self, region: Region) -> None:
        self._cache = ChunkCache(region)

    def hold(self, pieces: Pieces, rows: range, below: Read) -> Held:
        cache, table = self._cache, pieces.table[rows.start : rows.stop]
        look_up = cache.look_up if pieces.use is CacheUse.FILL else cache.peek
        found = look_up(pieces.source.contents, table)
        held = _HeldInCache(cache, found, rows.start)
        held.addresses, held.is_hit, claimed = sort_found(found.state, found.address)
        if len(claimed):
            reads = whole_reads(table, claimed, found.address, cache.region.address)
            held.transfers.append((reads, below(Reads(pieces.source, reads, cache.region))))
        return held


class _HeldInCache(Held):
    hits_have_decoded = True

    def __init__(self, cache: ChunkCache, found: CacheLookup, first: int) -> None:
        self.transfers = []
        self._cache, self._found, self._first = cache, found, first

    def confirm(self, rows: range) -> tuple[int, int]:
        own = range(rows.start - self._first, rows.stop - self._first)
        return self._cache.confirm(self._found, own)

    def reject(self, damaged: Sequence[int]) -> None:
        # A bad transfer may have hit a part that the batch which read it did not decode.
        self._cache.discard(self._found, [row - self._first for row in damaged], HIT)
        self._cache.abandon(self._found)
