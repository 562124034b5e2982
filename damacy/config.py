"""The settings of a pipeline."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from numbers import Real
from typing import Any, Literal

import numpy as np

from damacy.agent.arguments import UNLIMITED, checked_flag, checked_integer, is_positive, set_fields
from damacy.agent.uris import scheme_of
from damacy.distributed.rank_group import RankGroup
from damacy.dtype import Dtype
from damacy.plugins.disk.tables import MIN_CACHE_BYTES
from damacy.plugins.objects.options import StorageOptions

MAX_RANK = 31


class NumaStrategy(IntEnum):
    """Says on which NUMA node threads and pinned memory go.

    AUTO takes the GPU's node, PIN_TO takes `Config.numa_node`, and DISABLED leaves them be.
    """

    AUTO = 0
    DISABLED = 1
    PIN_TO = 2

    @classmethod
    def coerce(cls, value: object) -> NumaStrategy:
        """Return the member with this number, or this name in any case; else raise ValueError."""
        for member in cls:
            if value.strip().upper() == member.name if isinstance(value, str) else value == member:
                return member
        raise ValueError(f"unknown numa_strategy {value!r}; use auto, disabled or pin_to")


@dataclass(frozen=True)
class LatencyModel:
    """Delays each metadata request by a baseline plus a log-normal tail, to imitate slow storage.

    Args:
        baseline_ns: The fixed part. Default: 0.
        lognormal_mu_ln_ns, lognormal_sigma_ln_ns: The mean and deviation of the logarithm of
            the tail in ns. With both 0 (the default) there is no tail.
        cap_ns: The longest delay. Default: 0, for no cap.
        seed: Of the tail. Default: 0.

    Raises:
        ValueError: A value is not finite, or is negative and not the mean.
    """

    baseline_ns: int = 0
    lognormal_mu_ln_ns: float = 0.0
    lognormal_sigma_ln_ns: float = 0.0
    cap_ns: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            signed = each.name == "lognormal_mu_ln_ns"
            if not (isinstance(value, Real) and math.isfinite(value) and (signed or not value < 0)):
                kind = "a finite number" if signed else "a finite number, 0 or more"
                raise ValueError(f"metadata_latency: {each.name} must be {kind}, not {value!r}")


class _Derived(int):
    """A default that follows other fields, and so is derived again by `dataclasses.replace`."""


_RANGES = {
    "host_cache_bytes": (0, UNLIMITED),
    "gpu_cache_bytes": (0, UNLIMITED),
    "disk_cache_bytes": (MIN_CACHE_BYTES, UNLIMITED),
    "max_gpu_memory_bytes": (1, UNLIMITED),
    "max_chunk_uncompressed_bytes": (1, UNLIMITED),
    "max_read_ahead_bytes": (1, UNLIMITED),
    "max_read_op_bytes": (1, UNLIMITED),
    "n_io_threads": (1, 1024),
    "metadata_io_concurrency": (1, 4096),
    "host_buffer_waves": (2, 8),
    "max_chunks_per_wave": (1, 65535),
    "max_substreams_per_chunk": (1, 65535),
    "n_array_meta_cache": (1, UNLIMITED),
    "n_shard_index_cache": (1, UNLIMITED),
    "n_chunk_layout_cache": (1, UNLIMITED),
    "max_shards_per_sample": (1, UNLIMITED),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Says what a Pipeline delivers, and where. `None` for a size or a count leaves it to damacy.

    Args:
        samples_per_batch: The crops in a batch. Required.
        sample_shape: The shape of each crop, of 1 to 31 axes. Required.
        max_gpu_memory_bytes: A hard cap on the GPU memory that damacy allocates.
        dtype: A Dtype, a name such as "bf16", or a NumPy or torch type. Default: float32.
        device: A GPU index, "cuda:N", a `torch.device`, "cpu", or "auto" for this rank's GPU
            and the CPU if there is none. Default: the calling thread's CUDA context; without one,
            `Pipeline()` raises.
        drop_last: If true (the default), only whole batches come out.
        lookahead_samples: The least that is read ahead. Default: two batches.
        pop_timeout_s: How long `pop` waits; None for ever. Default: 30.
        debug_sync: Wait for the GPU around each stage, to place a CUDA fault. Default: False.
        gpu_deflate: Decode gzip and zlib on the GPU (True) or the host (False). Default: on
            whichever is faster.
        zstd_decoder: "damacy" (the default) or "nvcomp".
        enable_gds: Read files with GPUDirect Storage. Default: if DAMACY_GDS_ENABLE is 1.
        storage_options: How object stores are reached, such as `{"anonymous": True}`.
            docs/storage.md lists the keys.
        host_cache_bytes: A cache of stored chunks in host memory. Default: 0, for none.
        gpu_cache_bytes: A cache of decoded chunks on the GPU. Default: 0, for none.
        disk_cache: A folder that keeps remote chunks, for a node's ranks and for later jobs.
            Default: none.
        disk_cache_bytes: Its size. Default: half of the free space.
        group: A RankGroup, whose ranks share their host caches. Default: none.
        replay_dir: A folder for the record of a failed batch. Default: DAMACY_REPLAY_DIR.
        numa_strategy: A NumaStrategy, or its name. Default: AUTO.
        numa_node: The node for PIN_TO, and otherwise -1 (the default).
        max_chunk_uncompressed_bytes: If given, a larger chunk is BudgetExceeded.
        max_read_ahead_bytes: The most host memory that is read ahead into. Default: an eighth of
            this rank's share of the node's memory, up to 4 GiB.
        max_read_op_bytes: The longest read.
        n_io_threads: The threads that read, 1 to 1024.
        metadata_io_concurrency: The metadata requests in flight, 1 to 4096.
        host_buffer_waves: The waves that the read-ahead ring holds at first, 2 to 8.
        max_chunks_per_wave: The most chunks in one wave, 1 to 65535.
        n_array_meta_cache, n_shard_index_cache: The entries of the metadata caches.
        max_substreams_per_chunk, n_chunk_layout_cache, max_shards_per_sample: Checked, and
            without effect.
        metadata_latency: An artificial delay for each metadata request. Default: none.

    Raises:
        ValueError: A value is not allowed. The message names its field.
    """

    samples_per_batch: int
    sample_shape: Sequence[int]
    max_gpu_memory_bytes: int | None = None
    dtype: Dtype | int | str | np.dtype[Any] | type = Dtype.F32
    device: int | str | None = None
    drop_last: bool = True
    lookahead_samples: int | None = None
    pop_timeout_s: float | None = 30.0
    debug_sync: bool = False
    gpu_deflate: bool | None = None
    zstd_decoder: Literal["damacy", "nvcomp"] = "damacy"
    enable_gds: bool | None = None
    storage_options: Mapping[str, object] | None = field(default=None, repr=False, hash=False)
    host_cache_bytes: int = 0
    gpu_cache_bytes: int = 0
    disk_cache: str | os.PathLike[str] | None = None
    disk_cache_bytes: int | None = None
    group: RankGroup | None = None
    replay_dir: str | os.PathLike[str] | None = None
    numa_strategy: NumaStrategy | int | str = NumaStrategy.AUTO
    numa_node: int = -1
    max_chunk_uncompressed_bytes: int | None = None
    max_read_ahead_bytes: int | None = None
    max_read_op_bytes: int | None = None
    n_io_threads: int | None = None
    metadata_io_concurrency: int | None = None
    host_buffer_waves: int | None = None
    max_chunks_per_wave: int | None = None
    max_substreams_per_chunk: int | None = None
    n_array_meta_cache: int | None = None
    n_shard_index_cache: int | None = None
    n_chunk_layout_cache: int | None = None
    max_shards_per_sample: int | None = None
    metadata_latency: LatencyModel = field(default_factory=LatencyModel)

    @classmethod
    def default(cls, **fields: Any) -> Config:
        """Build the same as `Config(**fields)`."""
        return cls(**fields)

    def __post_init__(self) -> None:
        batch = checked_integer("samples_per_batch", self.samples_per_batch, 1)
        strategy = NumaStrategy.coerce(self.numa_strategy)
        checked = {
            "samples_per_batch": batch,
            "sample_shape": _shape(self.sample_shape),
            "dtype": Dtype.coerce(self.dtype),
            "device": _device(self.device),
            "drop_last": checked_flag("drop_last", self.drop_last),
            "lookahead_samples": _lookahead(self.lookahead_samples, batch),
            "pop_timeout_s": _timeout(self.pop_timeout_s),
            "debug_sync": checked_flag("debug_sync", self.debug_sync),
            "gpu_deflate": _flag_or_none("gpu_deflate", self.gpu_deflate),
            "zstd_decoder": _zstd_decoder(self.zstd_decoder),
            "enable_gds": _flag_or_none("enable_gds", self.enable_gds),
            "host_cache_bytes": 0,  # for None
            "gpu_cache_bytes": 0,
            "disk_cache": _folder("disk_cache", self.disk_cache),
            "replay_dir": _folder("replay_dir", self.replay_dir),
            "numa_strategy": strategy,
            "numa_node": _numa_node(self.numa_node, strategy),
            "metadata_latency": _latency(self.metadata_latency),
        }
        if not isinstance(self.group, RankGroup | None):
            raise ValueError(f"group must be a RankGroup, not {self.group!r}")
        if self.disk_cache_bytes is not None and self.disk_cache is None:
            raise ValueError("disk_cache_bytes needs disk_cache, the path of a folder")
        if self.storage_options is not None:
            checked["storage_options"] = StorageOptions(self.storage_options)
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                checked[name] = checked_integer(name, value, low, high)
        set_fields(self, **checked)


def wants_gds(enable_gds: bool | None) -> bool:
    return os.environ.get("DAMACY_GDS_ENABLE") == "1" if enable_gds is None else enable_gds


def _shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        raise ValueError(f"sample_shape must be a sequence of integers, not {value!r}")
    shape = tuple(checked_integer("each axis of sample_shape", extent, 1) for extent in value)
    if not 1 <= len(shape) <= MAX_RANK:
        raise ValueError(f"sample_shape must have 1 to {MAX_RANK} axes, not {len(shape)}")
    return shape


def _device(value: Any) -> int | str | None:
    if type(value).__module__ == "torch" and type(value).__name__ == "device":
        value = "cpu" if value.type == "cpu" else str(value)  # Accelerate's is "cpu:0"
    if isinstance(value, str):
        if gpu := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", value):
            return int(gpu[1]) if gpu[1] else None
        if value not in ("cpu", "auto"):
            raise ValueError(f'device must be a GPU index, None, "cpu" or "auto", not {value!r}')
        return value
    return None if value is None else checked_integer("device", value, 0, 2**31 - 1)


def _folder(name: str, value: Any) -> str | None:
    """Absolute, so that it keeps its meaning if the program changes folder."""
    if value is None:
        return None
    path = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not path or "\0" in path or scheme_of(path):
        shown = f"{scheme_of(path)}://..." if scheme_of(path) else value  # a URL may hold a secret
        raise ValueError(f"{name} must be the path of a folder, not {shown!r}")
    return os.path.abspath(os.path.expanduser(path))


def _flag_or_none(name: str, value: Any) -> bool | None:
    return None if value is None else checked_flag(name, value)


def _zstd_decoder(value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in ("damacy", "nvcomp"):
        raise ValueError(f'zstd_decoder must be "damacy" or "nvcomp", not {value!r}')
    return value.lower()


def _lookahead(value: Any, batch: int) -> int:
    if value is None or isinstance(value, _Derived):
        return _Derived(2 * batch)
    return checked_integer("lookahead_samples", value, batch)


def _timeout(value: Any) -> float | None:
    if value is None:
        return None
    if not is_positive(value):
        raise ValueError(f"pop_timeout_s must be positive or None, not {value!r}")
    return float(value)


def _numa_node(value: Any, strategy: NumaStrategy) -> int:
    node = checked_integer("numa_node", value, -1)
    if (node >= 0) != (strategy is NumaStrategy.PIN_TO):
        raise ValueError(
            f"numa_node must be 0 or more with numa_strategy PIN_TO, and -1 otherwise;"
            f" got {node} with {strategy.name}"
        )
    return node


def _latency(value: Any) -> LatencyModel:
    if value is not None and not isinstance(value, LatencyModel):
        raise ValueError(f"metadata_latency must be a LatencyModel, not {value!r}")
    return value or LatencyModel()
