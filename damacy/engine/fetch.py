"""Chunks that the chunk store is fetching, and the checks that their bytes pass when they land."""

from __future__ import annotations

import threading
import time
from operator import attrgetter

from damacy.agent import TransferError
from damacy.agent.arrays import Ints, ints
from damacy.agent.backend import BLOB, OFFSET
from damacy.agent.chunks.store import Acquired
from damacy.agent.chunks.tiers import TierGaveUp
from damacy.agent.memory import host_bytes
from damacy.diagnostics.stats import Recorder
from damacy.engine.doubts import Doubts, Outdated
from damacy.engine.planner import PlannedBatch
from damacy.errors import DecodeError, StorageError
from damacy.formats.codec_library import codec_library
from damacy.formats.metadata import Bytes
from damacy.plan.compiled import check_crc32

_PACKED_IN, _UNCHECKED = attrgetter("packed_in"), attrgetter("unchecked_crc32")


class Fetched:
    """A run of a batch's chunks. After `wait`, each of their ranges lies at its `address`.

    The bytes stay there until `release`, and until the result of each `hold` has been called.
    """

    def __init__(
        self, batch: PlannedBatch, acquired: Acquired, doubts: Doubts, recorder: Recorder
    ) -> None:
        self.batch, self.acquired, self.rows = batch, acquired, acquired.rows
        self.hold, self.release = acquired.loan.hold, acquired.release
        self._doubts = doubts
        self._recorder = recorder
        self._waiting = threading.Lock()
        self._has_landed = False

    def lands_by(self, deadline: float) -> bool:
        """Wait for the reads until this `time.monotonic()`, and return whether they have ended."""
        started = self._recorder.begin("io_wait")
        ended = all(transfer.ends_by(deadline) for _, transfer in self.acquired.transfers)
        self._recorder.stage("io_wait", time.perf_counter() - started)
        return ended

    def wait(self) -> None:
        """Wait for the reads, and give the batch an error unless they fit what was planned.

        It raises only if a read may still write to its memory.
        """
        with self._waiting:
            if not self._has_landed:
                started = self._recorder.begin("io_wait")
                self._await_reads()
                if not self.batch.error:
                    self._doubts.settle(self.batch, self.acquired)
                if not self.batch.error and any(map(_PACKED_IN, self.batch.arrays)):
                    self._check_crc32()
                self._recorder.stage("io_wait", time.perf_counter() - started)
                self._has_landed = True

    def stored_bytes(self, row: int) -> Bytes:
        """View the stored bytes of a chunk that was fetched whole."""
        plan = self.batch.plan
        span = plan.ranges[plan.chunks["first_range"][row]]
        return host_bytes(int(span["address"]), int(span["nbytes"]))

    def _check_crc32(self) -> None:
        """Compare each zip member with its checksum, the first time that all of it is read."""
        batch, extend = self.batch, codec_library().crc32_extend
        if not extend or max(map(_UNCHECKED, batch.files)) < 0:
            return
        expected = ints(map(_UNCHECKED, batch.files))
        matching, bad = check_crc32(batch.plan, self.rows.start, self.rows.stop, expected, extend)
        for file in matching.tolist():
            batch.files[file].unchecked_crc32 = -1
        if bad >= 0:
            batch.damaged_rows.append(bad)
            batch.error = DecodeError(
                f"{batch.name_chunk(bad)} is damaged: it does not match the checksum in its"
                " archive; copy or write that again"
            )

    def _await_reads(self) -> None:
        batch, recorder = self.batch, self._recorder
        for reads, transfer in self.acquired.transfers:
            if failures := transfer.failures():
                first = min(failures)
                error = _unreadable(batch, reads[first], failures[first])
                if not transfer.done:
                    raise error
                gave_up = isinstance(failures[first], TierGaveUp)
                batch.error = batch.error or (Outdated() if gave_up else error)
                continue
            moved = transfer.bytes_by_backend
            recorder.stage("io", transfer.seconds, moved.total(), moved.total())
            recorder.count(reads_issued=transfer.requests)
            recorder.moved(moved)
        if self.acquired.cached_bytes and not batch.error:
            recorder.count(bytes_from_cache=self.acquired.cached_bytes)


def _unreadable(batch: PlannedBatch, read: Ints, error: TransferError) -> StorageError:
    chunks = batch.plan.chunks
    hit = (chunks["file"] == read[BLOB]) & (chunks["offset"] + chunks["nbytes"] > read[OFFSET])
    named = StorageError(f"{batch.name_chunk(int(hit.argmax()))}: {error}")
    named.__cause__, named.is_outage = error, error.is_outage
    return named
