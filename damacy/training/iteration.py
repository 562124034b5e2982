"""Hands out the steps of one pass as batches, and counts them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from damacy.config import Config
from damacy.diagnostics.replay.record import keep_record
from damacy.engine.reader import Reader
from damacy.errors import DamacyError
from damacy.training.epochs import EpochPosition, PassProgress
from damacy.training.field_batch import FieldBatch
from damacy.training.fields.layout import BatchLayout
from damacy.training.outputs import Lender
from damacy.training.sampling.draws import Draws
from damacy.training.steps import Pass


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

    def _take(self, asked_at: float) -> list[FieldBatch]:
        if not (found := self.steps.next()):
            return []
        step, slot, skipped = found
        drawn = step.drawn
        try:
            tensors = self.lender.tensors(slot, self.layout.outputs, len(drawn.source))
        except RuntimeError:  # ours, or the framework's
            self.reader.raise_if_dead()
            raise
        batch = FieldBatch(
            tensors,
            index=drawn.indices.copy(),
            source=drawn.source.copy(),
            origin=drawn.origin.copy(),
            flips=drawn.flips.copy(),
            turns=drawn.turns.copy(),
            valid=step.valid,
            skipped=skipped,
            _transform=partial(self.layout.transforms.to_finest, drawn),
        )
        before, self.end = self.end, EpochPosition(self.end.epoch, step.end, step.is_last)
        self.progress.place = before if self.is_one_ahead else self.end
        self.progress.batches += 1
        self.draws.passed(before.position)  # this batch may have to come again
        self.reader.note_emitted(asked_at)
        return [batch]
