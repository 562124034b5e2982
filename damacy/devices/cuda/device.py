"""The CUDA device: its memory, and the order in which waves may use it."""

from __future__ import annotations

import contextlib
from functools import partial
from queue import SimpleQueue

from damacy.agent import MemoryKind, Region
from damacy.agent.arrays import Records
from damacy.agent.fair_share import core_share
from damacy.agent.memory import Pool, allocate_host, touch_pages
from damacy.agent.workers import join_threads, start_thread
from damacy.config import Config
from damacy.devices.budget import Budget
from damacy.devices.cuda import driver
from damacy.devices.cuda.context import architecture, pci_address
from damacy.devices.cuda.decoders import decoder_types
from damacy.devices.cuda.direct import GpuStaging
from damacy.devices.cuda.host_share import SMALL_STREAM_BYTES
from damacy.devices.cuda.kernels import Kernels
from damacy.devices.cuda.pinning import PinnedRegions
from damacy.devices.cuda.programs import compile_programs
from damacy.devices.cuda.readers import StreamReaders
from damacy.devices.cuda.resample import queue_resampling
from damacy.devices.cuda.run import CudaRun, Queues, input_bytes
from damacy.devices.cuda.sizing import size_waves, usable_bytes
from damacy.devices.cuda.slot import CudaSlot
from damacy.devices.interface import RING_WAVES, Device, Outcome, Slot, StagedWave, WaveRun
from damacy.devices.numa import choose_cpus, running_on
from damacy.diagnostics.stats import Recorder
from damacy.errors import NativeCudaError

_WAVES_IN_FLIGHT = 64  # between their upload and their verdict
_LONE_DIRECT_BYTES = 320 << 20  # holds a 256 MiB chunk that did not compress
_PAGE = 4096


class CudaDevice(Device):
    """Decodes and assembles on one GPU. Construct it with `context` current."""

    # Else the stages wait for a core behind the readers, and the GPU waits for the stages.
    niceness = 10

    def __init__(
        self, context: driver.Context, config: Config, budget: Budget, gds: bool, recorder: Recorder
    ) -> None:
        self.label, self.budget = context.index, budget
        self.cpus = choose_cpus(config, pci_address(context))
        waves = config.host_buffer_waves or RING_WAVES
        types = decoder_types(config.zstd_decoder)
        needed = [each for each in types.values() if not each.compiles_on_first_use]
        compile_programs(architecture(context), needed)
        kernels, decoders = Kernels(context), {codec: types[codec](context) for codec in types}
        sizing = size_waves(config, budget, decoders, waves if gds else 0, core_share(self.cpus))
        self._arena, self.limits, self.decoding = sizing

        self._memory = driver.DeviceMemory(context, self._arena.nbytes + budget.cache_bytes)
        if budget.cache_bytes:
            start = self._memory.address + self._arena.nbytes
            self.gpu_cache = Region(start, budget.cache_bytes, MemoryKind.GPU, self._memory)
        readers = StreamReaders(context)
        self.slots = [CudaSlot(context, readers, budget.slot_bytes) for _ in range(budget.slots)]
        self.committed_bytes = self._memory.nbytes + budget.slots * budget.slot_bytes
        if budget.box_bytes:
            self.box_scratch = CudaSlot(context, readers, budget.box_bytes)
            self.committed_bytes += budget.box_bytes
        self._pinned = PinnedRegions(context)
        verdicts = self.allocate_pinned(_WAVES_IN_FLIGHT * _PAGE)
        if gds:
            spare = (
                min(usable_bytes(budget) - self._arena.nbytes, _LONE_DIRECT_BYTES) // _PAGE * _PAGE
            )
            nbytes = max(waves * self.limits.input_bytes, spare)
            self.direct = GpuStaging(context, kernels, nbytes, self.allocate_pinned)
            self.committed_bytes += nbytes

        self._queues = Queues(
            context=context,
            kernels=kernels,
            decoders=decoders,
            safe_codecs=self.limits.safe_codecs,
            copy=driver.Stream(context, urgent=True),
            compute=driver.Stream(context),
            arena_address=self._memory.address,
            pinned=self._pinned,
            readers=readers,
            verdicts=Pool(verdicts, _WAVES_IN_FLIGHT),
            recorder=recorder,
        )
        uploads = self._queues.uploads
        self._recycler = start_thread("recycle", partial(_recycle, uploads), self.cpus)
        self._waves = 0

    def allocate_pinned(self, nbytes: int) -> Region:
        with running_on(self.cpus):  # pages lie where they are first touched
            region = allocate_host(-(-nbytes // _PAGE) * _PAGE)
            touch_pages(region)
            self.pin(region)
        return region

    def pin(self, region: Region) -> None:
        self._pinned.add(region)

    def plan_run(self, wave: StagedWave) -> WaveRun:
        scratch_bytes, longest = self._arena.min_scratch_bytes, wave.longest_stream
        for decoder in self._queues.decoders.values() if longest > SMALL_STREAM_BYTES else ():
            its_longest = min(longest, decoder.max_stream_bytes)
            scratch_bytes = max(scratch_bytes, decoder.scratch_bytes(1, its_longest, its_longest))
        sizes = input_bytes(wave), wave.decoded_bytes, scratch_bytes
        layout = self._arena.layout(self._waves, *sizes)
        self._waves += 1
        return CudaRun(self._queues, wave, layout)

    def resample(self, table: Records, slot: Slot, assembled: Outcome) -> Outcome:
        assert self.box_scratch and isinstance(slot, CudaSlot)
        return queue_resampling(self._queues, table, self.box_scratch.address, slot, assembled)

    def fatal_error(self, in_flight: range, suspect: bool) -> NativeCudaError | None:
        return self._queues.compute.fatal_error(in_flight, suspect)

    def stop(self) -> None:
        self._queues.uploads.put(None)
        self._queues.verdicts.close()

    def close(self, deadline: float) -> None:
        self.stop()
        join_threads([self._recycler], deadline)
        queues = self._queues
        with contextlib.suppress(NativeCudaError), queues.context:  # a dead context runs nothing
            queues.copy.synchronize()
            queues.compute.synchronize()
        while not queues.uploads.empty():  # they refer to the queues
            queues.uploads.get()
        self.slots.clear()
        self.box_scratch = None
        self.direct = None  # freed when the last read into it has ended
        self._pinned.clear()
        self._memory.free()
        queues.kernels.unload()
        for decoder in queues.decoders.values():
            decoder.unload()


def _recycle(uploads: SimpleQueue[CudaRun | None]) -> None:
    """Give each wave's host memory back once it is uploaded, while the wave is still decoded."""
    with contextlib.suppress(NativeCudaError):  # the stage that waits for the wave reports it
        while run := uploads.get():
            run.release_host_memory()
