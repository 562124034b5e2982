"""The CPU device. A chunk is decoded and assembled in one go, while it is in the cache."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from damacy.agent import Region
from damacy.agent.arrays import Records
from damacy.agent.memory import allocate_host
from damacy.agent.workers import Workers
from damacy.config import Config
from damacy.devices.budget import Budget
from damacy.devices.cpu.resample import resample_on
from damacy.devices.cpu.threads import ChunkJob, ChunkThreads
from damacy.devices.dlpack import CPU
from damacy.devices.interface import WAVES_AHEAD, Device, Mark, Outcome, Slot, StagedWave, WaveRun
from damacy.devices.numa import choose_cpus
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.stats import Recorder
from damacy.formats.limits import MAX_CHUNK_BYTES
from damacy.plan.decoding import Load, host_decoding
from damacy.plan.tables import Fault, Limits

_WAVES_IN_A_THIRD = 4
_WAVE_INPUT_BYTES = 64 << 20  # larger waves gain nothing here
_WAVE_DECODED_BYTES = 256 << 20
SMALL_CHUNK_BYTES = 4 << 20  # decoded; enough of these always fit the waves and the slots
_ANY_SIZE = 1 << 62
_PAGE = 4096


class CpuDevice(Device):
    """Decodes and assembles on the host's cores."""

    def __init__(self, config: Config, budget: Budget, recorder: Recorder) -> None:
        self.label, self.budget = "cpu", budget
        self.cpus = choose_cpus(config, None)
        self.recorder = recorder
        # A third of the working memory is for the read-ahead ring, and the rest for scratch.
        third = min(budget.wave_memory // 3, 2 * MAX_CHUNK_BYTES) // _PAGE * _PAGE
        self.threads = ChunkThreads("assemble", self.cpus, 2 * third)
        self._resamplers = Workers("resample", self.threads.count, self.cpus)
        if budget.cache_bytes:
            self.gpu_cache = allocate_host(budget.cache_bytes)
        self.slots = [HostSlot(budget.slot_bytes) for _ in range(budget.slots)]
        self.committed_bytes = 3 * third + budget.cache_bytes + budget.slots * budget.slot_bytes
        if budget.box_bytes:
            self.box_scratch = HostSlot(budget.box_bytes)
            self.committed_bytes += budget.box_bytes

        wave_bytes = min(third // _WAVES_IN_A_THIRD // _PAGE * _PAGE, _WAVE_INPUT_BYTES)
        self.limits = Limits(
            input_bytes=wave_bytes,
            work_bytes=min(third, _WAVE_DECODED_BYTES),
            chunks=config.max_chunks_per_wave or 1 << 20,
            lone_input_bytes=_ANY_SIZE,
            lone_decoded_bytes=third,
            lone_total_bytes=_ANY_SIZE,
            small_chunk_bytes=SMALL_CHUNK_BYTES,
        )
        choose = partial(_chunks_for_host, self.limits, self.threads.count)
        self.decoding = host_decoding()._replace(chunks_for_host=choose)

    def plan_run(self, wave: StagedWave) -> WaveRun:
        return _CpuRun(self, wave)

    def resample(self, table: Records, slot: Slot, assembled: Outcome) -> Outcome:
        assert self.box_scratch
        started = time.perf_counter()
        resample_on(self._resamplers, table, self.box_scratch, slot)
        self.recorder.stage("resample", time.perf_counter() - started)
        return assembled

    def stop(self) -> None:
        self.threads.stop()
        self._resamplers.stop()

    def close(self, deadline: float) -> None:
        self.threads.join(deadline)
        self._resamplers.join(deadline)


def _chunks_for_host(limits: Limits, cores: int, codec: int, load: Load, batches: int) -> int:
    """Leave large chunks to the host stage, unless enough are in flight to keep all cores busy.

    That stage needs neither a wave nor a slot, and so works further ahead. But it copies once more.
    """
    waves = max(load.stored_bytes / limits.input_bytes, load.decoded_bytes / limits.work_bytes)
    in_flight = WAVES_AHEAD * load.chunks / waves
    return 0 if load.chunks >= cores and in_flight >= 2 * cores else load.chunks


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

    def upload_ahead(self) -> None:
        """Do nothing: chunks are decoded where they lie."""

    def start(self, await_next_step: Callable[[], bool] | None) -> None:
        """Do nothing: decoding is part of `assemble`."""

    @traced("assemble")
    def assemble(self, number: int, slot: Slot) -> Outcome:
        device, wave = self._device, self._wave
        step = wave.steps[number]
        job = ChunkJob(
            wave.work,
            step.sources,
            step.output_bytes,
            (wave, slot),
            slot.address,
            splits_chunks=True,
        )
        running = device.threads.start(job)
        if slot is device.box_scratch:  # all batches share it, so their jobs must not overlap
            running.result()

        def outcome() -> tuple[int, Fault] | None:
            done, recorder = running.result(), device.recorder
            recorder.stage("assemble", done.seconds, done.decoded_bytes, step.output_bytes)
            if done.stored_bytes:
                recorder.stage("decode", done.seconds, done.stored_bytes, done.decoded_bytes)
            if number + 1 == len(wave.steps):
                wave.release()
            return done.damage

        return outcome
