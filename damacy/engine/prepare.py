"""The host's part in a fetched wave: checks, tables, and the codecs that the device lacks."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Sequence

import numpy as np

from damacy.agent.workers import Workers
from damacy.devices.interface import AssemblyStep, Device, StagedWave
from damacy.diagnostics.log import log
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.stats import Recorder
from damacy.dtype import ITEMSIZES, Dtype
from damacy.engine.wave import Segment, Wave
from damacy.errors import DamacyError, DecodeError, printable
from damacy.formats.codec_library import codec_library
from damacy.formats.metadata import Bytes
from damacy.plan.compiled import add_chunks, first_bad_crc32c, framed_ranges
from damacy.plan.tables import (
    AXIS,
    PLACEMENT,
    SOURCE,
    STREAM,
    USAGE,
    Codec,
    Fault,
    Space,
    Usage,
    Work,
)
from damacy.plan.waves import Filling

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
    Fault.DICTIONARY: "it names a zstd dictionary, and those are not supported",
}
_ITEMSIZES = np.array([ITEMSIZES[dtype] for dtype in Dtype])
_STARTS = "chunks", "placements", "host_bytes"
_CRC32C_BYTES_PER_JOB = 4 << 20


def damaged(segment: Segment, row: int, fault: Fault) -> DecodeError:
    """Note a damaged chunk in its batch, and return the error."""
    segment.batch.damaged_rows.append(row)
    return DecodeError(
        f"{segment.batch.name_chunk(row)} is damaged: {_FAULTS[fault]};"
        " restore the file, or write it again"
    )


class Preparer:
    """The prepare stage: makes a fetched wave ready for the device."""

    def __init__(self, device: Device, workers: Workers, recorder: Recorder) -> None:
        self._device = device
        self._workers = workers
        self._recorder = recorder
        self._announced: set[str] = set()

    @traced("prepare")
    def prepare(self, wave: Wave) -> StagedWave | None:
        """Give each segment its step, or its batch an error."""
        tables, is_pinned = wave.table_buffer()
        work, usage = _lay_out_tables(tables, wave.reserved), np.zeros(1, USAGE)
        host_decoded: list[tuple[int, Bytes]] = []
        for segment in wave.segments:
            if segment.batch.error:
                continue
            before = usage.copy()
            try:
                out = Filling(work, usage, segment.batch.in_gpu_cache.address)
                host_decoded += self._prepare_segment(segment, out)
            except DecodeError as error:
                segment.batch.error, usage[0] = error, before[0]
        steps = [segment.step for segment in wave.segments if segment.step]
        if not steps:
            wave.release()
            return None

        used = usage[0]
        return StagedWave(
            tables=tables,
            has_pinned_tables=is_pinned,
            fetched_bytes=int(wave.reserved[0]["staged_bytes"]),
            work=Work(*(table[: used[name]] for name, table in zip(_TABLES, work, strict=True))),
            steps=steps,
            moves=wave.moves,
            decoded_bytes=int(used["decoded_bytes"]),
            host_bytes=int(used["host_bytes"]),
            host_decoded=host_decoded,
            release=wave.release,
        )

    def _prepare_segment(self, segment: Segment, out: Filling) -> list[tuple[int, Bytes]]:
        """Check a segment's chunks, and append them to the wave's tables."""
        plan, rows, used = segment.batch.plan, segment.rows, out.usage[0]
        if direct := self._device.direct:
            safe_zstd = bool(self._device.limits.safe_codecs >> Codec.ZSTD & 1)
            direct.reveal_framing(framed_ranges(plan, rows.start, rows.stop, safe_zstd))
        self._check_crc32c(segment)
        first_source, first_part, host_start = (int(used[name]) for name in _STARTS)
        limits, n_rows = self._device.limits, segment.batch.rows_among(rows.start, rows.stop)
        bad, *sizes = add_chunks(out, plan, rows.start, rows.stop, limits, _ITEMSIZES, n_rows)
        if bad >= 0:
            raise damaged(segment, bad, Fault.BLOCK)
        stop_source, stop_part, host_stop = (int(used[name]) for name in _STARTS)
        step = AssemblyStep(range(first_source, stop_source), range(first_part, stop_part), *sizes)
        host_decoded = self._decode_leftovers(segment, out.work, step, host_start, host_stop)
        segment.step = step
        return host_decoded

    def _decode_leftovers(
        self, segment: Segment, work: Work, step: AssemblyStep, start: int, stop: int
    ) -> list[tuple[int, Bytes]]:
        """Decode the chunks that fill `start` to `stop` of the host-decoded space."""
        if start == stop:
            return []
        decoded = np.empty(stop - start, np.uint8)
        sources = work.sources[step.sources.start : step.sources.stop]
        chosen = np.flatnonzero(sources["space"] == Space.HOST_DECODED)
        targets = work.blocks[sources["block_base"][chosen]] - start
        tasks = list(zip((chosen + segment.rows.start).tolist(), targets.tolist(), strict=True))
        self._decode_on_host(segment, tasks, decoded)
        return [(start, decoded)]

    def _check_crc32c(self, segment: Segment) -> None:
        """Verify the checksums, so that a chunk which fails never reaches a decoder."""
        plan, rows = segment.batch.plan, segment.rows
        if not any(plan.arrays["crc32c"].tolist()):
            return
        nbytes = int(plan.chunks["fetched_bytes"][rows.start : rows.stop].sum())
        step = min(self._workers.count, len(rows), nbytes // _CRC32C_BYTES_PER_JOB + 1)
        extend = codec_library().crc32c_extend
        jobs = [
            self._workers.submit(first_bad_crc32c, plan, first, rows.stop, step, extend)
            for first in rows[:step]
        ]
        if bad := [row for job in jobs if (row := job.result()) >= 0]:
            raise damaged(segment, min(bad), Fault.CRC32C)

    def _stored_bytes(self, segment: Segment, row: int) -> Bytes:
        """Return the stored bytes of a chunk that was fetched whole."""
        plan, stored = segment.batch.plan, segment.fetched.stored_bytes(row)
        if self._device.direct and plan.ranges["gpu_address"][plan.chunks["first_range"][row]]:
            self._device.direct.reveal(stored.ctypes.data, len(stored))
        return stored

    def _decode_on_host(
        self, segment: Segment, tasks: list[tuple[int, int]], decoded: Bytes
    ) -> None:
        """Decode chunks on the workers. A task is a chunk's row, and its place in `decoded`."""
        started = time.perf_counter()
        batch = segment.batch

        def decode(share: Sequence[tuple[int, int]]) -> int:
            nbytes = 0
            for row, target in share:
                array, stored = batch.array_of(row), self._stored_bytes(segment, row)
                out = decoded[target : target + array.chunk_bytes]
                try:
                    array.metadata.encoding.decode(stored, out)
                except DamacyError as error:
                    batch.damaged_rows.append(row)
                    raise type(error)(f"{batch.name_chunk(row)}: {error}") from None
                nbytes += len(stored)
            return nbytes

        size = -(-len(tasks) // (4 * self._workers.count))
        shares = [tasks[start : start + size] for start in range(0, len(tasks), size)]
        jobs = [self._workers.submit(decode, share) for share in shares]
        concurrent.futures.wait(jobs)  # after a fault too, since they read the wave's buffer
        stored = sum(job.result() for job in jobs)
        self._announce(segment, tasks[0][0])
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


def _lay_out_tables(buffer: Bytes, reserved: Usage) -> Work:
    """Place the tables side by side, so that one copy takes them to a GPU."""
    start, tables = 0, []
    for name, dtype in _TABLES.items():
        tables.append(np.frombuffer(buffer, dtype, int(reserved[0][name]), start))
        start += tables[-1].nbytes
    return Work(*tables)
