"""What a pipeline has done, and how long it took."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Metric:
    """One stage: its total and its shortest time over `count` runs."""

    name: str
    ms: float = 0.0
    best_ms: float = 0.0
    input_bytes: int = 0
    output_bytes: int = 0
    count: int = 0


@dataclass(frozen=True)
class Stats:
    """A snapshot. Stages overlap, so their times add up to more than the time that has passed."""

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


_STAGES = [each.name for each in fields(Stats) if each.type == "Metric"]
_COUNTERS = [each.name for each in fields(Stats) if each.type == "int"]
_KEPT_ON_RESET = ("_hits", "_misses", "_read_active", "_latency_active", "gpu_bytes_committed")


class Recorder:
    """Collects Stats from every thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._metrics: dict[str, tuple[float, float, int, int, int]] = {}  # as in Metric
        self._counters = dict.fromkeys(_COUNTERS, 0)
        self._moved = Counter[str]()

    def stage(self, name: str, seconds: float, input_bytes: int = 0, output_bytes: int = 0) -> None:
        ms = seconds * 1e3
        with self._lock:
            total, best, taken, given, count = self._metrics.get(name) or (0.0, ms, 0, 0, 0)
            sizes = taken + input_bytes, given + output_bytes
            self._metrics[name] = total + ms, min(best, ms), *sizes, count + 1

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counters[name] += amount

    def moved(self, bytes_by_backend: Mapping[str, int]) -> None:
        with self._lock:
            for name, nbytes in bytes_by_backend.items():
                self._moved[name] += nbytes

    def peak(self, name: str, value: int) -> None:
        with self._lock:
            self._counters[name] = max(self._counters[name], value)

    def active(self, gauge: str, change: int) -> None:
        """Move the counter `<gauge>_active`, and keep its peak."""
        with self._lock:
            now = self._counters[f"{gauge}_active"] = self._counters[f"{gauge}_active"] + change
        self.peak(f"{gauge}_max_active", now)

    def snapshot(self) -> Stats:
        with self._lock:
            metrics = {name: Metric(name, *self._metrics.get(name, ())) for name in _STAGES}
            values: dict[str, Any] = {**metrics, **self._counters}
            return Stats(**values, bytes_by_backend=dict(self._moved))

    def reset(self) -> None:
        with self._lock:
            self._metrics.clear()
            self._moved.clear()
            for name in _COUNTERS:
                if not name.endswith(_KEPT_ON_RESET):
                    self._counters[name] = 0
