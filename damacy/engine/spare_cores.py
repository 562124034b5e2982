"""Lets idle cores decode while the engine is ahead of the training, so that the GPU only trains.

CUDA has no priority below that of the program's own streams, and our kernels keep a large kernel
of the step off the SMs that they run on. So a step is slower by about as long as they run.
"""

from __future__ import annotations

import statistics
import threading
from collections import deque

from damacy.config import Config
from damacy.devices.interface import Device

_STEPS = 8  # in a row that the engine must have kept ahead of
_SHORTEST_STEP_S = 0.002  # a shorter one is no training
_LEAST_BYTES = 4 << 20  # of a request: a GPU decodes less than this unnoticed
_BUSY_SHARE = 0.9  # of the spare cores' time; the rest lets them catch up
_MOST_SAVING = 3  # requests whose time may go into one: read-ahead covers no longer a delay
_FIRST_SECONDS_PER_BYTE = 1e-9  # about libzstd's
_WEIGHT_OF_JOB = 1 / 4
_FORGETTING = 0.998  # for each request that was too dear, so that a slow spell is forgiven


def spare_core_count(config: Config, device: Device) -> int:
    """Those asked for, unless chunks must reach the device as they are stored."""
    has_no_use = device.label == "cpu" or device.direct or device.gpu_cache
    return 0 if has_no_use else config.spare_cores or 0


class SpareCores:
    """Each step earns the cores' time, and a request that it pays for goes to the host stage.

    Requests go whole, since a wave keeps the GPU about as long with half of its streams.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._steps: deque[float] = deque(maxlen=_STEPS)
        self._seconds_per_byte = _FIRST_SECONDS_PER_BYTE
        self._uncrowded = _FIRST_SECONDS_PER_BYTE  # the same, on idle cores
        self._saved_s = 0.0
        self._has_taken = False  # since the training last waited
        self._lock = threading.Lock()

    def note_step(self, seconds: float, is_ahead: bool) -> None:
        """On the training's thread, which is why it takes no lock."""
        if is_ahead:
            self._steps.append(seconds)
            return
        if self._has_taken:
            self._seconds_per_byte *= 2
        self.restart()

    def restart(self) -> None:
        """Forget the steps so far. The wait that follows is not held against the cores."""
        self._steps.clear()
        self._has_taken = False

    @property
    def step_seconds(self) -> float:
        """The usual step's, or 0 while the engine is not ahead of a training."""
        steps = self._steps.copy()
        step = statistics.median(steps) if self.count and len(steps) == _STEPS else 0
        return step if step >= _SHORTEST_STEP_S else 0

    def take(self, decoded_bytes: int, batches: int) -> bool:
        """Say whether the cores decode a request, and if so charge it to them."""
        earned = self.count * _BUSY_SHARE * self.step_seconds * batches
        if not earned or decoded_bytes < _LEAST_BYTES:
            return False
        with self._lock:
            cost = decoded_bytes * self._seconds_per_byte
            if cost > _MOST_SAVING * earned:
                self._seconds_per_byte = max(self._seconds_per_byte * _FORGETTING, self._uncrowded)
                return False
            self._saved_s += earned
            if cost > self._saved_s:
                return False
            self._saved_s = min(self._saved_s - cost, cost)
            self._has_taken = True
            return True

    def note_job(self, decoded_bytes: int, seconds: float, cpu_seconds: float) -> None:
        """Learn from a job's times, each summed over its threads.

        Threads that had to wait for a core took it from other work, so that counts twice.
        """
        if not (decoded_bytes and cpu_seconds):
            return
        measured = seconds / decoded_bytes * max(1, seconds / cpu_seconds)
        with self._lock:
            self._uncrowded = cpu_seconds / decoded_bytes
            self._seconds_per_byte += _WEIGHT_OF_JOB * (measured - self._seconds_per_byte)
