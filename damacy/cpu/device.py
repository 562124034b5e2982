"""The CPU device. A chunk is decoded and assembled in one go, while it is in the cache."""

from __future__ import annotations

import time
from collections.abc import Iterable

import numpy as np

from damacy.agent.memory import allocate_host
from damacy.agent.workers import Workers, usable_cores
from damacy.budget import Budget
from damacy.codec_library import codec_library
from damacy.config import Config
from damacy.cpu.assemble import Addresses, assemble_chunks
from damacy.device import Device, Mark, Outcome, Run, Slot, StagedWave
from damacy.dlpack import CPU
from damacy.formats.limits import MAX_CHUNK_BYTES
from damacy.numa import choose_cpus
from damacy.plan.tables import Codec, Fault, Limits, Space, output_bytes
from damacy.stats import Recorder

_STAGING_WAVES = 4
_WAVE_INPUT_BYTES = 64 << 20  # larger waves gain nothing here
_WAVE_DECODED_BYTES = 256 << 20
_BYTES_PER_THREAD = 1 << 20  # less work than this is not worth waking another thread
_PAGE = 4096


def cpu_codecs() -> int:
    library = codec_library()
    has_zstd, has_lz4 = bool(library.zstd_decompress), bool(library.lz4_decompress)
    return 1 << Codec.COPY | has_zstd << Codec.ZSTD | has_lz4 << Codec.LZ4


class CpuDevice(Device):
    def __init__(self, config: Config, budget: Budget, recorder: Recorder) -> None:
        self.label = "cpu"
        self.cpus = choose_cpus(config, None)
        self.recorder = recorder
        self.workers = Workers("assemble", len(self.cpus) or usable_cores(), self.cpus)

        # A chunk may need its stored size in staging, and twice its decoded size in scratch.
        third = min(budget.wave_memory // 3, 2 * MAX_CHUNK_BYTES) // _PAGE * _PAGE
        self.staging, self.scratch = allocate_host(third), allocate_host(2 * third)
        self.regions = [self.staging]
        self.slots = [HostSlot(budget.slot_bytes) for _ in range(budget.slots)]
        self.committed_bytes = 3 * third + budget.slots * budget.slot_bytes

        self.staging_waves = config.host_buffer_waves or _STAGING_WAVES
        wave_bytes = min(third // self.staging_waves // _PAGE * _PAGE, _WAVE_INPUT_BYTES)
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

    def upload(self, wave: StagedWave) -> Run:
        return _CpuRun(self, wave)

    def stop(self) -> None:
        self.workers.stop()

    def close(self, deadline: float) -> None:
        self.workers.join(deadline)


class HostSlot(Slot):
    def __init__(self, nbytes: int) -> None:
        self._memory = allocate_host(nbytes)
        self.address = self._memory.address
        self.ready_stream = 0
        self.dlpack_device = (CPU, 0)

    def wait_for(self, mark: Mark) -> None:
        synchronize = getattr(mark.owner, "synchronize", None)
        if synchronize is None:
            raise TypeError("a batch in host memory takes an event or stream object, not a handle")
        synchronize()

    def wait_for_readers(self, streams: Iterable[int]) -> None:
        """Readers of host memory are done when they drop it."""


class _CpuRun(Run):
    def __init__(self, device: CpuDevice, wave: StagedWave) -> None:
        self._device = device
        self._wave = wave

    def decode(self) -> None:
        """Decoding is part of `assemble`."""

    def assemble(self, sources: range, slot: Slot) -> Outcome:
        started = time.perf_counter()
        device, work = self._device, self._wave.work
        chunks = work.sources[sources.start : sources.stop]
        first, last = chunks[0], chunks[-1]
        parts = work.placements_of(sources)
        streams = work.streams[first["first_stream"] : last["first_stream"] + last["n_streams"]]
        decoded_bytes, written = int(chunks["decoded_bytes"].sum()), output_bytes(parts)

        share = 2 * max(-(-int(chunks["decoded_bytes"].max()) // 64) * 64, 64)
        threads = min(
            device.workers.count,
            len(chunks),
            device.scratch.nbytes // share,
            (decoded_bytes + written) // _BYTES_PER_THREAD + 1,
        )
        cursor = np.array([sources.start], np.int64)
        addresses = Addresses(
            self._wave.address, self._host_space(sources), slot.address, cursor.ctypes.data
        )

        def run(thread: int) -> tuple[int, int]:
            # Holds all that the addresses point into, should the pipeline close meanwhile.
            _ = self, slot, cursor
            scratch = device.scratch.address + thread * share
            return assemble_chunks(work, sources.stop, addresses, scratch, codec_library())

        jobs = [device.workers.submit(run, thread) for thread in range(threads)]
        faults = [(row, Fault(fault)) for row, fault in (job.result() for job in jobs) if fault]

        seconds = time.perf_counter() - started
        device.recorder.stage("assemble", seconds, decoded_bytes, written)
        if len(streams):
            stored = int(streams["source_bytes"].sum())
            device.recorder.stage("decode", seconds, stored, decoded_bytes)
        return lambda: min(faults, default=None)

    def _host_space(self, sources: range) -> int:
        """A segment's host-decoded chunks lie in one buffer."""
        work = self._wave.work
        chunks = work.sources[sources.start : sources.stop]
        on_host = chunks["block_base"][chunks["space"] == Space.HOST_DECODED]
        if not len(on_host):
            return 0
        start = int(work.blocks[on_host[0]])
        return dict(self._wave.host_decoded)[start].ctypes.data - start
