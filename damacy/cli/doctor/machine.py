"""The host: its limits, its RDMA devices, and the place for compiled kernels."""

from __future__ import annotations

import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from damacy.agent.uris import scheme_of
from damacy.agent.workers import usable_cores
from damacy.cli.doctor.check import Case, Check, Severity
from damacy.cli.terminal import bytes_text, counted
from damacy.devices.cuda import context, image_cache
from damacy.devices.numa import read_sysfs
from damacy.version import __version__

RDMA_CLASS, RDMA_NODES = Path("/sys/class/infiniband"), Path("/dev/infiniband")
_FEW_FILES, _AMPLE_FILES = 256, 2048  # object stores take a request for each 16, up to 128


def program(case: Case) -> Iterator[Check]:
    python, cores = platform.python_version(), counted(usable_cores(), "core")
    yield Check(
        "damacy", Severity.OK, f"{__version__}, Python {python}, {platform.machine()}, {cores}"
    )


def kernel_cache(case: Case) -> Iterator[Check]:
    if not context.gpu_count():
        yield Check("kernels", Severity.UNUSED, "only a GPU needs them")
    elif image_cache.is_writable():
        yield Check("kernels", Severity.OK, f"kept in {image_cache.folder()}")
    else:
        detail = f"{image_cache.folder()} is not writable, so each start compiles those it lacks"
        yield Check("kernels", Severity.WARNING, detail, "set XDG_CACHE_HOME to a writable folder")


def open_files(case: Case) -> Iterator[Check]:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    is_remote = scheme_of(case.uri or "") not in ("", "file")
    if limit >= (_AMPLE_FILES if is_remote else _FEW_FILES):
        yield Check("open files", Severity.OK, f"up to {limit}")
    else:
        detail = f"up to {limit}, which limits the reads in flight"
        yield Check("open files", Severity.WARNING, detail, f"run: ulimit -n {_AMPLE_FILES}")


def locked_memory(case: Case) -> Iterator[Check]:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        yield Check("locked memory", Severity.OK, "unlimited")
    elif not any(RDMA_CLASS.glob("*")):
        yield Check(
            "locked memory", Severity.OK, f"up to {bytes_text(limit)}; only RDMA needs more"
        )
    else:
        detail = f"up to {bytes_text(limit)}, and RDMA locks all of a node's cache"
        fix = "run: ulimit -l unlimited (Docker: --ulimit memlock=-1; Kubernetes: IPC_LOCK)"
        yield Check("locked memory", Severity.WARNING, detail, fix)


def rdma(case: Case) -> Iterator[Check]:
    ports = {f"{port.parts[-3]}:{port.name}": port for port in sorted(RDMA_CLASS.glob("*/ports/*"))}
    active = [
        f"{name} ({read_sysfs(port / 'link_layer')}, {read_sysfs(port / 'rate')})"
        for name, port in ports.items()
        if read_sysfs(port / "state").endswith(": ACTIVE")
    ]
    if not ports:
        yield Check("RDMA", Severity.UNUSED, "no devices; a rank group uses TCP between machines")
    elif not active:
        detail = f"no port is active of {', '.join(ports)}, so a rank group uses TCP"
        yield Check("RDMA", Severity.WARNING, detail, "check the cables and subnet manager: ibstat")
    elif not any(os.access(node, os.R_OK | os.W_OK) for node in RDMA_NODES.glob("uverbs*")):
        detail = f"{RDMA_NODES}/uverbs* cannot be opened, so a rank group uses TCP"
        fix = f"load ib_uverbs; in a container, pass --device {RDMA_NODES}"
        yield Check("RDMA", Severity.WARNING, detail, fix)
    else:
        yield Check("RDMA", Severity.OK, ", ".join(active))


def filesystem_of(path: str) -> str:
    folder = f"{os.path.realpath(path)}/"
    mounts = [
        each
        for each in reversed(psutil.disk_partitions(all=True))  # a later one covers an earlier
        if folder.startswith(f"{each.mountpoint.rstrip('/')}/")
    ]
    mount = max(mounts, key=lambda each: len(each.mountpoint), default=None)
    return f"{mount.fstype} at {mount.mountpoint}" if mount else "an unknown filesystem"
