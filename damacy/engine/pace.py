"""Fits the stages' work around the training steps.

Right after `pop`, the GPU has nothing queued, so it idles whenever the training thread waits for
the GIL. That is also when the stages would all wake, for a slot has just come free. So they pause:
later in the step the host runs ahead of the GPU, and the same waits cost nothing.

Our kernels are best run in that idle time. A slot's writer waits for what the program has queued,
so work that is launched late in a step starts as the step ends. While enough batches are ready, a
decoder may likewise take the ends of several steps for one wave.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

_SHORTEST_STEP_S = 0.01
_SHARE_OF_STEP = 1 / 3  # the forward pass, which needs the GIL
_LONGEST_PAUSE_S = 0.008
_LATE_IN_STEP = 0.75  # by then, a step that the GPU bounds is all queued
_SPARE_BATCHES = 3  # for the step that is awaited, and for two in which the wave is finished


class Pace:
    """Times the training steps. It acts only after a long one that the engine kept ahead of."""

    def __init__(self) -> None:
        self._step_started = math.inf
        self._long_step = 0.0  # the length of the last step, if it was long
        self._quiet_until = self._late_at = 0.0
        self._awaits_next_step = False
        self._bell: SimpleQueue[None] | None = None

    def end_step(self, next_is_ready: bool) -> None:
        now = time.monotonic()
        step = now - self._step_started
        is_long = next_is_ready and step >= _SHORTEST_STEP_S
        if is_long:
            self._quiet_until = now + min(step * _SHARE_OF_STEP, _LONGEST_PAUSE_S)
        if not (is_long and self._awaits_next_step):
            self.hurry()
        self._long_step, self._late_at = step if is_long else 0.0, 0.0
        self._awaits_next_step = False

    def start_step(self) -> None:
        self._step_started = time.monotonic()
        if self._long_step:
            self._late_at = self._step_started + _LATE_IN_STEP * self._long_step

    @property
    def is_pausing(self) -> bool:
        return self._quiet_until > time.monotonic()

    def pause_if_asked(self) -> None:
        if (left := self._quiet_until - time.monotonic()) > 0:
            time.sleep(left)

    @property
    def follows_long_step(self) -> bool:
        return bool(self._late_at)

    def wait_until_late_in_step(self, count_ready: Callable[[], int]) -> None:
        """For one thread. It does not wait unless a batch is ready for the next step."""
        if self._late_at > time.monotonic() and count_ready():
            self._sleep_past_late(0.0)

    def wait_until_late_in_next_step(self, count_ready: Callable[[], int]) -> bool:
        """As above, but for the next step if this one is late already. False if it did not wait."""
        step = self._long_step if self._late_at <= time.monotonic() else 0.0
        if self._late_at + step <= time.monotonic() or count_ready() < _SPARE_BATCHES:
            return False
        self._awaits_next_step = bool(step)
        self._sleep_past_late(step)  # by the clock: a bell would wake us between two steps
        self._awaits_next_step = False
        self.wait_until_late_in_step(count_ready)
        return self.follows_long_step

    def hurry(self) -> None:
        """End those waits, as the step is over or the user waits."""
        self._late_at = self._long_step = 0.0
        if bell := self._bell:
            bell.put(None)

    def _sleep_past_late(self, seconds: float) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        self._bell = bell  # before the test below, so that no `hurry` is missed
        if self._late_at and (left := self._late_at + seconds - time.monotonic()) > 0:
            with contextlib.suppress(Empty):
                bell.get(timeout=left)
        self._bell = None
