"""The agent: routes reads to backends, and holds the memory that they may fill."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET, Backend, Blob, Ranges, Settings
from damacy.agent.errors import AgentClosed, BackendUnavailable, TransferError
from damacy.agent.memory import Region
from damacy.agent.transfer import Part, Transfer
from damacy.agent.uris import normalize, scheme_of

CLOSE_TIMEOUT_S = 4.0


class Agent:
    """Reads byte ranges into registered memory. Safe to share between threads.

    `select_backend(scheme, settings)` names the backend for a URI scheme, "" being that of a
    path. `damacy.plugins.select_backend` knows the built-in ones. Each starts on first use.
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
        self._lock = threading.Lock()
        self._closed = False

    def register(self, memory: object) -> Region:
        """Make a host buffer, or a Region, a destination of reads until the agent closes."""
        region = memory if isinstance(memory, Region) else Region.of(memory)
        with self._lock:
            self._check_open()
            self._regions.append(region)
            for backend in self._backends.values():
                if region.kind in backend.memory:
                    backend.register(region)
        return region

    def backend(self, uri: str) -> Backend:
        scheme = scheme_of(uri)
        with self._lock:
            self._check_open()
            if scheme not in self._backends:
                backend = self._select_backend(scheme, self.settings)(self.settings)
                for region in self._regions:
                    if region.kind in backend.memory:
                        backend.register(region)
                self._backends[scheme] = backend
            return self._backends[scheme]

    def stat(self, uri: str | os.PathLike[str]) -> Blob | None:
        """The size and version of a file, or None if it is absent."""
        uri = normalize(uri)
        (found,) = self.backend(uri).stat([uri])
        if isinstance(found, TransferError):
            raise found
        return found

    def read(self, uri: str | os.PathLike[str], ranges: ArrayLike, region: Region) -> Transfer:
        """Start to read rows of (offset in the file, length, offset in `region`)."""
        blob = self.stat(uri)
        if blob is None:
            raise TransferError(f"{normalize(uri)} does not exist")
        return self.gather([blob], np.insert(_as_table(ranges, 3), BLOB, 0, axis=1), region)

    def gather(self, blobs: Sequence[Blob], ranges: ArrayLike, region: Region) -> Transfer:
        """Start to read rows of (index into `blobs`, offset, length, offset in `region`).

        It is fastest with the rows of a blob next to each other.
        """
        if region not in self._regions:
            self._check_open()
            raise ValueError("the region is not registered with this agent")
        table = _as_table(ranges, 4)
        _check_bounds(table, blobs, region)
        table, rows = _split_long(table, self.settings.max_read_bytes)

        schemes = [scheme_of(blob.uri) for blob in blobs]
        parts = []
        for scheme, uri in dict(zip(schemes, (blob.uri for blob in blobs), strict=True)).items():
            backend = self.backend(uri)
            if region.kind not in backend.memory:
                raise BackendUnavailable(
                    f"{backend.name} cannot read into {region.kind.value} memory"
                )
            its_table, its_rows = table, rows
            if schemes.count(scheme) < len(schemes):
                chosen = np.array([each == scheme for each in schemes])[table[:, BLOB]]
                its_table, its_rows = table[chosen], rows[chosen]
            jobs = backend.submit(blobs, its_table, region) if len(its_table) else []
            firsts = [job.first_row for job in jobs]
            sizes = np.add.reduceat(its_table[:, LENGTH], firsts).tolist() if jobs else []
            for (first, outcome, mover), nbytes in zip(jobs, sizes, strict=True):
                name = blobs[its_table[first, BLOB]].uri
                parts.append(Part(outcome, its_rows[first:], name, mover, nbytes))
        return Transfer(parts, len(table), self.settings.timeout_s)

    def close(self, timeout_s: float = CLOSE_TIMEOUT_S) -> bool:
        """Stop all reads. False if one is stuck; its region then stays allocated until it ends."""
        deadline = time.monotonic() + timeout_s
        with self._lock:
            self._closed = True
            backends = list(self._backends.values())
            self._backends.clear()
            self._regions.clear()
        for backend in backends:
            backend.stop()
        ended = [backend.join(deadline) for backend in backends]
        return all(ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise AgentClosed("the agent is closed")


def _as_table(ranges: ArrayLike, columns: int) -> Ranges:
    table = np.asarray(ranges)
    if table.size and (table.dtype.kind not in "iu" or table.shape[1:] != (columns,)):
        raise ValueError(f"ranges must be rows of {columns} integers")
    return table.astype(np.int64, copy=False).reshape(-1, columns)


def _check_bounds(table: Ranges, blobs: Sequence[Blob], region: Region) -> None:
    if not len(table):
        return
    if table.min() < 0 or table[:, BLOB].max() >= len(blobs):
        raise ValueError("a range has a negative number, or names no blob")
    if (table[:, LENGTH] > region.nbytes - table[:, TARGET]).any():
        raise ValueError(f"a range ends past the {region.nbytes} bytes of the region")


def _split_long(table: Ranges, longest: int) -> tuple[Ranges, NDArray[np.int64]]:
    """Ranges of 1 to `longest` bytes, and the row that each came from."""
    pieces = -(-table[:, LENGTH] // longest)
    rows = np.arange(len(table))
    if (pieces == 1).all():
        return table, rows
    rows = rows.repeat(pieces)
    skipped = (np.arange(len(rows)) - (pieces.cumsum() - pieces)[rows]) * longest
    table = table[rows]
    table[:, OFFSET] += skipped
    table[:, TARGET] += skipped
    table[:, LENGTH] = np.minimum(table[:, LENGTH] - skipped, longest)
    return table, rows
