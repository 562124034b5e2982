"""The fields of Stats, apart from it so that its report can name their types."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """One stage's time and bytes.

    Attributes:
        name: The stage, as its field in Stats is named.
        ms: The time of all its runs, in milliseconds.
        best_ms: The time of its shortest run.
        input_bytes: What it took, in all.
        output_bytes: What it gave, in all.
        count: Its runs.
    """

    name: str
    ms: float = 0.0
    best_ms: float = 0.0
    input_bytes: int = 0
    output_bytes: int = 0
    count: int = 0


@dataclass(frozen=True)
class Counts:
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
    chunks_absent: int  # that are not stored, and so read as the fill value
    chunks_dispatched: int
    chunks_host_decoded: int
    reads_issued: int
    worker_steps: int
    gpu_bytes_committed: int
    read_ahead_bytes: int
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
    bytes_from_disk: int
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
