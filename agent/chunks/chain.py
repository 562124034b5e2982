"""The tiers below the memory tier, each of which passes on what it lacks to the next."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints, Ints2
from damacy.agent.backend import BLOB, Failures
from damacy.agent.chunks.pieces import Blobs, CacheUse, Reads
from damacy.agent.chunks.tiers import Read, Tier, read_storage
from damacy.agent.compiled import whole_reads
from damacy.agent.errors import TransferTimeout
from damacy.agent.memory import Region
from damacy.agent.transfer import Transfer


class TierChain:
    """`tiers` come nearest first. Below the last, `agent` reads storage."""

    def __init__(self, agent: Agent, tiers: Sequence[Tier]) -> None:
        self.from_storage: Read = partial(read_storage, agent)
        self._tiers = tiers
        self._from_tiers = self.from_storage
        for tier in reversed(tiers):
            self._from_tiers = partial(tier.read, below=self._from_tiers)

    def read(self, reads: Reads) -> Transfer:
        """Start to copy bytes into registered host memory."""
        if not self._tiers or reads.use is CacheUse.NONE:
            return self.from_storage(reads)
        transfer = self._from_tiers(reads)
        return transfer.then(partial(self._show_landed, reads, weakref.proxy(transfer)))

    def request_bytes(self) -> int | None:
        """What a request costs while a tier spares storage nearly all of them."""
        return next((tier.request_bytes for tier in self._tiers if tier.request_bytes), None)

    def discard(self, source: Blobs, pieces: Ints2, rows: Ints) -> None:
        """Never give these pieces again."""
        wholes = whole_reads(pieces, rows, np.zeros(len(pieces), np.int64), 0)
        for tier in self._tiers:
            tier.discard(Reads(source, wholes, Region.of(bytearray())))

    def stop(self) -> None:
        for tier in self._tiers:
            tier.stop()

    def join(self, deadline: float) -> bool:
        ended = [tier.join(deadline) for tier in self._tiers]
        return all(ended)

    def _show_landed(self, reads: Reads, transfer: Transfer, failures: Failures) -> Failures:
        if any(isinstance(error, TransferTimeout) for error in failures.values()):
            return failures  # other rows may not have ended either
        movers = transfer.bytes_by_backend.keys()
        if not (others := [tier for tier in self._tiers if movers - {tier.mover}]):
            return failures
        weak = [number for number, blob in enumerate(reads.source.blobs) if blob.version.is_weak]
        if len((sound := _without(reads, failures, [*weak, *transfer.doubted])).table):
            for tier in others:
                tier.keep(sound)
        return failures


def _without(reads: Reads, failures: Failures, blobs: list[int]) -> Reads:
    if not (failures or blobs):
        return reads
    is_sound = ~np.isin(reads.table[:, BLOB], blobs)
    is_sound[list(failures)] = False
    return reads.take(np.flatnonzero(is_sound))
