"""Keeps the stages out of the way while a training step starts.

Right after `pop`, the GPU has nothing queued, so it idles whenever the training thread waits for
the GIL. That is also when the stages would all wake, for a slot has just come free. Later in the
step the host runs ahead of the GPU, and the same waits cost nothing.
"""

from __future__ import annotations

import math
import time

_SHORTEST_STEP_S = 0.01
_SHARE_OF_STEP = 1 / 8
_LONGEST_PAUSE_S = 0.005


class Pace:
    """Times the training steps, and pauses the stages at the start of each."""

    def __init__(self) -> None:
        self._step_started = math.inf
        self._quiet_until = 0.0

    def end_step(self, next_is_ready: bool) -> None:
        """Ask the stages for a pause, if the engine is ahead and the step was long."""
        now = time.monotonic()
        step = now - self._step_started
        if next_is_ready and step >= _SHORTEST_STEP_S:
            self._quiet_until = now + min(step * _SHARE_OF_STEP, _LONGEST_PAUSE_S)

    @property
    def is_pausing(self) -> bool:
        return self._quiet_until > time.monotonic()

    def start_step(self) -> None:
        self._step_started = time.monotonic()

    def pause_if_asked(self) -> None:
        if (left := self._quiet_until - time.monotonic()) > 0:
            time.sleep(left)
