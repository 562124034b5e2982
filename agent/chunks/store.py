"""Gives pieces an address in host memory, and has the tiers fill it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints
from damacy.agent.backend import BLOB, OFFSET, Blob
from damacy.agent.chunks.chain import TierChain
from damacy.agent.chunks.pieces import CacheUse, Pieces, Reads, Release
from damacy.agent.chunks.ring import Ring
from damacy.agent.chunks.tiers import Held, MemoryTier, Tier, Transfers
from damacy.agent.compiled import count_pieces, give_addresses, lay_out
from damacy.agent.memory import Lease, Region
from damacy.agent.transfer import Transfer

# What one `acquire` takes of the ring. Its memory comes back all at once, so small shares keep more
# reads in flight. But each costs some Python: so all pieces, or all that are left, may take more.
_USUAL_SHARE, _SHARE_OF_REST, _SHARE_OF_ALL = 18, 12, 6
_NOT_HELD: Ints = np.empty(0, np.int64)


class Acquired:
    """A run of pieces, whose parts have their addresses. Wait for `transfers` before reading."""

    def __init__(self, rows: range, held: Held | None) -> None:
        self.rows = rows
        self.held = held
        self.transfers: Transfers = [*held.transfers] if held else []
        self.cached_bytes = 0  # of its parts, found in the memory tier
        self.loan = _LeaseUsers()

    def release(self) -> None:
        """Give the memory back, once every transfer is `done` and nothing reads it any more."""
        self.loan.release()


class _LeaseUsers:
    """Counts the users of some leases. It is apart from the transfers, which may be among them."""

    def __init__(self) -> None:
        self.leases: list[Lease] = []
        self._users = 1
        self._lock = threading.Lock()

    def hold(self) -> Release:
        with self._lock:
            self._users += 1
        return self.release

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            is_last = not self._users
        for lease in self.leases if is_last else ():
            lease.release()


class ChunkStore:
    """Finds stored bytes in the nearest tier that has them.

    Args:
        agent: Reads storage.
        first_block: Of the ring.
        allocate: Gives the ring another block, or raises MemoryError.
        most_ring_bytes: Bounds the ring's growth, unless a single piece needs more.
        memory: The first tier. Its region is registered with the agent.
        tiers: Those between it and storage, the nearest first.
        gpu_twin: GPU memory as large as `first_block`, where DIRECT pieces are read to.
    """

    def __init__(
        self,
        agent: Agent,
        first_block: Region,
        allocate: Callable[[int], Region],
        most_ring_bytes: int,
        memory: MemoryTier | None = None,
        tiers: Sequence[Tier] = (),
        gpu_twin: Region | None = None,
    ) -> None:
        register = partial(_registered, agent, tiers)
        self.ring = Ring(register(first_block), lambda n: register(allocate(n)), most_ring_bytes)
        self.has_memory_tier, self.has_tiers = bool(memory), bool(tiers)
        self._memory = memory
        self._gpu_twin = gpu_twin and agent.register(gpu_twin)
        self._chain = TierChain(agent, tiers)
        self._damaged: set[tuple[Blob, int]] = set()  # with the offset of each piece
        self.request_bytes = self._chain.request_bytes

    def acquire(self, pieces: Pieces, first: int = 0, stop: int | None = None) -> Acquired:
        """Start to fetch as many of `pieces[first:stop]` as suit the ring; wait for room in it.

        It writes their parts' addresses into `pieces.parts`. One thread at a time calls it.
        """
        ring, twin, table, parts = self.ring, self._gpu_twin, pieces.table, pieces.parts
        size = twin.nbytes if twin else ring.nbytes
        usual = min(size // _USUAL_SHARE, ring.longest)
        most = min(size // (_SHARE_OF_REST if first else _SHARE_OF_ALL), ring.longest)
        rows = range(first, count_pieces(table[:stop], parts, first, usual, most, bool(twin)))
        held = None
        if self._memory and pieces.use is not CacheUse.NONE:
            held = self._memory.hold(pieces, rows, self.read)
        homes, is_hit = (held.addresses, held.is_hit) if held else (_NOT_HELD, _NOT_HELD)

        nbytes, to_host, to_gpu = lay_out(table, parts, first, rows.stop, homes, bool(twin))
        if twin and nbytes > twin.nbytes:
            nbytes, to_host, to_gpu = lay_out(table, parts, first, rows.stop, homes, False)
        acquired, start, address = Acquired(rows, held), 0, 0
        if nbytes:
            lease = ring.lease(nbytes, in_first_block=len(to_gpu) > 0)
            acquired.loan.leases.append(lease)
            start, address = lease.start, lease.address
        on_gpu = twin.address + start if twin else 0
        acquired.cached_bytes = give_addresses(
            table, parts, first, rows.stop, homes, is_hit, address, on_gpu, start, to_host, to_gpu
        )
        if len(to_host):
            reads = Reads(pieces.source, to_host, lease.pool.region, pieces.use, acquired.loan.hold)
            acquired.transfers.append((to_host, self.read(reads)))
        if twin and len(to_gpu):
            direct = self._chain.from_storage(Reads(pieces.source, to_gpu, twin))
            acquired.transfers.append((to_gpu, direct))
        return acquired

    def read(self, reads: Reads) -> Transfer:
        """Start to copy bytes into registered host memory, from the tiers below the memory tier."""
        return self._chain.read(reads)

    def confirm(self, runs: Sequence[Acquired], rows: range) -> tuple[int, int]:
        """Note that these pieces have decoded. Returns the memory tier's hits and misses."""
        hits = misses = 0
        for run in runs:
            shared = range(max(rows.start, run.rows.start), min(rows.stop, run.rows.stop))
            if run.held and shared:
                found, lacked = run.held.confirm(shared)
                hits, misses = hits + found, misses + lacked
        return hits, misses

    def reject(self, pieces: Pieces, acquired: Acquired, damaged: Sequence[int]) -> None:
        """Drop the claims of pieces that will not be decoded, and all copies of damaged ones."""
        rows = [row for row in damaged if row in acquired.rows]
        rows = sorted({*rows, *self._suspects(pieces, acquired, rows)})
        if acquired.held:
            acquired.held.reject(rows)
        if rows:
            self._chain.discard(pieces.source, pieces.table, np.array(rows, np.int64))

    def stop(self) -> None:
        self.ring.close()
        self._chain.stop()

    def join(self, deadline: float) -> bool:
        return self._chain.join(deadline)

    def _suspects(self, pieces: Pieces, acquired: Acquired, damaged: list[int]) -> list[int]:
        """The pieces that may have come in one reply with a damaged one.

        One that fails again is damaged in storage, and is no reason to drop others each time.
        """
        table, blobs = pieces.table, []
        for blob, offset in table[damaged][:, [BLOB, OFFSET]].tolist():
            if (piece := (pieces.source.blobs[blob], offset)) not in self._damaged:
                self._damaged.add(piece)
                blobs.append(blob)
        rows, held = acquired.rows, acquired.held
        is_suspect = np.isin(table[rows.start : rows.stop, BLOB], blobs)
        if held and held.hits_have_decoded:
            is_suspect &= held.is_hit == 0
        return list(itertools.compress(rows, is_suspect))


def _registered(agent: Agent, tiers: Sequence[Tier], block: Region) -> Region:
    for tier in tiers:
        tier.register(block)
    return agent.register(block)
