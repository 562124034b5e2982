"""The backend for bytes that are no range of a file: their stores hand them over in Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from operator import itemgetter

from damacy.agent import AgentClosed, Backend, Blob, MemoryKind, Region, Settings, TransferError
from damacy.agent.backend import BLOB, LENGTH, NO_VERSION, Failures, Job, Ranges
from damacy.agent.workers import Workers
from damacy.store.kinds.interface import Span, Store, copied_uri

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

    def server_of(self, uri: str) -> str:
        return self._store_of(copied_uri(Blob(uri, 0, NO_VERSION))).server_of_copies()

    def fetch(self, uri: str, span: slice) -> None:
        return None

    def children(self, uri: str, limit: int) -> list[str]:
        return []

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        """A job for each blob, but one for a run of those whose bytes are at hand."""
        jobs: list[Job] = []
        first, doubted, at_hand = 0, bytearray(len(blobs)), None
        for number, group in itertools.groupby(ranges.tolist(), itemgetter(BLOB)):
            rows, blob = list(group), blobs[number]
            store = self._store_of(copied_uri(blob))
            # Parts are chosen by an index or a block table, which may be of another version.
            doubted[number] |= blob.version.is_weak and sum(row[LENGTH] for row in rows) < blob.size
            if store.copy_waits:
                outcome, at_hand = self._workers.submit(_copy, store, blob, rows, region), None
                jobs.append(Job(first, outcome, store.mover, doubted=doubted))
            else:
                if at_hand is None:
                    (at_hand := Future[Failures]()).set_result({})
                    jobs.append(Job(first, at_hand, store.mover, doubted=doubted))
                for row, error in _copy(store, blob, rows, region).items():
                    at_hand.result()[first - jobs[-1].first_row + row] = error
            first += len(rows)
        return jobs

    def stop(self) -> None:
        self._workers.stop()

    def join(self, deadline: float) -> bool:
        return self._workers.join(deadline)


def _copy(store: Store, blob: Blob, rows: list[list[int]], region: Region) -> Failures:
    """Rows that follow each other are read at once, so that a chunk is of one version."""
    spans: list[Span] = []
    places = []  # of each row: its span, and its start there
    for _, offset, length, _ in rows:
        start = spans.pop()[0] if spans and spans[-1][1] == offset else offset
        spans.append((start, offset + length))
        places.append((len(spans) - 1, offset - start))
    try:
        contents = [memoryview(each) for each in store.copy(blob, spans)]
        for (span, start), (_, _, length, target) in zip(places, rows, strict=True):
            region.bytes(target, target + length).data[:] = contents[span][start : start + length]
    except AgentClosed:
        raise
    except Exception as error:  # the job must end, whatever went wrong
        failure = error if isinstance(error, TransferError) else TransferError(str(error))
        return dict.fromkeys(range(len(rows)), failure)
    return {}
