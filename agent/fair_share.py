"""This rank's share of its node's cores and memory, which defaults are sized by."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# A launcher comes before those that it may run under.
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_SLURM_RUN = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")  # "4(x2),1" has two


def ranks_on_node() -> int | None:
    """Return how many ranks the launcher has started on this node; None if it does not say."""
    for name in _LOCAL_SIZES:
        if count := _number(os.environ.get(name, "")):
            return count
    node = _number(os.environ.get("SLURM_NODEID", ""))
    for tasks, nodes in _SLURM_RUN.findall(os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks) or None
    return None


def core_share(cpus: frozenset[int] = frozenset()) -> int:
    """Return how many cores this rank should keep busy, among `cpus` if that is not empty.

    It is the job's cores that are divided: a rank that is bound to its own keeps them all.
    """
    of_job = min(_cpuset_size() or os.cpu_count() or 1, core_quota())
    return min(len(cpus or os.sched_getaffinity(0)), math.ceil(of_job / (ranks_on_node() or 1)))


def memory_share() -> int:
    """Return this rank's part of `memory_limit`, in bytes."""
    return memory_limit() // (ranks_on_node() or 1)


def memory_limit() -> int:
    """Return the bytes of memory that the machine has, or that its cgroups allow if less."""
    limits = [
        _number(_read(folder / name))
        for folder in _cgroups("memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
    ]
    return min(filter(None, [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits]))


def core_quota() -> float:
    """Return the cores' worth of time that the cgroups allow; infinite if there is no limit."""
    cores = math.inf
    for folder in _cgroups("cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        microseconds = _number(quota or _read(folder / "cpu.cfs_quota_us"))
        period_us = _number(period or _read(folder / "cpu.cfs_period_us"))
        if microseconds and period_us:
            cores = min(cores, microseconds / period_us)
    return cores


def _cpuset_size() -> int:
    for folder in _cgroups("cpuset"):
        listed = _read(folder / "cpuset.cpus.effective") or _read(folder / "cpuset.effective_cpus")
        if spans := re.findall(r"([0-9]+)(?:-([0-9]+))?", listed):
            return sum(int(last or first) - int(first) + 1 for first, last in spans)
    return 0


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and all above it, of either version.

    A container may have its own at the root, where the others are then absent.
    """
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            for each in inner, *inner.parents:
                yield CGROUP_ROOT / (controllers and controller) / each


def _number(text: str) -> int:
    """0 for what is none, such as "max" or "-1"."""
    return int(text) if re.fullmatch(r"\s*[0-9]{1,20}\s*", text) else 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
