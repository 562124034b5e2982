"""The agent: routes reads to backends, and holds the memory that they may fill."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from damacy.agent.backend import BLOB, Backend, Blob, Ranges, Settings
from damacy.agent.compiled import are_paths, prepare_ranges, total_length
from damacy.agent.errors import AgentClosed, BackendUnavailable, TransferError
from damacy.agent.memory import Region
from damacy.agent.transfer import Transfer, TransferPart
from damacy.agent.uris import normalize, scheme_of

CLOSE_TIMEOUT_S = 4.0


class Agent:
    """Reads byte ranges into registered memory. Safe to share between threads.

    Args:
        select_backend: Gives the backend for a URI scheme, "" being that of a path, and the
            settings. `damacy.plugins.select_backend` knows the built-in ones. Each starts on
            first use.
        settings: Default: `Settings()`.
    """

    def __init__(
        self,
        select_backend: Callable[[str, Settings], type[Backend]],
        settings: Settings | None = None,
    ) -> None:
        self.settings = settings or Settings()
        self._select_backend = select_backend
        self._backends: dict[str, Backend] = {}  # by scheme
        self._regions: list[Region] = []
        self._transfers: dict[Region, deque[Transfer]] = {}  # all that may not be done
        self._lock = threading.Lock()
        self._closed = False

    def register(self, memory: object) -> Region:
        """Make a host buffer, or a Region, a destination of reads.

        Returns:
            The Region to pass to `read` and `gather`.

        Raises:
            ValueError: The buffer is read-only or not C-contiguous.
        """
        region = memory if isinstance(memory, Region) else Region.of(memory)
        with self._lock:
            self._check_open()
            self._regions.append(region)
            for backend in self._backends.values():
                if region.kind in backend.memory:
                    backend.register(region)
        return region

    def deregister(self, region: Region) -> None:
        """Let go of a region. Raises ValueError unless every transfer into it is `done`."""
        with self._lock:
            if self._closed:
                return
            self._check_registered(region)
            if not all(transfer.done for transfer in self._transfers.get(region, ())):
                raise ValueError("a transfer into the region is not done; wait for it first")
            self._regions.remove(region)
            self._transfers.pop(region, None)
            for backend in self._backends.values():
                if region.kind in backend.memory:
                    backend.deregister(region)

    def add_backend(self, scheme: str, backend: Backend) -> None:
        """Have `backend` read the URIs of `scheme`. It is closed with the agent."""
        with self._lock:
            self._check_open()
            self._add(scheme, backend)

    def backend(self, uri: str) -> Backend:
        scheme = scheme_of(uri)
        with self._lock:
            self._check_open()
            if scheme not in self._backends:
                self._add(scheme, self._select_backend(scheme, self.settings)(self.settings))
            return self._backends[scheme]

    def backends_of(self, blobs: Sequence[Blob]) -> list[tuple[Backend, NDArray[np.bool_] | None]]:
        """Return each backend of these blobs, and which of them it reads; None if all."""
        return [(self.backend(uri), chosen) for uri, chosen in _by_scheme(blobs)]

    def server_of(self, uri: str) -> str:
        """As `Backend.server_of`."""
        return "" if uri[0] == "/" else self.backend(uri).server_of(uri)

    def forget_listings(self) -> None:
        """As `Backend.forget_listings`, of all backends."""
        for backend in list(self._backends.values()):
            backend.forget_listings()

    def stat(self, uri: str | os.PathLike[str]) -> Blob | None:
        """Return the size and version of a file, or None if it is absent. Raises TransferError."""
        uri = normalize(uri)
        (found,) = self.backend(uri).stat([uri])
        if isinstance(found, TransferError):
            raise found
        return found

    def read(self, uri: str | os.PathLike[str], ranges: ArrayLike, region: Region) -> Transfer:
        """Start to read ranges of one file or object.

        Args:
            uri: Its path or URL.
            ranges: Rows of (offset in the file, length, offset in `region`).
            region: As `register` returned it.

        Returns:
            The Transfer to wait for.

        Raises:
            TransferError: The file is absent, or cannot be looked up. Also as `gather` does.
        """
        blob = self.stat(uri)
        if blob is None:
            raise TransferError(f"{normalize(uri)} does not exist")
        return self.gather([blob], np.insert(_as_table(ranges, 3), BLOB, 0, axis=1), region)

    def gather(self, blobs: Sequence[Blob], ranges: ArrayLike, region: Region) -> Transfer:
        """Start to read ranges of many files or objects.

        Args:
            blobs: As `stat` returned them.
            ranges: Rows of (index into `blobs`, offset, length, offset in `region`). It is
                fastest with the rows of a blob next to each other.
            region: As `register` returned it.

        Returns:
            The Transfer to wait for.

        Raises:
            ValueError: A row is malformed or out of bounds, or the region is not registered.
            BackendUnavailable: No backend reads such a URI into this kind of memory.
        """
        self._check_registered(region)
        table, rows = prepare_ranges(
            _as_table(ranges, 4), len(blobs), region.nbytes, self.settings.max_read_bytes
        )
        parts = []
        for backend, chosen in self.backends_of(blobs):
            its_table, its_rows = table, rows
            if chosen is not None:
                its_table, its_rows = table[chosen[table[:, BLOB]]], rows[chosen[table[:, BLOB]]]
            if not len(its_table):
                continue
            if region.kind not in backend.memory:
                raise BackendUnavailable(
                    f"{backend.name} cannot read into {region.kind.value} memory"
                )
            jobs = backend.submit(blobs, its_table, region)
            stops = [*(job.first_row for job in jobs[1:]), len(its_table)]
            for job, stop in zip(jobs, stops, strict=True):
                first = job.first_row
                name, nbytes = (
                    blobs[its_table[first, BLOB]].uri,
                    total_length(its_table[first:stop]),
                )
                parts.append(TransferPart(job, its_rows[first:], name, nbytes))
        transfer = Transfer(parts, len(table), self.settings.timeout_s)
        with self._lock:
            transfers = self._transfers.setdefault(region, deque())
            for _ in range(min(len(transfers), 2)):  # more than are added, so they cannot pile up
                if not (earlier := transfers.popleft()).done:
                    transfers.append(earlier)
            transfers.append(transfer)
        return transfer

    def close(self, timeout_s: float = CLOSE_TIMEOUT_S) -> bool:
        """Stop all reads, and wait up to `timeout_s` (by default 4) for them to end.

        Returns:
            False if one is stuck; its region then stays allocated until it ends.
        """
        deadline = time.monotonic() + timeout_s
        with self._lock:
            self._closed = True
            backends = list(self._backends.values())
            self._backends.clear()
            self._regions.clear()
            self._transfers.clear()
        for backend in backends:
            backend.stop()
        ended = [backend.join(deadline) for backend in backends]
        return all(ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, scheme: str, backend: Backend) -> None:
        for region in self._regions:
            if region.kind in backend.memory:
                backend.register(region)
        self._backends[scheme] = backend

    def _check_registered(self, region: Region) -> None:
        if not isinstance(region, Region):
            raise TypeError(f"pass the Region that `register` returns, not {type(region).__name__}")
        if region not in self._regions:
            self._check_open()
            raise ValueError("the region is not registered with this agent")

    def _check_open(self) -> None:
        if self._closed:
            raise AgentClosed("the agent is closed")


def _as_table(ranges: ArrayLike, columns: int) -> Ranges:
    table = np.asarray(ranges)
    if table.size and (table.dtype.kind not in "iu" or table.shape[1:] != (columns,)):
        raise ValueError(f"ranges must be rows of {columns} integers")
    return np.require(table, np.int64, ["C", "W"]).reshape(-1, columns)


def _by_scheme(blobs: Sequence[Blob]) -> list[tuple[str, NDArray[np.bool_] | None]]:
    """For each scheme a URI, and which blobs have it; None if all do."""
    if blobs and are_paths(blobs if isinstance(blobs, list) else list(blobs)):
        return [(blobs[0].uri, None)]
    schemes = ["" if blob.uri[0] == "/" else scheme_of(blob.uri) for blob in blobs]
    examples = dict(zip(schemes, blobs, strict=True))
    if len(examples) == 1:
        return [(blobs[0].uri, None)]
    return [(blob.uri, np.array(schemes) == scheme) for scheme, blob in examples.items()]
