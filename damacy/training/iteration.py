"""Hands out the steps of one pass as batches, and counts them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from damacy.config import Config
from damacy.diagnostics.replay.record import keep_record
from damacy.engine.reader import Reader
from damacy.errors import DamacyError, ShutdownError
from damacy.training.epochs import EpochPosition, PassProgress
from damacy.training.field_batch import FieldBatch
from damacy.training.fields.layout import BatchLayout
from damacy.training.outputs import Lender
from damacy.training.sampling.draws import Draws
from damacy.training.steps import Pass, TrainingStep


@dataclass
class Iteration:
    """What one iterator over a Loader works with. Only the latest may be asked for a batch."""

    config: Config
    layout: BatchLayout
    draws: Draws
    reader: Reader
    lender: Lender
    steps: Pass
    progress: PassProgress
    end: EpochPosition  # after its latest batch
    is_one_ahead: bool  # that batch is still waiting for its step, so a state does not count it
    lock: threading.RLock  # the loader's, which the caller of `next` holds
    is_latest: Callable[[], bool]

    def next(self) -> list[FieldBatch]:
        """Return the next batch in a list, which is empty at the end.

        The caller can so pass the batch on, and keep nothing.
        """
        try:
            held = self.reader.timed(self._take)
        except DamacyError as error:
            starts = {field.name: field.start for field in self.layout.outputs}
            epoch, position, _ = self.end
            keep_record(error, self.config, epoch=epoch, position=position, fields=starts)
            self.progress.note_error()
            raise
        except BaseException:  # Ctrl-C, or from another signal's handler
            self.reader.close()  # its results may be out of step; the next pass opens another
            raise
        if not held and (waiting := self.steps.error):
            self.progress.note_error()
            self.draws.reported(waiting)
            raise waiting
        return held

    def work_ahead(self) -> None:
        """Do what `next` would, as far as it can be done early and on another thread."""
        if not self.lock.acquire(blocking=False):  # the loop may hold it while it closes the reader
            return
        try:
            # What fails here is left for `next`, which can raise it.
            with suppress(ShutdownError):
                if self.is_latest() and not self.reader.closed:
                    self._work_ahead()
        finally:
            self.lock.release()

    def _work_ahead(self) -> None:
        if self.draws.are_computed:
            self.steps.read_ahead()
        slot, step = self.reader.next_slot(), self.steps.coming
        if slot and step:
            with suppress(RuntimeError):
                views = self.lender.early_views(slot, self.layout.outputs, len(step.valid))
                self.reader.readied = slot, (views, self._empty_batch(step))

    def _take(self, asked_at: float) -> list[FieldBatch]:
        reader = self.reader
        readied, reader.readied = reader.readied, None
        if not (found := self.steps.next()):
            return []
        step, slot, skipped = found
        if readied and readied[0] is slot:
            views, batch = readied[1]
        else:
            views, batch = None, self._empty_batch(step)
        try:
            batch.data = self.lender.tensors(slot, self.layout.outputs, len(step.valid), views)
        except RuntimeError:  # ours, or the framework's
            reader.raise_if_dead()
            raise
        batch.skipped = skipped
        if (engine := reader.engine()).pace.is_pausing:  # a long step follows
            engine.during_step(self._job)
        before, self.end = self.end, EpochPosition(self.end.epoch, step.end, step.is_last)
        self.progress.place = before if self.is_one_ahead else self.end
        self.progress.batches += 1
        self.draws.passed(before.position)  # this batch may have to come again
        reader.note_emitted(asked_at)
        return [batch]

    @cached_property
    def _job(self) -> weakref.WeakMethod[Callable[[], None]]:
        return weakref.WeakMethod(self.work_ahead)

    def _empty_batch(self, step: TrainingStep) -> FieldBatch:
        drawn = step.drawn
        return FieldBatch(
            index=drawn.indices.copy(),
            source=drawn.source.copy(),
            origin=drawn.origin.copy(),
            flips=drawn.flips.copy(),
            turns=drawn.turns.copy(),
            valid=step.valid,
            _transform=partial(self.layout.transforms.to_finest, drawn),
        )
