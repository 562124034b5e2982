"""The span of time that the report covers, and the settings that its advice depends on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

FEW_BATCHES = 32  # so many may be read ahead before the first is out, which leaves little to time


class Setup(NamedTuple):
    """What the table's advice depends on. It is no Config, which may hold secrets."""

    samples: Literal["pushed", "iterable", "sampler"] = "pushed"  # the last two: a Loader
    on_gpu: bool = False
    host_cache_bytes: int = 0
    gpu_cache_bytes: int = 0
    metadata_io_concurrency: int = 0
    pop_timeout_s: float = math.inf


class Window(NamedTuple):
    """A span of time, and each stage's seconds within it.

    It ends with the latest batch, or with a wait for the next one that has had no answer.
    """

    seconds: float = 0.0
    batches: int = 0
    busy: Mapping[str, float] = {}  # "waiting" is the loop's time in asking for batches
    is_warm: bool = False  # it starts at the first batch
    at_reset: Mapping[str, int] = {}  # the counters after the latest reset, if there was one
    unanswered: float = 0.0  # seconds of that last wait
    holdup: str = ""  # the table's row that it waits for
    setup: Setup = Setup()
