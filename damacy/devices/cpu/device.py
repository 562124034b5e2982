"""The CPU device. A chunk is decoded and assembled in one go, while it is in the cache."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from damacy.agent import Region
from damacy.agent.fair_share import core_share
from damacy.agent.memory import Pool, allocate_host
from damacy.agent.workers import Workers
from damacy.config import Config
from damacy.devices.budget import Budget
from damacy.devices.cpu import compiled
from damacy.devices.dlpack import CPU
from damacy.devices.interface import Device, Mark, Outcome, Slot, StagedWave, WaveRun
from damacy.devices.numa import choose_cpus
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.stats import Recorder
from damacy.formats.codec_library import codec_library
from damacy.formats.limits import MAX_CHUNK_BYTES
from damacy.plan.tables import Codec, Fault, Limits, Space

if not TYPE_CHECKING and compiled.processor_has_avx2():
    from damacy.devices.cpu import compiled_avx2 as compiled  # the same sources, with wider vectors

_WAVES_IN_A_THIRD = 4
_WAVE_INPUT_BYTES = 64 << 20  # larger waves gain nothing here
_WAVE_DECODED_BYTES = 256 << 20
_BYTES_PER_THREAD = 1 << 20  # less work than this is not worth waking another thread
_PAGE = 4096


class SegmentAddresses(NamedTuple):
    host_decoded: int
    slot: int
    cursor: int  # of the next chunk to take, shared by the threads


def cpu_codecs() -> int:
    library = codec_library()
    has_zstd, has_lz4 = bool(library.zstd_decompress), bool(library.lz4_decompress)
    return 1 << Codec.COPY | has_zstd << Codec.ZSTD | has_lz4 << Codec.LZ4


class CpuDevice(Device):
    """Decodes and assembles on the host's cores."""

    def __init__(self, config: Config, budget: Budget, recorder: Recorder) -> None:
        self.label, self.budget = "cpu", budget
        self.cpus = choose_cpus(config, None)
        self.recorder = recorder
        self.workers = Workers("assemble", core_share(self.cpus), self.cpus)

        # A chunk may need its stored size in the ring, and twice its decoded size in scratch.
        third = min(budget.wave_memory // 3, 2 * MAX_CHUNK_BYTES) // _PAGE * _PAGE
        self.scratch = Pool(allocate_host(2 * third), self.workers.count)
        if budget.cache_bytes:
            self.gpu_cache = allocate_host(budget.cache_bytes)
        self.slots = [HostSlot(budget.slot_bytes) for _ in range(budget.slots)]
        self.committed_bytes = 3 * third + budget.cache_bytes + budget.slots * budget.slot_bytes

        wave_bytes = min(third // _WAVES_IN_A_THIRD // _PAGE * _PAGE, _WAVE_INPUT_BYTES)
        self.limits = Limits(
            input_bytes=wave_bytes,
            work_bytes=min(third, _WAVE_DECODED_BYTES),
            chunks=config.max_chunks_per_wave or 1 << 20,
            lone_input_bytes=third,
            lone_decoded_bytes=third,
            lone_total_bytes=2 * third,
            codecs=cpu_codecs(),
            stream_bytes=MAX_CHUNK_BYTES,
            zstd_scratch_percent=0,
            zstd_scratch_per_stream=0,
        )

    def plan_run(self, wave: StagedWave) -> WaveRun:
        return _CpuRun(self, wave)

    def stop(self) -> None:
        self.workers.stop()
        self.scratch.close()

    def close(self, deadline: float) -> None:
        self.workers.join(deadline)


class HostSlot(Slot):
    """An output slot in host memory."""

    def __init__(self, nbytes: int) -> None:
        self._memory = allocate_host(nbytes)
        self.address = self._memory.address
        self.ready_stream = 0
        self.dlpack_device = (CPU, 0)

    def note_export(self, address: int, stream: int) -> None:
        """Do nothing: readers of host memory are done when they drop it."""

    def wait_for(self, address: int, mark: Mark) -> None:
        synchronize = getattr(mark.owner, "synchronize", None)
        if synchronize is None:
            raise TypeError("a batch in host memory takes an event or stream object, not a handle")
        synchronize()

    def copy(self, address: int, nbytes: int, to_host: bool) -> Region:
        start = address - self.address
        return Region.of(self._memory.bytes(start, start + nbytes).copy())


class _CpuRun(WaveRun):
    def __init__(self, device: CpuDevice, wave: StagedWave) -> None:
        self._device = device
        self._wave = wave

    def start(self) -> None:
        """Do nothing: decoding is part of `assemble`."""

    def assemble(self, number: int, slot: Slot) -> Outcome:
        device, wave = self._device, self._wave
        step, work = wave.steps[number], wave.work
        sources = step.sources
        stored, decoded, largest = compiled.decoded_sizes(
            work.sources, work.streams, sources.start, sources.stop
        )
        threads = min(
            device.workers.count,
            len(sources),
            (decoded + step.output_bytes) // _BYTES_PER_THREAD + 1,
        )
        cursor = np.array([sources.start], np.int64)
        host_space = self._host_space(sources) if wave.host_decoded else 0
        addresses = SegmentAddresses(host_space, slot.address, cursor.ctypes.data)

        @traced("assemble")
        def run() -> tuple[int, int, float]:
            # Holds all that the addresses point into, should the pipeline close meanwhile.
            _ = self, slot, cursor
            scratch = device.scratch.lease(2 * max(-(-largest // 64) * 64, 64))
            started = time.perf_counter()
            verdict = compiled.assemble_chunks(
                work, sources.stop, addresses, scratch.address, codec_library()
            )
            scratch.release()
            return *verdict, time.perf_counter() - started

        jobs = [device.workers.submit(run) for _ in range(threads)]

        def outcome() -> tuple[int, Fault] | None:
            results = [job.result() for job in jobs]
            seconds = max(seconds for _, _, seconds in results)
            device.recorder.stage("assemble", seconds, decoded, step.output_bytes)
            if stored:
                device.recorder.stage("decode", seconds, stored, decoded)
            if number + 1 == len(wave.steps):
                wave.release()
            return min(((row, Fault(fault)) for row, fault, _ in results if fault), default=None)

        return outcome

    def _host_space(self, sources: range) -> int:
        """A segment's host-decoded chunks lie in one buffer."""
        work = self._wave.work
        chunks = work.sources[sources.start : sources.stop]
        on_host = chunks["block_base"][chunks["space"] == Space.HOST_DECODED]
        if not len(on_host):
            return 0
        start = int(work.blocks[on_host[0]])
        return dict(self._wave.host_decoded)[start].ctypes.data - start
