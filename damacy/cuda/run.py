"""One wave on the GPU. Its steps are queued and linked by events; the host waits for none."""

from __future__ import annotations

import ctypes
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from damacy.cuda import columns, nvcomp
from damacy.cuda.arena import Room
from damacy.cuda.driver import Event
from damacy.cuda.slot import CudaSlot
from damacy.device import Outcome, Run, Slot, StagedWave
from damacy.plan.tables import DEVICE_COLUMNS, Codec, Fault, output_bytes

if TYPE_CHECKING:
    from damacy.cuda.device import Queues

_TILE = 16384  # voxels; as in assemble.cu
_ASSEMBLE_THREADS, _CHECK_THREADS = 256, 64
_MAX_BLOCKS = 1 << 18  # of one launch; past that, a block takes several tiles
_MAX_GRID_ROWS = 65535
_NO_FAULT = 2**63 - 1


def input_bytes(wave: StagedWave) -> int:
    """The fetched bytes, the tables, nvCOMP's columns and the verdict: one copy."""
    streams = wave.work.streams
    tables_end: int = streams.ctypes.data + streams.nbytes - wave.address
    return tables_end + 8 * (DEVICE_COLUMNS * len(streams) + 1)


class CudaRun(Run):
    def __init__(self, queues: Queues, wave: StagedWave, room: Room) -> None:
        self.room = room
        self.queued = threading.Event()  # all of its steps are, so `ended` is set
        self.ended: Event | None = None
        self._queues = queues
        self._wave = wave
        self._input = queues.arena_address + room.input
        self._decoded = queues.arena_address + room.decoded
        self._host_decoded = queues.arena_address + room.host_decoded
        self._input_bytes = input_bytes(wave)
        self._times: list[tuple[str, Event, Event, int, int]] = []

        streams = wave.work.streams
        words = DEVICE_COLUMNS * len(streams) + 1
        tail = (ctypes.c_int64 * words).from_address(wave.address + self._input_bytes - 8 * words)
        self._columns = np.frombuffer(tail, np.int64, words - 1).reshape(DEVICE_COLUMNS, -1)
        self._verdict = np.frombuffer(tail, np.int64, 1, 8 * (words - 1))
        self._verdict[0] = _NO_FAULT
        starts = columns.fill_columns(
            streams, self._columns, wave.address, self._input, self._decoded
        ).tolist()
        sizes = self._columns[columns.TARGET_BYTES]
        self._calls = [
            call
            for codec in (Codec.ZSTD, Codec.LZ4, Codec.DEFLATE)
            for call in columns.plan_calls(
                codec, range(starts[codec], starts[codec + 1]), sizes, room.scratch_bytes
            )
        ]

    def upload(self, after: list[Event]) -> None:
        copy = self._queues.copy
        with self._queues.context:
            for event in after:
                copy.wait(event.handle)
            start = copy.record()
            copy.upload(self._input, self._wave.address, self._input_bytes)
            self._uploaded = copy.record()
        self._time("input_transfer", start, self._uploaded, self._input_bytes, self._input_bytes)

    def decode(self) -> None:
        queues, wave = self._queues, self._wave
        compute = queues.compute
        with queues.context:
            compute.wait(self._uploaded.handle)
            for offset, decoded in wave.host_decoded:
                target = self._host_decoded + offset
                compute.upload(target, decoded.ctypes.data, decoded.nbytes, pinned=False)
            wave.host_decoded.clear()
            if len(wave.work.streams):
                self._decode_streams()

    def _decode_streams(self) -> None:
        queues, wave = self._queues, self._wave
        compute, streams = queues.compute, wave.work.streams
        addresses = [self._on_device(column) for column in self._columns]
        table = nvcomp.Columns(*addresses[: columns.STREAM_OF_ROW])
        scratch = queues.arena_address + self.room.scratch
        start = compute.record()
        for codec, rows, nbytes in self._calls:
            rest = table.from_row(rows.start)
            nvcomp.decompress(codec, rest, len(rows), scratch, nbytes, compute.handle)
        decoded = compute.record()
        verdict = self._on_device(self._verdict)
        compute.launch(
            queues.kernels.check_streams,
            (len(streams), 1),
            _CHECK_THREADS,
            self._on_device(streams),
            addresses[columns.STREAM_OF_ROW],
            table.actual_bytes,
            table.statuses,
            self._input,
            self._decoded,
            verdict,
        )
        compute.download(self._verdict.ctypes.data, verdict, 8)
        self._time("decode", start, decoded, wave.fetched_bytes, wave.decoded_bytes)
        self._time("post_decode", decoded, compute.record(), wave.decoded_bytes, wave.decoded_bytes)
        if queues.last_decoded:
            self._time("decode_gap", queues.last_decoded, start, 0, 0)
        queues.last_decoded = decoded

    def assemble(self, sources: range, slot: Slot) -> Outcome:
        assert isinstance(slot, CudaSlot)
        queues, work = self._queues, self._wave.work
        compute, parts = queues.compute, work.placements_of(sources)
        tiles = -(-int(parts["size"].max()) // _TILE)
        grid = len(parts), max(1, min(tiles, _MAX_BLOCKS // len(parts), _MAX_GRID_ROWS))
        tables = map(self._on_device, (parts, work.axes, work.sources, work.blocks))
        spaces = self._input, self._decoded, self._host_decoded
        with queues.context:
            unread = slot.fence.record()
            compute.wait(unread.handle)
            start = compute.record()
            compute.launch(
                queues.kernels.assemble, grid, _ASSEMBLE_THREADS, *tables, *spaces, slot.address
            )
            end = compute.record()
        if sources.stop == len(work.sources):
            self.ended = end
            self.queued.set()
        times, self._times = self._times, []

        def outcome() -> tuple[int, Fault] | None:
            with queues.context:
                end.synchronize()
                written = output_bytes(parts)
                for name, first, last, *sizes in *times, ("assemble", start, end, written, written):
                    queues.recorder.stage(name, last.seconds_since(first), *sizes)
            chunk, fault = divmod(int(self._verdict[0]), 256)
            return (chunk, Fault(fault)) if chunk < sources.stop else None

        return outcome

    def _time(self, stage: str, start: Event, end: Event, taken: int, given: int) -> None:
        self._times.append((stage, start, end, taken, given))

    def _on_device(self, table: NDArray[Any]) -> int:
        return self._input + table.ctypes.data - self._wave.address
