"""Decides how many batches are kept in flight, and how many of them go in one bundle."""

from __future__ import annotations

import math

from damacy.config import Config
from damacy.engine.planner import MAX_PLACEMENTS, PlannedBatch
from damacy.engine.slots import Slots

MAX_DEPTH = 64  # unless `lookahead_samples` asks for more
WHOLE_ARRAY_DEPTH = 32  # fixed, since every piece of such an array is sure to be wanted
_BUNDLES_IN_FLIGHT = 16  # whose plans must be affordable together


class ReadAhead:
    """The depth starts at what the config asks for, and grows each time the user has to wait."""

    def __init__(self, config: Config, slots: Slots, staging_waves: int) -> None:
        self._least = math.ceil((config.lookahead_samples or 1) / config.samples_per_batch) + 2
        self._useful = slots.count  # a greater depth gains nothing
        self._slots, self._staging_waves = slots, staging_waves
        self.depth = self._least
        self.bundle_size = 1

    def deepen(self) -> None:
        self.depth = max(self.depth, min(self.depth + self.bundle_size, self._useful))

    def reset(self) -> None:
        self.depth = self._least

    def fit_to(self, planned: PlannedBatch) -> None:
        """Allow enough batches like this to fill every wave buffer, if their plans are modest."""
        slots, batches = self._slots, planned.request.batches
        per_wave = 1 / max(planned.waves / batches, 1 / MAX_DEPTH)
        affordable = MAX_PLACEMENTS * batches // len(planned.plan.placements)
        largest_bundle = min(slots.batches_each, affordable // _BUNDLES_IN_FLIGHT)
        self.bundle_size = max(1, min(int(per_wave), largest_bundle))
        to_fill = math.ceil((self._staging_waves + 2) * per_wave)
        self._useful = min(to_fill + slots.count * self.bundle_size, affordable, MAX_DEPTH)
