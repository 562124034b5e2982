"""One wave on the GPU. Its steps are queued and linked by events; the host waits for none."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.arrays import Ints2
from damacy.agent.compiled import address_of
from damacy.agent.memory import Pool
from damacy.devices.cuda import columns
from damacy.devices.cuda.arena import ArenaLayout
from damacy.devices.cuda.compiled import fill_columns
from damacy.devices.cuda.decoder import STATUS_FAULTS, DecoderCall, StreamColumns
from damacy.devices.cuda.decoders import Decoders
from damacy.devices.cuda.driver import Context, Event, Stream
from damacy.devices.cuda.kernels import Kernels
from damacy.devices.cuda.pinning import PinnedRegions
from damacy.devices.cuda.readers import StreamReaders
from damacy.devices.cuda.slot import CudaSlot
from damacy.devices.cuda.stream_waits import wait_for_streams
from damacy.devices.cuda.upload import WaveUpload, gather_rows
from damacy.devices.dlpack import LEGACY_STREAM
from damacy.devices.interface import Outcome, Slot, StagedWave, WaveRun
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.stats import Recorder
from damacy.plan.tables import ALIGN, DEVICE_COLUMNS, PLACEMENT, Codec, Fault
from damacy.plan.waves import MOVE_ROW_BYTES

_TILE = 16384  # voxels; as in assemble.cu
_ASSEMBLE_THREADS, _CHECK_THREADS = 256, 64
_MAX_BLOCKS = 1 << 18  # of one launch; past that, a block takes several tiles
_MAX_GRID_ROWS = 65535
_COPY_BYTES = 128 << 10  # of a stream that is stored raw, for each thread block
_NO_FAULT = 2**63 - 1
_STATUS_FAULTS = sum(STATUS_FAULTS.get(status, Fault.STREAM) << 4 * status for status in range(16))


class _TableAddresses(NamedTuple):
    """Where a Work's tables lie on the GPU."""

    sources: int
    blocks: int
    placements: int
    axes: int
    streams: int


@dataclass
class Queues:
    """What a wave needs to queue its work."""

    context: Context
    kernels: Kernels
    decoders: Decoders
    safe_codecs: int  # as in Limits
    copy: Stream
    compute: Stream
    arena_address: int
    pinned: PinnedRegions
    readers: StreamReaders
    verdicts: Pool
    recorder: Recorder
    last_decoded: Event | None = None
    uploads: SimpleQueue[CudaRun | None] = field(default_factory=SimpleQueue)
    free_bytes: int = 0  # of the arena, beside the last wave that has started
    # Of the last two waves that have all their steps.
    ends: deque[Event | None] = field(default_factory=lambda: deque([None, None], 2))


def _tail_words(wave: StagedWave) -> list[int]:
    """Size what follows the tables: decoders' columns, steps' stops and verdicts, and moves."""
    steps, moves = len(wave.steps), gather_rows(wave) * MOVE_ROW_BYTES // 8
    return [DEVICE_COLUMNS * len(wave.work.streams), steps, steps, moves]


def _tables_start(wave: StagedWave) -> int:
    return -(-wave.fetched_bytes // ALIGN) * ALIGN


def _work_bytes(wave: StagedWave) -> int:
    return address_of(wave.work.streams) + wave.work.streams.nbytes - address_of(wave.tables)


def input_bytes(wave: StagedWave) -> int:
    """Return the size on the GPU of the fetched bytes, the tables and their tail."""
    return _tables_start(wave) + _work_bytes(wave) + 8 * sum(_tail_words(wave))


def _await_idle(compute: Stream, await_next_step: Callable[[], bool], marks: list[Event]) -> bool:
    """Hold the stream back until a step has ended, if it runs on the default stream as most do."""
    marks.append(compute.record())
    is_held = await_next_step() and wait_for_streams(compute, [LEGACY_STREAM])
    marks.append(compute.record())
    return is_held


class CudaRun(WaveRun):
    """One wave on a GPU: upload, decode, assemble."""

    def __init__(self, queues: Queues, wave: StagedWave, layout: ArenaLayout) -> None:
        self._layout = layout
        self._queues = queues
        self._wave = wave
        self._is_uploading = False
        self._input = queues.arena_address + layout.input
        self._decoded = queues.arena_address + layout.decoded
        self._times: list[tuple[str, Sequence[Event], int, int]] = []
        self._tables_on_host = address_of(wave.tables)
        self._shift = self._input + _tables_start(wave) - self._tables_on_host
        self._tables = _TableAddresses(*map(self._on_device, wave.work))

        ends = list(itertools.accumulate(_tail_words(wave), initial=_work_bytes(wave) // 8))
        words, self._table_bytes = wave.tables[: 8 * ends[-1]].view(np.int64), 8 * ends[-1]
        table, stops, verdicts, gathers = (words[a:b] for a, b in itertools.pairwise(ends))
        self._columns, self._stops, self._verdicts, self._gathers = (
            self._tables_on_host + self._shift + 8 * start for start in ends[:-1]
        )
        stops[:], verdicts[:] = [step.sources.stop for step in wave.steps], _NO_FAULT
        self._longest_copy = 0
        self._moves = WaveUpload(wave, queues.pinned.table, gathers.reshape(-1, 3))
        self._calls = self._plan_calls(table.reshape(DEVICE_COLUMNS, -1))
        self._read_back = queues.verdicts.lease(verdicts.nbytes)
        self._read_back.bytes.view(np.int64)[:] = _NO_FAULT

    def _plan_calls(self, table: Ints2) -> list[columns.CallRows]:
        wave, queues, calls = self._wave, self._queues, []
        if len(wave.work.streams):
            spaces = self._input, self._decoded
            groups = fill_columns(wave.work.streams, table, *spaces, queues.safe_codecs)
            _, _, self._longest_copy, _ = groups[Codec.COPY].tolist()
            sizes, scratch = table[columns.TARGET_BYTES], self._layout.scratch_bytes
            for codec, decoder in queues.decoders.items():
                first, stop, longest, total = groups[codec].tolist()
                call = columns.CallRows(decoder, range(first, stop), longest, total)
                calls += columns.split_call(call, sizes, scratch)
        return calls

    def upload_ahead(self) -> None:
        if not self._is_uploading and self._fits_beside_last_wave():
            self._upload(self._queues.ends[-1])

    def start(self, await_next_step: Callable[[], bool] | None) -> None:
        queues = self._queues
        if not self._is_uploading:
            # The wave before last used this end of the arena.
            self._upload(queues.ends[0 if self._fits_beside_last_wave() else -1])
        queues.free_bytes = self._layout.free_bytes
        self._decode(await_next_step if queues.readers.follows_program else None)

    def _fits_beside_last_wave(self) -> bool:
        return self._layout.input_bytes <= self._queues.free_bytes

    @traced("upload")
    def _upload(self, after: Event | None) -> None:
        queues, copy = self._queues, self._queues.copy
        wave, tables, self._is_uploading = self._wave, self._tables_on_host, True
        with queues.context.stage("upload"):
            if after:
                copy.wait(after.handle)
            start = copy.record()
            copy.upload(tables + self._shift, tables, self._table_bytes, wave.has_pinned_tables)
            self._moves.queue(copy, queues.kernels.gather, self._gathers, self._input)
            while wave.unpinned:
                offset, voxels = wave.unpinned.pop()
                copy.upload(self._input + offset, address_of(voxels), voxels.nbytes, pinned=False)
            self._uploaded = copy.record()
        nbytes = wave.fetched_bytes + self._table_bytes
        self._time("input_transfer", (start, self._uploaded), nbytes, nbytes)
        queues.uploads.put(self)

    def release_host_memory(self) -> None:
        """Wait for the upload. Nothing that comes after it reads the wave's host memory."""
        with self._queues.context:
            self._uploaded.synchronize()
        self._wave.release()

    @traced("decode")
    def _decode(self, await_next_step: Callable[[], bool] | None) -> None:
        queues, wave = self._queues, self._wave
        compute = queues.compute
        with queues.context.stage("decode"):
            compute.wait(self._uploaded.handle)
            if len(wave.work.streams):
                self._decode_streams(await_next_step)

    def _decode_streams(self, await_next_step: Callable[[], bool] | None) -> None:
        queues, wave = self._queues, self._wave
        compute, streams = queues.compute, wave.work.streams
        addresses = [self._columns + 8 * len(streams) * row for row in range(DEVICE_COLUMNS)]
        table = StreamColumns(*addresses[: columns.STREAM_OF_ROW])
        scratch = queues.arena_address + self._layout.scratch, self._layout.scratch_bytes
        marks = [compute.record()]
        await_idle_gpu = await_next_step and partial(_await_idle, compute, await_next_step, marks)
        if queues.safe_codecs:
            described = self._tables.streams, len(streams), addresses[columns.STREAM_OF_ROW]
            grid, sizes = (-(-len(streams) // _CHECK_THREADS), 1), table.source_bytes
            kernel = queues.kernels.read_sizes
            compute.launch(kernel, grid, _CHECK_THREADS, *described, self._input, sizes)
        for decoder, rows, longest, total in self._calls:
            own = table.from_row(rows.start)
            call = DecoderCall(own, len(rows), longest, total, *scratch, await_idle_gpu)
            decoder.decompress(call, compute)
        decoded = compute.record()
        compute.launch(
            queues.kernels.check_streams,
            (len(streams), max(1, -(-self._longest_copy // _COPY_BYTES))),
            _CHECK_THREADS,
            self._tables.streams,
            addresses[columns.STREAM_OF_ROW],
            table.actual_bytes,
            table.statuses,
            _STATUS_FAULTS,
            self._input,
            self._decoded,
            self._stops,
            self._verdicts,
        )
        compute.download(self._read_back.address, self._verdicts, 8 * len(wave.steps))
        nbytes = wave.decoded_bytes
        self._time("decode", (*marks, decoded), wave.fetched_bytes, nbytes)
        self._time("post_decode", (decoded, compute.record()), nbytes, nbytes)
        if queues.last_decoded:
            self._time("decode_gap", (queues.last_decoded, marks[0]), 0, 0)
        queues.last_decoded = decoded

    @traced("assemble")
    def assemble(self, number: int, slot: Slot) -> Outcome:
        assert isinstance(slot, CudaSlot)
        queues, step, tables = self._queues, self._wave.steps[number], self._tables
        compute, parts = queues.compute, step.placements
        is_last = number + 1 == len(self._wave.steps)
        tiles = -(-step.largest_placement // _TILE)
        grid = len(parts), max(1, min(tiles, _MAX_BLOCKS // len(parts), _MAX_GRID_ROWS))
        arguments = (
            tables.placements + parts.start * PLACEMENT.itemsize,
            *(tables.axes, tables.sources, tables.blocks),
            *(self._input, self._decoded, slot.address),
        )
        with queues.context.stage("assemble"):
            slot.hold_back(compute)
            start = compute.record()
            compute.launch(queues.kernels.assemble, grid, _ASSEMBLE_THREADS, *arguments)
            end = compute.record()
        if is_last:
            queues.ends.append(end)
        self._time("assemble", (start, end), step.output_bytes, step.output_bytes)
        times, self._times = self._times, []

        @traced("finish")
        def outcome() -> tuple[int, Fault] | None:
            with queues.context:
                end.synchronize()
                for name, marks, *sizes in times:
                    seconds = sum(map(Event.seconds_since, marks[1::2], marks[::2]))
                    queues.recorder.stage(name, seconds, *sizes)
            verdict = int(self._read_back.bytes.view(np.int64)[number])
            if is_last:
                self._read_back.release()
            return None if verdict == _NO_FAULT else (verdict >> 8, Fault(verdict & 0xFF))

        return outcome

    def _time(self, stage: str, marks: Sequence[Event], taken: int, given: int) -> None:
        """`marks` are the start and the end of each of its parts."""
        self._times.append((stage, marks, taken, given))

    def _on_device(self, table: NDArray[Any]) -> int:
        return address_of(table) + self._shift
