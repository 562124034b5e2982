"""Checks a wave's chunks, and writes the device's tables."""

from __future__ import annotations

import numpy as np

from damacy.agent.workers import Workers
from damacy.devices.interface import AssemblyStep, Device, StagedWave
from damacy.diagnostics.nvtx import traced
from damacy.dtype import ITEMSIZES, Dtype
from damacy.engine.damage import damaged
from damacy.engine.host_stage import HostStage
from damacy.engine.wave import Segment, Wave
from damacy.formats.codec_library import codec_library
from damacy.formats.metadata import Bytes
from damacy.plan.compiled import add_chunks, first_bad_crc32c, framed_ranges
from damacy.plan.tables import ALIGN, USAGE, Codec, Fault, Work
from damacy.plan.waves import WORK_TABLES, Filling, empty_work

_ITEMSIZES = np.array([ITEMSIZES[dtype] for dtype in Dtype])
_CRC32C_BYTES_PER_JOB = 4 << 20


class Preparer:
    """The prepare stage: makes a fetched wave ready for the device."""

    def __init__(self, device: Device, host_stage: HostStage, workers: Workers) -> None:
        self._device = device
        self._host_stage = host_stage
        self._workers = workers
        self._safe_zstd = bool(device.limits.safe_codecs >> Codec.ZSTD & 1)

    @traced("prepare")
    def prepare(self, wave: Wave) -> StagedWave | None:
        """Give each segment its step, or its batch an error."""
        tables, is_pinned = wave.table_buffer()
        work, usage = empty_work(wave.reserved, tables), np.zeros(1, USAGE)
        counts = usage.view(np.int64)  # a record is slow to copy
        codecs, unpinned = self._device.decoding.codecs, list[tuple[int, Bytes]]()
        for segment in wave.segments:
            batch, before = segment.batch, counts.copy()
            out = Filling(work, usage, batch.in_gpu_cache.address, codecs, self._safe_zstd)
            if not batch.error:
                self._check(segment)
            while not (batch.error or self._add(segment, out)):
                counts[:] = before
                if not batch.error:
                    unpinned.append(self._decode_irregular(wave, segment))
        steps = [segment.step for segment in wave.segments if segment.step]
        if not steps:
            wave.release()
            return None

        used = usage[0]
        filled = (table[: used[name]] for name, table in zip(WORK_TABLES, work, strict=True))
        return StagedWave(
            tables=tables,
            has_pinned_tables=is_pinned,
            fetched_bytes=int(wave.reserved[0]["staged_bytes"]),
            work=Work(*filled),
            steps=steps,
            moves=wave.moves,
            decoded_bytes=int(used["decoded_bytes"]),
            longest_stream=int(used["longest_stream"]),
            unpinned=unpinned,
            release=wave.release,
        )

    def _check(self, segment: Segment) -> None:
        """Verify crc32c, so that a chunk which fails it never reaches a decoder."""
        plan, rows = segment.batch.plan, segment.rows
        if direct := self._device.direct:
            direct.reveal_framing(framed_ranges(plan, rows.start, rows.stop, self._safe_zstd))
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
            segment.batch.error = damaged(segment.batch, min(bad), Fault.CRC32C)

    def _add(self, segment: Segment, out: Filling) -> bool:
        """Append the segment to the wave's tables. False if a chunk is damaged or irregular."""
        batch, rows, used = segment.batch, segment.rows, out.usage[0]
        first_source, first_part = int(used["chunks"]), int(used["placements"])
        bad, irregular, *sizes = add_chunks(out, batch.plan, rows.start, rows.stop, _ITEMSIZES)
        if bad >= 0:
            batch.error = damaged(batch, bad, Fault.BLOCK)
        elif not irregular:
            parts = range(first_part, int(used["placements"]))
            segment.step = AssemblyStep(range(first_source, int(used["chunks"])), parts, *sizes)
        return segment.step is not None

    def _decode_irregular(self, wave: Wave, segment: Segment) -> tuple[int, Bytes]:
        """Return their voxels, and where the device finds those.

        On a GPU they follow the wave's other bytes, in the room that decoding them would have had.
        """
        rows, packed = self._host_stage.decode_now(segment.fetched, segment.rows)
        chunks, reserved = segment.batch.plan.chunks, wave.reserved[0]
        start = packed.ctypes.data
        if self._device.label != "cpu":
            start = -(-int(reserved["staged_bytes"]) // ALIGN) * ALIGN
            reserved["staged_bytes"] = start + len(packed)
        chunks["host_staged"][rows] = chunks["host_address"][rows] - packed.ctypes.data + start
        return start, packed
