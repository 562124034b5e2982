"""One pass over an epoch: reads its steps ahead, and replaces samples that cannot be read."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Flags
from damacy.devices.interface import Slot
from damacy.diagnostics.log import log
from damacy.distributed.ranks import Schedule
from damacy.engine.reader import Reader
from damacy.errors import DamacyError, DecodeError, StorageError, clear_callers, raised_again
from damacy.training.field_batch import Skipped
from damacy.training.fields.drawn import Drawn
from damacy.training.fields.layout import BatchLayout
from damacy.training.sampling.draws import Draws

_MAX_STAND_INS = 32  # tried for one sample
_MAX_REREADS = 3  # of a batch whose samples can each be read alone


class TrainingStep(NamedTuple):
    """The samples of one step."""

    drawn: Drawn  # this rank's share
    valid: Flags  # false for the repeats that fill it up
    end: int  # the position after it
    is_last: bool


def steps_from(
    draws: Draws, schedule: Schedule, epoch: int, position: int
) -> Iterator[TrainingStep]:
    left = draws.left(position, schedule.horizon)
    taken = schedule.take(left)
    if left and not (taken or schedule.drop_last):
        log.warning(
            "leaving out the epoch's last %d samples: there are more ranks; see pad_last",
            left,
        )
    while taken:
        block: list[tuple[range, int, int, bool]] = []  # by step: share, rows, end, is_last
        while taken and len(block) * schedule.batch_size < draws.samples_ahead:
            if taken < schedule.world_size and not schedule.pad_last:
                _warn_of_unequal_steps(taken, schedule.world_size)
            share = schedule.share(position, taken)
            position += taken
            taken = schedule.take(draws.left(position, schedule.horizon))
            if rows := schedule.batch_size if schedule.pad_last else len(share):
                block.append((share, rows, position, not taken))
        if not block:
            continue
        indices = np.concatenate([np.arange(s.start, s.start + rows) for s, rows, _, _ in block])
        valid = np.full(len(indices), True)
        if schedule.pad_last:  # only an epoch's last step is short
            share, rows, _, _ = block[-1]
            first_repeat = len(indices) - rows + len(share)
            indices[first_repeat:], valid[first_repeat:] = share.stop - 1, False
        drawn, row = draws.draw(epoch, indices), 0
        for _, rows, end, is_last in block:
            yield TrainingStep(drawn.rows(row, row + rows), valid[row : row + rows], end, is_last)
            row += rows


def _warn_of_unequal_steps(samples: int, ranks: int) -> None:
    log.warning(
        "the epoch's last step has %d samples for %d ranks, so some ranks take a step less, and"
        " DistributedDataParallel would wait for them for ever; set drop_last=True to train, or"
        " pad_last=True to keep every sample",
        samples,
        ranks,
    )


def _is_the_samples_fault(error: DamacyError) -> bool:
    return isinstance(error, DecodeError) or (
        isinstance(error, StorageError) and not error.is_outage
    )


class Pass:
    """Keeps an epoch's steps in flight, and hands them out in order."""

    def __init__(
        self,
        steps: Iterator[TrainingStep],
        reader: Reader,
        layout: BatchLayout,
        draws: Draws,
        epoch: int,
        skip: bool,
    ) -> None:
        self._steps, self._reader, self._layout = steps, reader, layout
        self._draws, self._epoch, self._skip = draws, epoch, skip
        self._queued: deque[TrainingStep] = deque()  # the first `reader.in_flight` are submitted
        self.error: Exception | None = None  # of the step after those queued
        reader.abandon()
        reader.engine().look_again()

    def next(self) -> tuple[TrainingStep, Slot, tuple[Skipped, ...]] | None:
        """Wait for the next step. None at the end, or in place of the step that has `error`."""
        reader = self._reader
        reader.end_step()
        if self.error:
            clear_callers(self.error)
        if not reader.is_well_ahead:
            self.read_ahead()
        if not self._queued:
            return None
        result, step = reader.take(), self._queued.popleft()
        skipped: list[Skipped] = []
        attempts = [0] * len(step.drawn.source)
        rereads = 0
        while isinstance(result, DamacyError):
            if not (self._skip and _is_the_samples_fault(result)) or rereads == _MAX_REREADS:
                raise raised_again(result, "pop")
            reader.abandon()
            found = self._replace_unreadable(step.drawn, attempts)
            skipped += [each for each in found if step.valid[each.row]]
            rereads += not found
            # With no sample at fault, a cache may have wanted more of a chunk than the crops do.
            self._submit(step.drawn, alone=not found)
            result = reader.take()
        return step, result, tuple(skipped)

    @property
    def coming(self) -> TrainingStep | None:
        """The next step, if it has been drawn."""
        return self._queued[0] if self._queued else None

    def read_ahead(self) -> None:
        started = time.perf_counter()
        self._submit_while_room()
        self._reader.recorder.stage("sampling", time.perf_counter() - started)

    def _submit_while_room(self) -> None:
        reader = self._reader
        while reader.has_room:
            if reader.in_flight < len(self._queued):
                request = self._layout.request(self._queued[reader.in_flight].drawn)
            else:
                try:
                    if self.error or (step := next(self._steps, None)) is None:
                        break
                    request = self._layout.request(step.drawn)
                except Exception as error:  # it waits for the good batches before it
                    self.error = error
                    return
                self._queued.append(step)
            reader.submit(request)
        if reader.has_room:
            reader.start_held(no_more_come=True)

    def _submit(self, drawn: Drawn, alone: bool) -> None:
        self._reader.submit(replace(self._layout.request(drawn), alone=alone))

    def _read_each(self, drawn: Drawn, rows: list[int]) -> Iterator[tuple[int, Slot | DamacyError]]:
        # The first waits out abandoned bundles: each that fails restarts all that is behind it.
        for some in rows[:1], rows[1:]:
            for row in some:
                self._submit(drawn.rows(row, row + 1), alone=True)
            for row in some:
                yield row, self._reader.take()

    def _replace_unreadable(self, drawn: Drawn, attempts: list[int]) -> list[Skipped]:
        """Draw stand-ins for the samples that cannot be read.

        Each sample is read alone, so the outcome does not depend on the batch that it is in.
        """
        reader, skipped = self._reader, []
        suspects = list(range(len(attempts)))
        while suspects:
            failed = []
            for row, result in self._read_each(drawn, suspects):
                if not isinstance(result, DamacyError):
                    reader.slots.give_back(result)
                    continue
                if not _is_the_samples_fault(result):
                    raise raised_again(result, "pop")
                if attempts[row] == _MAX_STAND_INS:
                    error = type(result)(
                        f"neither a sample nor any of its {_MAX_STAND_INS} stand-ins can be read;"
                        f" the last: {result}"
                    )
                    error.record = result.record
                    raise error
                origin = tuple(drawn.origin[row].tolist())
                skipped.append(
                    Skipped(row, int(drawn.source[row]), origin, raised_again(result, "pop"))
                )
                log.warning("replacing sample %d: %s", drawn.indices[row], result)
                attempts[row] += 1
                other = self._draws.draw(self._epoch, drawn.indices[row : row + 1], attempts[row])
                for column, value in zip(drawn, other, strict=True):
                    column[row] = value[0]
                failed.append(row)
            suspects = failed
        return skipped
