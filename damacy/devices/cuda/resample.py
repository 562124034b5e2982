"""Queues the resampling pass. It shares a stream with assembly, so one scratch serves all slots."""

from __future__ import annotations

from damacy.agent.arrays import Records
from damacy.devices.cuda.run import Queues
from damacy.devices.cuda.slot import CudaSlot
from damacy.devices.interface import Outcome
from damacy.diagnostics.nvtx import traced
from damacy.plan.tables import Fault

_TILE = 4096  # voxels; as in resample.cu
_THREADS = 256
_MAX_BLOCKS, _MAX_GRID_ROWS = 1 << 18, 65535  # past these, a block takes several tiles


@traced("resample")
def queue_resampling(
    queues: Queues, table: Records, scratch: int, slot: CudaSlot, assembled: Outcome
) -> Outcome:
    compute = queues.compute
    tiles = -(-int((table["extent0"] * table["extent1"] * table["extent2"]).max()) // _TILE)
    grid = len(table), max(1, min(tiles, _MAX_BLOCKS // len(table), _MAX_GRID_ROWS))
    with queues.context.stage("resample"):
        compute.upload(scratch, table.ctypes.data, table.nbytes, pinned=False)
        slot.hold_back(compute)
        start = compute.record()
        compute.launch(queues.kernels.resample, grid, _THREADS, scratch, scratch, slot.address)
        end = compute.record()

    def outcome() -> tuple[int, Fault] | None:
        damage = assembled()
        with queues.context:
            end.synchronize()
            queues.recorder.stage("resample", end.seconds_since(start))
        return damage

    return outcome
