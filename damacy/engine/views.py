"""Turns crops of views into a request for the stored arrays, which is all that the engine knows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from damacy.agent.arrays import Ints, ints
from damacy.engine.planner import MAX_PLACEMENTS
from damacy.errors import BudgetExceeded, InvalidArgument
from damacy.plan.compiled import count_stored_crops, number_stored_arrays, stored_crops
from damacy.plan.subsets import Subset, subset_tables
from damacy.plan.tables import Crops


class ViewCrops:
    """Maps crops of `rank` axes. Each view is a stored array's URI and a subset of it."""

    def __init__(self, views: Sequence[tuple[str, Subset]], rank: int) -> None:
        self._views = views
        numbers: dict[str, int] = {}
        self._array_of = ints(numbers.setdefault(uri, len(numbers)) for uri, _ in views)
        self._uris, self._local = list(numbers), np.full(len(numbers), -1)
        self._tables = subset_tables([subset for _, subset in views], rank)

    def stored(self, views: Ints, crops: Crops) -> tuple[list[str], Crops]:
        """Give the URIs, each once, and the crops of them. `crops.array` counts in `views`."""
        count, outside = count_stored_crops(crops, views, self._tables)
        if outside >= 0:
            uri, subset = self._views[views[crops.array[outside]]]
            corner = zip(crops.start[outside].tolist(), crops.extent[outside].tolist(), strict=True)
            raise InvalidArgument(
                f"the box {[(start, start + extent) for start, extent in corner]} lies outside"
                f" {'' if subset.is_whole else 'the view of '}{uri}, of shape"
                f" {tuple(len(axis.indices) for axis in subset.axes)}; keep boxes within it"
            )
        if count > MAX_PLACEMENTS:
            raise BudgetExceeded(
                f"the index lists of views cut one batch into more than {MAX_PLACEMENTS} pieces;"
                " use smaller batches, or slices in place of lists"
            )
        arrays, numbers = number_stored_arrays(views, self._array_of, self._local)
        uris = list(map(self._uris.__getitem__, arrays.tolist()))
        return uris, stored_crops(crops, views, self._tables, numbers, int(count))
