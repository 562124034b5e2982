"""Spreads the resampling pass over the CPU device's threads."""

from __future__ import annotations

from damacy.agent.arrays import Records
from damacy.agent.workers import Workers
from damacy.devices.cpu.threads import compiled  # type: ignore[attr-defined]
from damacy.devices.interface import Slot

_VOXELS_PER_THREAD = 1 << 15  # fewer are not worth waking another thread


def resample_on(workers: Workers, table: Records, scratch: Slot, slot: Slot) -> None:
    """Return when it is done, and the scratch is free again."""
    voxels = int((table["extent0"] * table["extent1"] * table["extent2"]).sum())
    shares = min(workers.count, voxels // _VOXELS_PER_THREAD + 1)

    def run(share: int) -> None:  # it holds both slots, should the loader close meanwhile
        compiled.resample_share(table, scratch.address, slot.address, share, shares)

    for job in [workers.submit(run, share) for share in range(shares)]:
        job.result()
