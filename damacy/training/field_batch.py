"""What a Loader yields."""

from __future__ import annotations

import copy
from collections import UserDict
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from damacy.errors import DamacyError


class Skipped(NamedTuple):
    """A sample that could not be read. The batch's `row` holds another."""

    row: int
    source: int
    origin: tuple[int, ...]
    error: DamacyError


class FieldBatch(UserDict[str, Any]):
    """A tensor for each field. The attributes say, row by row, where the samples came from.

    Not a dict, since DistributedDataParallel rebuilds those on a GPU, without their attributes.
    """

    index: NDArray[np.int64]  # in the epoch
    source: NDArray[np.int64]
    origin: NDArray[np.int64]
    flips: NDArray[np.bool_]
    turns: NDArray[np.int64]
    skipped: tuple[Skipped, ...]

    def to(self, *arguments: Any, **options: Any) -> Self:
        """`Tensor.to` on each field. Lightning moves a batch with this, and keeps its origins."""
        if not all(hasattr(tensor, "to") for tensor in self.values()):
            raise TypeError('only torch tensors can be moved; give the Loader output="torch"')
        moved = copy.copy(self)
        moved.update({name: tensor.to(*arguments, **options) for name, tensor in self.items()})
        return moved
