"""NIXL itself: finding its bindings, and one native agent with one backend."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.agent.errors import AgentError, BackendUnavailable
from damacy.agent.memory import MemoryKind, Region

# NIXL's POSIX backend submits this many ranges for each poll.
_RANGES_PER_POLL = 64
_names = itertools.count()
_import_lock = threading.Lock()


class NixlError(AgentError):
    """NIXL failed a call. It does not say which range was at fault."""


def bindings() -> Any:
    """The bindings of one CUDA variant; two cannot share a process."""
    with _import_lock:
        return _import_bindings()


@functools.cache
def _import_bindings() -> Any:
    for variant in _variants_by_preference():
        name = f"{variant}._bindings"
        if name in sys.modules:
            return sys.modules[name]
        package = importlib.util.find_spec(variant)
        if package is None:
            continue
        # The package's own __init__ is skipped: it calls logging.config.dictConfig, which closes
        # every log handler of the user's program.
        spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
        if spec is None or spec.loader is None:
            continue
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except ImportError as error:
            raise BackendUnavailable(
                f"{variant} is installed but does not load: {error}"
            ) from error
        sys.modules[name] = module
        return module
    raise BackendUnavailable("NIXL is not installed; run: pip install --no-deps 'nixl-cu12>=1.5'")


def _variants_by_preference() -> list[str]:
    variants = ["nixl_cu12", "nixl_cu13"]  # the S3 plugin of cu13 needs a library that PyPI lacks
    if cupy := sys.modules.get("cupy"):
        matching = f"nixl_cu{cupy.cuda.driver.get_build_version() // 1000}"
        variants.sort(key=lambda variant: variant != matching)
    return sorted(variants, key=lambda variant: f"{variant}._bindings" not in sys.modules)


class NixlAgent:
    """A NIXL agent with one backend. It has no locks: use it from one thread at a time.

    After a NixlError from `read` it must be dropped, since it may hold unfinished ranges.
    """

    def __init__(self, backend: str, parameters: Mapping[str, str]) -> None:
        self._nixl = nixl = bindings()
        self._name = f"damacy-{os.getpid()}-{next(_names)}"
        self._registered: set[Region] = set()
        config = nixl.nixlAgentConfig()
        config.useProgThread = False
        with _translated():
            self._agent = nixl.nixlAgent(self._name, config)
            self._backend = self._agent.createBackend(backend, dict(parameters))

    def register(self, region: Region) -> None:
        if region not in self._registered:
            entry = (region.address, region.nbytes, region.device, "")
            with _translated():
                memory = self._nixl.nixlRegDList(self._segment(region), [entry])
                self._agent.registerMem(memory, [self._backend])
            self._registered.add(region)

    def query(self, segment: str, names: Sequence[bytes]) -> list[dict[str, str] | None]:
        with _translated():
            found: list[dict[str, str] | None] = self._agent.queryMem(
                self._sources(segment, dict(enumerate(names))), self._backend
            )
        return found

    def read(
        self,
        segment: str,
        sources: Mapping[int, bytes],
        remote: NDArray[np.int64],
        region: Region,
        targets: NDArray[np.int64],
    ) -> None:
        """Read rows of (offset, length, key of `sources`) to offsets in `region`, and wait.

        The sources are registered, and so open, only during the call.
        """
        nixl, agent, backends = self._nixl, self._agent, [self._backend]
        local = np.empty_like(remote)
        local[:, 0], local[:, 1], local[:, 2] = (
            targets + region.address,
            remote[:, 1],
            region.device,
        )
        with _translated():
            registered = self._sources(segment, sources)
            agent.registerMem(registered, backends)
            request = agent.createXferReq(
                nixl.NIXL_READ,
                nixl.nixlXferDList(self._segment(region), local),
                nixl.nixlXferDList(getattr(nixl, segment), remote),
                self._name,
                "",
                backends,
            )
            self._complete(request, len(remote))
            # Never in a `finally`: a request released in flight corrupts the agent.
            agent.releaseXferReq(request)
            agent.deregisterMem(registered, backends)

    def _complete(self, request: int, n_ranges: int) -> None:
        """Nothing moves without polling, and NIXL has no call that waits."""
        status = self._agent.postXferReq(request)
        eager_polls, pause = n_ranges // _RANGES_PER_POLL + 4, 20e-6
        while status != self._nixl.NIXL_SUCCESS:
            eager_polls -= 1
            if eager_polls < 0:
                time.sleep(pause)
                pause = min(2 * pause, 1e-3)
            status = self._agent.getXferStatus(request)

    def _sources(self, segment: str, names: Mapping[int, bytes]) -> Any:
        entries = [(0, 0, number, name) for number, name in names.items()]
        return self._nixl.nixlRegDList(getattr(self._nixl, segment), entries)

    def _segment(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.kind is MemoryKind.HOST else self._nixl.VRAM_SEG


@contextmanager
def _translated() -> Iterator[None]:
    """NIXL's exceptions share no base class but Exception."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RuntimeError) or type(error).__name__.startswith("nixl"):
            raise NixlError(str(error)) from None
        raise
