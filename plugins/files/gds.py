"""Files straight into GPU memory, through NIXL's multi-threaded GDS backend and cuFile.

Reads into host memory, such as those of headers, go the POSIX way.
"""

from __future__ import annotations

import ctypes
import importlib.util
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from damacy.agent import BackendUnavailable, Blob, MemoryKind, Region, Settings, TransferError
from damacy.agent.backend import BLOB, LENGTH, OFFSET, Failures, Job, Ranges
from damacy.agent.errors import NixlError
from damacy.agent.nixl.library import bindings
from damacy.plugins.compiled import read_ranges
from damacy.plugins.files import cufile, status
from damacy.plugins.files.capi import FileAgent
from damacy.plugins.files.posix import Posix
from damacy.plugins.files.readers import FileReaders, Method

_log = logging.getLogger("damacy")

DMA, COMPATIBILITY = "GDS", "GDS (compatibility mode)"
KERNEL_MODULE = Path("/proc/driver/nvidia-fs")
_MAX_PIECE_BYTES = 128 << 20


class Gds(Posix):
    name = "GDS"
    memory = frozenset({MemoryKind.HOST, MemoryKind.GPU})

    def __init__(self, settings: Settings) -> None:
        load_libraries()
        super().__init__(settings)
        try:
            self._keeps_cufile_open = self._new_agent(1)
        except NixlError as error:
            raise BackendUnavailable(
                f"NIXL's GDS_MT backend does not start ({error}); without the nvidia_fs kernel"
                f" module, cufile.json must set allow_compat_mode; {_see_log()}"
            ) from None
        self._mode = mode()
        if self._mode == COMPATIBILITY:
            _log.warning("cuFile is in compatibility mode: reads pass through the host's memory")
        # One agent, with threads of its own, since cuFile lets a buffer be registered only once.
        method = Method(self._new_agent, os.O_RDONLY, _MAX_PIECE_BYTES, self._read_file_by_file)
        self._direct = FileReaders(method, 1, settings)

    def register(self, region: Region) -> None:
        if region.kind is MemoryKind.HOST:
            super().register(region)
        else:
            self._direct.register(region)

    def deregister(self, region: Region) -> None:
        if region.kind is MemoryKind.HOST:
            super().deregister(region)
        else:
            self._direct.deregister(region)

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        if region.kind is MemoryKind.HOST:
            return super().submit(blobs, ranges, region)
        return [self._direct.submit(blobs, ranges, region, self._mode)]

    def stop(self) -> None:
        super().stop()
        self._direct.stop()

    def join(self, deadline: float) -> bool:
        if direct_ended := self._direct.join(deadline):
            self._keeps_cufile_open.close()
        return super().join(deadline) and direct_ended

    def _new_agent(self, threads: int = 0) -> FileAgent:
        return FileAgent("GDS_MT", {"thread_count": str(threads or self.threads)}, MemoryKind.GPU)

    def _read_file_by_file(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> Failures:
        failures: Failures = {}
        for index, group in itertools.groupby(range(len(ranges)), ranges[:, BLOB].item):
            rows, expected = np.array(list(group)), blobs[index]
            try:
                with status.opened(expected.uri) as (descriptor, blob):
                    status.check_unchanged(expected, descriptor)
                    stops = ranges[rows, OFFSET] + ranges[rows, LENGTH]
                    for row in rows[stops > blob.size].tolist():
                        short = status.too_short(blob, *ranges[row, [OFFSET, LENGTH]].tolist())
                        failures[row] = status.explained(blob.uri, short)
                    rows = rows[stops <= blob.size]
                    if len(rows) and not self._read_once(descriptor, ranges[rows], region):
                        failures |= dict.fromkeys(rows.tolist(), _refused(blob.uri))
                    status.check_unchanged(expected, descriptor)
            except OSError as error:
                failures |= dict.fromkeys(rows.tolist(), status.explained(expected.uri, error))
        return failures

    def _read_once(self, descriptor: int, ranges: Ranges, region: Region) -> bool:
        try:
            agent = self._new_agent(1)
        except NixlError:
            return False
        try:
            agent.register(region)
            os.set_blocking(descriptor, True)  # cuFile refuses O_NONBLOCK
            files = np.array([descriptor], np.int64)
            return read_ranges(agent.session, ranges, files, region.address, region.device)
        except NixlError:
            return False
        finally:
            agent.close()


def mode() -> str:
    forced = os.environ.get("CUFILE_FORCE_COMPAT_MODE", "").lower() == "true"
    return DMA if KERNEL_MODULE.exists() and not forced else COMPATIBILITY


def _see_log() -> str:
    return f"see {cufile.log_place()}"


def _refused(path: str) -> TransferError:
    return TransferError(
        f"cuFile does not read {path}: it refuses its filesystem, or udev has no record of its disk"
        f" ({_see_log()}); in a container, mount /run/udev, or else set enable_gds=False"
    )


def load_libraries() -> None:
    """Where there is no driver, starting the backend would never return."""
    try:
        has_gpu = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        has_gpu = False
    if not has_gpu:
        raise BackendUnavailable("GPUDirect Storage needs a GPU and its driver; check nvidia-smi")
    cufile.keep_log_out_of_working_folder()
    major = "13" if "cu13" in bindings().__name__ else "12"
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(root) for root in (wheels and wheels.submodule_search_locations) or ()]
    for name, cu12_folder in (
        (f"libcudart.so.{major}", "cuda_runtime"),
        ("libcufile.so.0", "cufile"),
    ):
        folder = "cu13" if major == "13" else cu12_folder
        if not any(map(_loads, [name, *(str(root / folder / "lib" / name) for root in roots)])):
            raise BackendUnavailable(
                f"GPUDirect Storage needs {name}; run:"
                f" pip install 'cuda-toolkit[cudart,cufile]=={major}.*'"
            )


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
