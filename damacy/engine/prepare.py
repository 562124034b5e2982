"""The host's part in a fetched wave: checks, tables, and the codecs that the device lacks."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from damacy.agent.backend import BLOB, LENGTH, OFFSET
from damacy.agent.workers import Workers
from damacy.catalog.nodes import naming
from damacy.codec_library import codec_library
from damacy.compiled import Ints
from damacy.device import StagedWave
from damacy.engine.wave import Segment, Wave
from damacy.errors import DecodeError, StorageError, printable
from damacy.formats.metadata import Bytes
from damacy.log import log
from damacy.plan.streams import Filling, add_chunks, first_bad_crc32c
from damacy.plan.tables import (
    ALIGN,
    AXIS,
    PLACEMENT,
    SOURCE,
    STREAM,
    USAGE,
    Fault,
    Limits,
    Space,
    Work,
)
from damacy.stats import Recorder

_TABLES = {  # as in Work
    "chunks": SOURCE,
    "blocks": np.dtype(np.int64),
    "placements": PLACEMENT,
    "axes": AXIS,
    "streams": STREAM,
}
_FAULTS = {
    Fault.STREAM: "its compressed data is invalid",
    Fault.SIZE: "it decodes to another size than the metadata gives",
    Fault.CHECKSUM: "its decoded bytes do not match their checksum",
    Fault.BLOCK: "one of its blosc blocks is invalid",
    Fault.CRC32C: "it does not match its crc32c checksum",
}
_CRC32C_BYTES_PER_JOB = 4 << 20


def damaged(segment: Segment, row: int, fault: Fault) -> DecodeError:
    return DecodeError(
        f"{segment.batch.name_chunk(row)} is damaged: {_FAULTS[fault]};"
        " restore the file, or write it again"
    )


class Preparer:
    def __init__(self, limits: Limits, workers: Workers, recorder: Recorder) -> None:
        self._limits = limits
        self._workers = workers
        self._recorder = recorder
        self._announced: set[str] = set()

    def prepare(self, wave: Wave) -> tuple[StagedWave | None, Exception | None]:
        """Wait for the wave's bytes. At a fault, the wave is cut to the segments before it."""
        buffer = wave.lease.bytes
        out = Filling(_lay_out_tables(wave, buffer), np.zeros(1, USAGE), wave.lease.address)
        sound = out.usage.copy()
        host_decoded: list[tuple[int, Bytes]] = []
        error = None
        for count, segment in enumerate(wave.segments):
            try:
                host_decoded += self._prepare_segment(segment, out, buffer)
            except Exception as fault:
                error = fault
                del wave.segments[count:]
                break
            sound = out.usage.copy()
        if not wave.segments:
            return None, error

        used = sound[0]
        work = Work(*(table[: used[name]] for name, table in zip(_TABLES, out.work, strict=True)))
        fetched = int(wave.reserved["staged_bytes"][0])
        sizes = int(used["decoded_bytes"]), int(used["host_bytes"])
        return StagedWave(wave.lease.address, fetched, work, *sizes, host_decoded), error

    def _prepare_segment(
        self, segment: Segment, out: Filling, buffer: Bytes
    ) -> list[tuple[int, Bytes]]:
        self._await_reads(segment)
        self._check_crc32c(segment, out.staged)
        host_start = int(out.usage["host_bytes"][0])
        rows = segment.rows
        bad = add_chunks(out, segment.batch.plan, rows.start, rows.stop, self._limits)
        if bad >= 0:
            raise damaged(segment, bad, Fault.BLOCK)
        host_bytes = int(out.usage["host_bytes"][0]) - host_start
        if not host_bytes:
            return []
        decoded = np.empty(host_bytes, np.uint8)
        self._decode_on_host(segment, out.work, buffer, decoded, host_start)
        return [(host_start, decoded)]

    def _await_reads(self, segment: Segment) -> None:
        transfer = segment.transfer
        if failures := transfer.failures():
            read, chunks = segment.reads[min(failures)], segment.batch.plan.chunks
            hit = (chunks["file"] == read[BLOB]) & (
                chunks["offset"] + chunks["nbytes"] > read[OFFSET]
            )
            error = failures[min(failures)]
            raise StorageError(f"{segment.batch.name_chunk(int(hit.argmax()))}: {error}") from error
        if transfer.requests:
            nbytes = int(segment.reads[:, LENGTH].sum())
            self._recorder.stage("io", transfer.seconds, nbytes, nbytes)
            self._recorder.count(reads_issued=transfer.requests)
            self._recorder.moved(transfer.bytes_by_backend)

    def _check_crc32c(self, segment: Segment, staged: int) -> None:
        """Here, so that a chunk which fails it never reaches a decoder."""
        plan, rows = segment.batch.plan, segment.rows
        if not plan.arrays["crc32c"].any():
            return
        nbytes = int(segment.reads[:, LENGTH].sum())
        step = min(self._workers.count, len(rows), nbytes // _CRC32C_BYTES_PER_JOB + 1)
        extend = codec_library().crc32c_extend
        jobs = [
            self._workers.submit(first_bad_crc32c, plan, first, rows.stop, step, staged, extend)
            for first in rows[:step]
        ]
        if bad := [row for job in jobs if (row := job.result()) >= 0]:
            raise damaged(segment, min(bad), Fault.CRC32C)

    def _decode_on_host(
        self, segment: Segment, work: Work, buffer: Bytes, decoded: Bytes, host_start: int
    ) -> None:
        started = time.perf_counter()
        batch = segment.batch
        sources = work.sources[segment.sources.start : segment.sources.stop]
        chosen = np.flatnonzero(sources["space"] == Space.HOST_DECODED)
        rows = chosen + segment.rows.start
        spans = batch.plan.ranges[batch.plan.chunks["first_range"][rows]]
        targets: Ints = work.blocks[sources["block_base"][chosen]] - host_start
        tasks = np.column_stack([rows, spans["staged"], spans["nbytes"], targets]).tolist()

        def decode(share: Sequence[list[int]]) -> None:
            for row, start, nbytes, target in share:
                array = batch.array_of(row)
                with naming(batch.name_chunk(row)):
                    out = decoded[target : target + array.chunk_bytes]
                    array.metadata.encoding.decode(buffer[start : start + nbytes], out)

        size = -(-len(tasks) // (4 * self._workers.count))
        shares = [tasks[start : start + size] for start in range(0, len(tasks), size)]
        for job in [self._workers.submit(decode, share) for share in shares]:
            job.result()
        self._announce(segment, int(rows[0]))
        stored = int(spans["nbytes"].sum())
        self._recorder.stage("host_decode", time.perf_counter() - started, stored, len(decoded))
        self._recorder.count(chunks_host_decoded=len(tasks))

    def _announce(self, segment: Segment, row: int) -> None:
        array = segment.batch.array_of(row)
        chain = array.metadata.encoding.description
        if chain not in self._announced:
            self._announced.add(chain)
            log.info(
                "chunks of %s (%s) are decoded by the host's codecs; see chunks_host_decoded in"
                " stats(), and `damacy inspect` for the reason",
                printable(array.uri),
                printable(chain),
            )


def _lay_out_tables(wave: Wave, buffer: Bytes) -> Work:
    """Behind the fetched bytes, so that one copy takes both to a GPU."""
    reserved = wave.reserved[0]
    start = -(-int(reserved["staged_bytes"]) // ALIGN) * ALIGN
    tables = []
    for name, dtype in _TABLES.items():
        tables.append(np.frombuffer(buffer, dtype, int(reserved[name]), start))
        start += tables[-1].nbytes
    return Work(*tables)
