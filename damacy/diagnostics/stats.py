"""What a pipeline has done, and how long it took."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from damacy.agent.group.settings import CACHE, TRANSPORTS
from damacy.diagnostics.counts import Counts, Metric
from damacy.diagnostics.window import FEW_BATCHES, Setup, Window
from damacy.plugins.disk.tables import MOVER as DISK


@dataclass(frozen=True)
class Stats(Counts):
    """A snapshot of the counts and times of a Pipeline or Loader.

    `print` shows it as a table, with the bottleneck and the setting that would help. Stages
    overlap, so their times add up to more than the time that has passed.

    Attributes:
        plan, io, input_transfer, decode, assemble, host_decode: A Metric for each stage.
        post_decode, decode_gap: The check of decoded streams, and the time between two decodings.
        bind_wait, pop_wait: The waits for a free slot, and for a batch.
        batches_emitted, waves_emitted, worker_steps, reads_issued: Counts of the engine's work.
        chunks_planned: Chunks, counted once for each crop.
        chunks_to_load, chunks_dispatched: Those that must be read, and those given to the device.
        chunks_absent: Those that are not stored, and so read as the fill value.
        chunks_host_decoded: Those that the device left to the host's codecs.
        bytes_from_cache, bytes_from_disk, bytes_from_peers, bytes_from_storage: The stored bytes
            that each tier gave: pinned memory, the disk cache, other nodes, and storage.
        bytes_by_backend: What moved them.
        *_hits, *_misses: Look-ups in each cache.
        metadata_backend_read_*: Metadata requests.
        metadata_latency_*: The delays that `Config.metadata_latency` added.
        gpu_bytes_committed: The part of the budget that is allocated.
        read_ahead_bytes: The host memory that is read ahead into, as far as it has grown.
    """

    _window = Window()  # not a field, so that `asdict` and `==` see the counts alone

    def __str__(self) -> str:
        from damacy.diagnostics.report import report  # rich is slow to import

        return report(self, self._window)


_STAGES = [each.name for each in fields(Stats) if each.type == "Metric"]
_COUNTERS = [each.name for each in fields(Stats) if each.type == "int"]
_ORIGINS = {
    CACHE: "bytes_from_cache",
    DISK: "bytes_from_disk",
    **dict.fromkeys(TRANSPORTS, "bytes_from_peers"),
}
_KEPT_ON_RESET = (
    "_hits",
    "_misses",
    "_read_active",
    "_latency_active",
    "_committed",
    "read_ahead_bytes",
)


class Recorder:
    """Collects Stats from every thread."""

    def __init__(self) -> None:
        self.setup = Setup()
        self.asked_at = 0.0  # while the loop waits for a batch: since when, by `perf_counter`
        self._lock = threading.RLock()  # a signal's handler may print the stats
        self._metrics: dict[str, tuple[float, float, int, int, int]] = {}  # as in Metric
        self._counters = dict.fromkeys(_COUNTERS, 0)
        self._at_reset: dict[str, int] = {}
        self._moved = Counter[str]()
        self._running_since: dict[str, float] = {}
        self._waited = self._waited_until = 0.0
        self._start: tuple[float, dict[str, float]] = 0.0, {}  # a time, and `_busy` then
        self._first_batch = self._start
        self._given_up: Window | None = None

    def begin(self, name: str) -> float:
        """Start to time a wait, which counts in the table until its `stage`. Returns the time."""
        now = self._running_since[name] = time.perf_counter()
        return now

    def stage(self, name: str, seconds: float, input_bytes: int = 0, output_bytes: int = 0) -> None:
        """Add one run of a stage: one of those in Stats, or one that only its table shows."""
        ms = seconds * 1e3
        with self._lock:
            total, best, taken, given, count = self._metrics.get(name) or self._first_run(ms)
            sizes = taken + input_bytes, given + output_bytes
            self._metrics[name] = total + ms, min(best, ms), *sizes, count + 1
            self._running_since.pop(name, None)

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counters[name] += amount

    def emitted(self, asked_at: float) -> None:
        """Count a batch that goes to the user."""
        with self._lock:
            now = time.perf_counter()
            self._waited += now - max(asked_at, self._waited_until)  # threads may wait together
            self._waited_until, self._given_up = now, None
            if not self._counters["batches_emitted"]:
                self._first_batch = now, self._busy(now)
            self._counters["batches_emitted"] += 1

    def gave_up(self, asked_at: float, holdup: str) -> None:
        """Note that the loop stops waiting without a batch, and freeze the table until the next."""
        with self._lock:
            now = time.perf_counter()
            self._given_up = self._window_while_waiting(asked_at, now, holdup)
            self._waited += now - max(asked_at, self._waited_until)
            self._waited_until = now

    def moved(self, bytes_by_backend: Mapping[str, int]) -> None:
        with self._lock:
            for name, nbytes in bytes_by_backend.items():
                self._moved[name] += nbytes
                self._counters[_ORIGINS.get(name, "bytes_from_storage")] += nbytes

    def peak(self, name: str, value: int) -> None:
        with self._lock:
            self._counters[name] = max(self._counters[name], value)

    def active(self, gauge: str, change: int) -> None:
        """Move the counter `<gauge>_active`, and keep its peak and the time that it is above 0."""
        with self._lock:
            now = self._counters[f"{gauge}_active"] = self._counters[f"{gauge}_active"] + change
            if now == change:
                self.begin(gauge)
            elif not now:
                self.stage(gauge, time.perf_counter() - self._running_since[gauge])
        self.peak(f"{gauge}_max_active", now)

    def snapshot(self, holdup: str = "") -> Stats:
        """Return the Stats. `holdup` is what a waiting loop waits for, if outside the engine."""
        with self._lock:
            metrics = {name: Metric(name, *self._metrics.get(name, ())) for name in _STAGES}
            values: dict[str, Any] = {**metrics, **self._counters}
            stats = Stats(**values, bytes_by_backend=dict(self._moved))
            if asked_at := self.asked_at:
                window = self._window_while_waiting(asked_at, time.perf_counter(), holdup)
            else:
                window = self._given_up or self._window(self._waited_until)
            object.__setattr__(stats, "_window", window)
            return stats

    def reset(self) -> None:
        with self._lock:
            self._metrics.clear()
            self._moved.clear()
            now = time.perf_counter()
            self._waited_until, self._given_up = now, None
            self._start = now, self._busy(now)
            for name in _COUNTERS:
                if not name.endswith(_KEPT_ON_RESET):
                    self._counters[name] = 0
            self._at_reset = self._counters.copy()

    def _first_run(self, ms: float) -> tuple[float, float, int, int, int]:
        if not self._start[0]:
            self._start = time.perf_counter() - ms / 1e3, {}
        return 0.0, ms, 0, 0, 0

    def _busy(self, end: float) -> dict[str, float]:
        busy = {name: metric[0] / 1e3 for name, metric in self._metrics.items()}
        for name, since in self._running_since.copy().items():  # `begin` takes no lock
            busy[name] = busy.get(name, 0.0) + max(0.0, end - since)
        return busy | {"waiting": self._waited}

    def _window(self, end: float) -> Window:
        batches = self._counters["batches_emitted"]
        is_warm = batches > FEW_BATCHES
        start, before = self._first_batch if is_warm else self._start
        busy = {name: total - before.get(name, 0.0) for name, total in self._busy(end).items()}
        seconds = max(0.0, end - start) if start else 0.0
        return Window(seconds, batches - is_warm, busy, is_warm, self._at_reset, setup=self.setup)

    def _window_while_waiting(self, asked_at: float, now: float, holdup: str) -> Window:
        window, wait = self._window(now), now - max(asked_at, self._waited_until)
        running = self._running_since
        if not holdup and "io_wait" in running:  # of an earlier batch than the one being planned
            holdup = "storage"
        elif not holdup and "plan_wait" in running:
            holdup = "metadata" if "metadata_backend_read" in running else "planning"
        return window._replace(
            seconds=max(window.seconds, wait),
            busy={**window.busy, "waiting": window.busy["waiting"] + wait},
            unanswered=now - asked_at,
            holdup=holdup or "decoding",
        )
