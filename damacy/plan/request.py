"""What the engine is asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from damacy.agent.arrays import Records
from damacy.plan.tables import Crops


@dataclass(frozen=True)
class BatchRequest:
    """A batch, as crops of the arrays at `uris`."""

    uris: Sequence[str]
    crops: Crops
    shape: tuple[int, ...]
    nbytes: int
    mixed_ranks: bool = False  # an array with fewer axes than the crops gets leading ones
    batches: int = 1  # more in a bundle
    alone: bool = False  # neither bundled nor cached, so only what its crops need can fail it
    uncached: bool = False  # takes nothing from the caches either
    packings: Mapping[str, str] | None = None  # by URI, the CF packing that the crops undo
    resampling: Records | None = None  # with this table, the crops go to the device's `box_scratch`
