"""Keeps threads, and the memory that they first touch, on one NUMA node."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from damacy.config import Config, NumaStrategy
from damacy.errors import InvalidArgument

_NODES = Path("/sys/devices/system/node")
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def choose_cpus(config: Config, pci_address: str | None) -> frozenset[int]:
    """Choose the cores for damacy's threads; none where that is left to the system."""
    if config.numa_strategy == NumaStrategy.PIN_TO:
        if cpus := _usable_cpus(config.numa_node):
            return cpus
        raise InvalidArgument(
            f"numa_node={config.numa_node} has no CPU that this process may use; see `numactl -H`",
            "create",
        )
    if config.numa_strategy == NumaStrategy.AUTO and pci_address:
        return _usable_cpus(int(read_sysfs(_PCI_DEVICES / pci_address.lower() / "numa_node") or -1))
    return frozenset()


@contextmanager
def running_on(cpus: frozenset[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _usable_cpus(node: int) -> frozenset[int]:
    cpus: set[int] = set()
    for span in filter(None, read_sysfs(_NODES / f"node{node}" / "cpulist").split(",")):
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus & os.sched_getaffinity(0))


def read_sysfs(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
