"""What becomes of a batch whose files may have changed, or whose chunks did not decode."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING

from damacy.agent import AgentClosed, AgentError
from damacy.engine.planner import PlannedBatch
from damacy.engine.wave import Segment
from damacy.errors import DamacyError, StorageError, typed
from damacy.store.catalog.catalog import Catalog

if TYPE_CHECKING:
    from damacy.engine.sharing import Sharing

_IS_DOUBTED = attrgetter("is_doubted")


class Outdated(Exception):
    """Stands in for a batch's error when it must be read again, past the caches.

    A file of it has been touched. So cached chunks may be older than the others, or the reads may
    have met another file, which has since been put back.
    """


class Doubts:
    """Checks that files have not changed under a batch, and forgets what made one fail."""

    def __init__(self, catalog: Catalog, sharing: Sharing | None) -> None:
        self._catalog = catalog
        self._sharing = sharing

    def settle(self, segment: Segment) -> None:
        """Give a segment's batch an error unless its finished reads fit what was planned."""
        batch, rows = segment.batch, segment.rows
        doubted = {number for _, transfer in segment.transfers for number in transfer.doubted}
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
        if self._sharing:
            self._sharing.discard_damaged(batch)
        self.note_error(batch.error)

    def note_error(self, error: Exception | None) -> None:
        if isinstance(error, StorageError) and not error.is_outage:
            self._catalog.changes.note_change()
