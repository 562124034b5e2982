"""Decides how far ahead is read, in batches and in bytes, and how many batches go in a bundle."""

from __future__ import annotations

import math

from damacy.config import Config
from damacy.devices.interface import RING_WAVES
from damacy.engine.planner import MAX_PLACEMENTS, PlannedBatch
from damacy.engine.slots import Slots

MAX_DEPTH = 128  # unless `lookahead_samples` asks for more
WHOLE_ARRAY_DEPTH = 32  # fixed, since every piece of such an array is sure to be wanted
_BUNDLES_IN_FLIGHT = 16  # whose plans must be affordable together
_WAVES_OUTSIDE_RING = 3  # one that is planned, and two on the device
_WINDOWS = 3  # of the ring: one in flight, one queued behind it, and one that has landed
_LEAST_RING_BYTES = 128 << 20  # keeps all readers of files busy, however small the waves are


class ReadAhead:
    """The depth starts at what the config asks for, and grows with each wait or long GPU step."""

    def __init__(self, config: Config, slots: Slots, most_ring_bytes: int) -> None:
        self._least = math.ceil((config.lookahead_samples or 1) / config.samples_per_batch) + 2
        self._useful = slots.count  # a greater depth gains nothing
        self._for_full_waves = 0
        self._waves = config.host_buffer_waves or RING_WAVES
        self._slots, self._most_ring_bytes = slots, most_ring_bytes
        self.depth = self._least
        self.bundle_size = 1
        self.ring_bytes = 0  # that the ring should grow to, when it is full

    @property
    def refill_depth(self) -> int:
        """The user's thread makes a request in a third of the time when it has just made one."""
        return self.depth - (self.depth - self._least) // 3 - 1

    def deepen(self) -> None:
        self._deepen_towards(self._useful)

    def deepen_for_full_waves(self) -> None:
        """They cost a step least. No further, since a `break` wastes all that is in flight."""
        self._deepen_towards(self._for_full_waves)

    def _deepen_towards(self, most: int) -> None:
        self.depth = max(self.depth, min(self.depth + self.bundle_size, most))

    def reset(self) -> None:
        self.depth = self._least

    def fit_to(self, planned: PlannedBatch) -> None:
        """Allow enough such batches to fill the waves and the ring, if their plans are modest."""
        slots, batches = self._slots, planned.request.batches
        per_wave = 1 / max(planned.waves / batches, 1 / MAX_DEPTH)
        affordable = MAX_PLACEMENTS * batches // len(planned.plan.placements)
        largest_bundle = min(slots.batches_each, affordable // _BUNDLES_IN_FLIGHT)
        self.bundle_size = max(1, min(int(per_wave), largest_bundle))
        ahead_bytes = _WINDOWS * planned.window_bytes
        self.ring_bytes = max(ahead_bytes, _LEAST_RING_BYTES)
        for_ring = min(ahead_bytes, self._most_ring_bytes) * batches
        to_fill = math.ceil(
            max(
                (self._waves + _WAVES_OUTSIDE_RING) * per_wave,
                for_ring / max(planned.fetched_bytes, 1),
            )
        )
        in_slots = slots.count * self.bundle_size
        self._useful = min(to_fill + in_slots, affordable, MAX_DEPTH)
        in_waves = math.ceil(_WAVES_OUTSIDE_RING * per_wave)
        self._for_full_waves = min(in_slots + in_waves, self._useful)
        if self.bundle_size > 1:  # one fills up while the one before lasts
            self.depth = max(self.depth, min(2 * self.bundle_size + 1, self._useful))
