"""What becomes of a batch whose files may have changed, or whose chunks did not decode."""

from __future__ import annotations

from operator import attrgetter

import numpy as np

from damacy.agent import AgentClosed, AgentError
from damacy.agent.cache import CLAIMED, ChunkCache
from damacy.agent.chunks.store import Acquired, ChunkStore
from damacy.engine.planner import PlannedBatch
from damacy.errors import DamacyError, StorageError, typed
from damacy.store.catalog.catalog import Catalog
from damacy.store.catalog.layouts import misfits

_IS_DOUBTED, _IS_CACHED_WEAKLY = attrgetter("is_doubted"), attrgetter("is_cached_weakly")


class Outdated(Exception):
    """Stands in for a batch's error when it must be read again, past the caches.

    A file of it has been touched. So cached chunks may be older than the others, or the reads may
    have met another file, which has since been put back.
    """


class Doubts:
    """Checks that files have not changed under a batch, and forgets what made one fail."""

    def __init__(self, catalog: Catalog, store: ChunkStore, gpu_cache: ChunkCache | None) -> None:
        self._catalog = catalog
        self._store = store
        self._gpu_cache = gpu_cache

    def settle(self, batch: PlannedBatch, acquired: Acquired) -> None:
        """Give a batch an error unless these of its chunks, which have landed, fit its plan."""
        if stale := _cached_misfits(batch, acquired):
            batch.damaged_rows += stale
            batch.error = Outdated()
            return
        rows = acquired.rows
        doubted = {number for _, transfer in acquired.transfers for number in transfer.doubted}
        if any(map(_IS_DOUBTED, batch.files)):
            doubted |= {number for number, file in enumerate(batch.files) if file.is_doubted}
        if not doubted:
            return
        tables = batch.plan.arrays, batch.plan.chunks[rows.start : rows.stop]
        try:
            is_newer = self._catalog.settle_doubts(batch.keys, batch.files, doubted, *tables)
        except AgentClosed:
            raise
        except (AgentError, DamacyError) as error:
            batch.error = typed(error)
            return
        if is_newer and not batch.request.uncached:
            batch.error = Outdated()

    def note_failure(self, batch: PlannedBatch) -> None:
        """Forget what made a batch fail, so that the same samples do not fail for ever."""
        for row in batch.damaged_rows:
            self._catalog.changes.note_damage(batch.files[batch.plan.chunks["file"][row]])
        for acquired in batch.acquired:
            self._store.reject(batch.pieces, acquired, batch.damaged_rows)
        if cache := self._gpu_cache:  # else each batch that touches the chunk would decode it whole
            cache.discard(batch.in_gpu_cache, batch.damaged_rows, CLAIMED)
            cache.abandon(batch.in_gpu_cache)
        self.note_error(batch.error)

    def note_error(self, error: Exception | None) -> None:
        if isinstance(error, StorageError) and not error.is_outage:
            self._catalog.changes.note_change()


def _cached_misfits(batch: PlannedBatch, acquired: Acquired) -> list[int]:
    """Find cached chunks that do not fit their block tables.

    Under a weak version, a cached chunk and its block table may be of different contents.
    """
    plan, held, rows = batch.plan, acquired.held, acquired.rows
    if not held or not any(map(_IS_CACHED_WEAKLY, batch.files)):
        return []
    homes = np.zeros(len(plan.chunks), np.int64)
    homes[rows.start : rows.stop] = held.addresses * held.is_hit
    suspects = np.flatnonzero((homes != 0) & (plan.chunks["layout"] != 0))
    return list(misfits(plan.arrays, plan.chunks, suspects, homes))
