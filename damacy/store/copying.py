"""The backend for bytes that are no range of a file: their stores hand them over in Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter

from damacy.agent import AgentClosed, Backend, Blob, MemoryKind, Region, Settings, TransferError
from damacy.agent.backend import BLOB, Failures, Job, Ranges
from damacy.agent.workers import Workers
from damacy.store.kinds.interface import Store, copied_uri

_THREADS = 32  # they mostly wait for storage, or inflate without the GIL


class Copying(Backend):
    name = "store"
    memory = frozenset({MemoryKind.HOST})
    request_bytes = 256 << 10

    def __init__(self, settings: Settings, store_of: Callable[[str], Store]) -> None:
        super().__init__(settings)
        self._store_of = store_of
        self._workers = Workers("copy", settings.threads or _THREADS, settings.cpus)

    def register(self, region: Region) -> None:
        """Bytes are copied into it."""

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        return [None] * len(uris)  # only its store can name such a blob

    def fetch(self, uri: str, span: slice) -> None:
        return None

    def children(self, uri: str, limit: int) -> list[str]:
        return []

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        jobs, first, doubted = [], 0, bytearray(len(blobs))
        for number, group in itertools.groupby(ranges.tolist(), itemgetter(BLOB)):
            rows, blob = list(group), blobs[number]
            store = self._store_of(copied_uri(blob))
            # Parts are chosen by an index or a block table, which may be of another version.
            doubted[number] |= blob.version.is_weak and sum(row[2] for row in rows) < blob.size
            outcome = self._workers.submit(_copy, store, blob, rows, region)
            jobs.append(Job(first, outcome, store.mover, doubted=doubted))
            first += len(rows)
        return jobs

    def stop(self) -> None:
        self._workers.stop()

    def join(self, deadline: float) -> bool:
        return self._workers.join(deadline)


def _copy(store: Store, blob: Blob, rows: list[list[int]], region: Region) -> Failures:
    """Rows that follow each other are read at once, so that a chunk is of one version."""
    runs: list[list[list[int]]] = []
    for row in rows:
        if not runs or row[1] != runs[-1][-1][1] + runs[-1][-1][2]:
            runs.append([])
        runs[-1].append(row)
    try:
        for run in runs:
            start, stop = run[0][1], run[-1][1] + run[-1][2]
            content = memoryview(store.copy(blob, start, stop))
            for _, offset, length, target in run:
                region.bytes(target, target + length).data[:] = content[offset - start :][:length]
    except AgentClosed:
        raise
    except Exception as error:  # the job must end, whatever went wrong
        failure = error if isinstance(error, TransferError) else TransferError(str(error))
        return dict.fromkeys(range(len(rows)), failure)
    return {}
