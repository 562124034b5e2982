"""What a pipeline has done, and how long it took."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from damacy.agent.group.terms import CACHE, TRANSPORTS

_FEW_BATCHES = 32  # so many may be read ahead before the first is out, which leaves little to time


@dataclass(frozen=True)
class Metric:
    """One stage: its total and its shortest time over `count` runs."""

    name: str
    ms: float = 0.0
    best_ms: float = 0.0
    input_bytes: int = 0
    output_bytes: int = 0
    count: int = 0


class Window(NamedTuple):
    """The span of time that ends with the latest batch, and each stage's seconds within it."""

    seconds: float = 0.0
    batches: int = 0
    busy: Mapping[str, float] = {}
    is_warm: bool = False  # it starts at the first batch


@dataclass(frozen=True)
class Stats:
    """A snapshot. Stages overlap, so their times add up to more than the time that has passed.

    `print` shows it as a table, with the bottleneck and the setting that would help.
    """

    plan: Metric
    io: Metric
    input_transfer: Metric
    decode: Metric
    post_decode: Metric
    decode_gap: Metric
    assemble: Metric
    bind_wait: Metric
    pop_wait: Metric
    host_decode: Metric
    batches_emitted: int
    waves_emitted: int
    chunks_planned: int
    chunks_to_load: int
    chunks_dispatched: int
    chunks_host_decoded: int
    reads_issued: int
    worker_steps: int
    gpu_bytes_committed: int
    array_meta_hits: int
    array_meta_misses: int
    shard_index_hits: int
    shard_index_misses: int
    chunk_layout_hits: int
    chunk_layout_misses: int
    host_cache_hits: int  # in chunks
    host_cache_misses: int
    gpu_cache_hits: int
    gpu_cache_misses: int
    bytes_from_storage: int  # of chunks as they are stored, for this rank's batches
    bytes_from_cache: int
    bytes_from_peers: int
    metadata_backend_read_jobs: int
    metadata_backend_read_active: int
    metadata_backend_read_max_active: int
    metadata_latency_ops: int
    metadata_latency_stat_ops: int
    metadata_latency_submit_ops: int
    metadata_latency_active: int
    metadata_latency_max_active: int
    metadata_latency_total_sleep_ns: int
    metadata_latency_max_sleep_ns: int
    bytes_by_backend: dict[str, int]  # chunk bytes, by what moved them

    _window = Window()  # not a field, so that `asdict` and `==` see the counts alone

    def __str__(self) -> str:
        from damacy.bottleneck import report  # rich is slow to import

        return report(self, self._window)


_STAGES = [each.name for each in fields(Stats) if each.type == "Metric"]
_COUNTERS = [each.name for each in fields(Stats) if each.type == "int"]
_ORIGINS = {CACHE: "bytes_from_cache", **dict.fromkeys(TRANSPORTS, "bytes_from_peers")}
_KEPT_ON_RESET = ("_hits", "_misses", "_read_active", "_latency_active", "gpu_bytes_committed")


class Recorder:
    """Collects Stats from every thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._metrics: dict[str, tuple[float, float, int, int, int]] = {}  # as in Metric
        self._counters = dict.fromkeys(_COUNTERS, 0)
        self._moved = Counter[str]()
        self._active_since: dict[str, float] = {}
        self._started = self._latest_batch = 0.0
        self._first_batch: tuple[float, dict[str, float]] = 0.0, {}  # with `_busy()` then

    def stage(self, name: str, seconds: float, input_bytes: int = 0, output_bytes: int = 0) -> None:
        """Besides the stages of Stats, there are those that only its table shows."""
        ms = seconds * 1e3
        with self._lock:
            total, best, taken, given, count = self._metrics.get(name) or self._first_run(ms)
            sizes = taken + input_bytes, given + output_bytes
            self._metrics[name] = total + ms, min(best, ms), *sizes, count + 1

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counters[name] += amount

    def emitted(self) -> None:
        """A batch goes to the user."""
        with self._lock:
            self._latest_batch = time.perf_counter()
            if not self._counters["batches_emitted"]:
                self._first_batch = self._latest_batch, self._busy()
            self._counters["batches_emitted"] += 1

    @property
    def batches_emitted(self) -> int:
        return self._counters["batches_emitted"]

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
                self._active_since[gauge] = time.perf_counter()
            since = 0.0 if now else self._active_since.pop(gauge)
        if since:
            self.stage(gauge, time.perf_counter() - since)
        self.peak(f"{gauge}_max_active", now)

    def snapshot(self) -> Stats:
        with self._lock:
            metrics = {name: Metric(name, *self._metrics.get(name, ())) for name in _STAGES}
            values: dict[str, Any] = {**metrics, **self._counters}
            stats = Stats(**values, bytes_by_backend=dict(self._moved))
            object.__setattr__(stats, "_window", self._window())
            return stats

    def reset(self) -> None:
        with self._lock:
            self._metrics.clear()
            self._moved.clear()
            self._started = time.perf_counter()
            for name in _COUNTERS:
                if not name.endswith(_KEPT_ON_RESET):
                    self._counters[name] = 0

    def _first_run(self, ms: float) -> tuple[float, float, int, int, int]:
        self._started = self._started or time.perf_counter() - ms / 1e3
        return 0.0, ms, 0, 0, 0

    def _busy(self) -> dict[str, float]:
        busy = {name: metric[0] / 1e3 for name, metric in self._metrics.items()}
        for gauge, since in self._active_since.items():
            busy[gauge] = busy.get(gauge, 0.0) + time.perf_counter() - since
        return busy

    def _window(self) -> Window:
        batches, busy = self._counters["batches_emitted"], self._busy()
        if batches <= _FEW_BATCHES:
            return Window(self._latest_batch - self._started, batches, busy)
        started, before = self._first_batch
        since = {name: seconds - before.get(name, 0.0) for name, seconds in busy.items()}
        return Window(self._latest_batch - started, batches - 1, since, is_warm=True)
