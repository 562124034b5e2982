"""Reads a few samples into host memory, apart from the loader's own engine."""

from __future__ import annotations

import contextlib
from typing import Any

from numpy.typing import NDArray

from damacy.devices.dlpack import host_view
from damacy.dtype import NUMPY_DTYPES
from damacy.engine.whole_arrays import host_reader
from damacy.errors import DamacyError
from damacy.hierarchy.array import StorageOptions
from damacy.training.fields.drawn import Drawn
from damacy.training.fields.layout import BatchLayout


def read_samples(
    layout: BatchLayout, drawn: Drawn, options: StorageOptions
) -> list[dict[str, NDArray[Any]]]:
    """Each sample's fields, by name. `layout` is for batches of one."""
    samples = []
    with contextlib.closing(host_reader(layout.nbytes, options, layout.box_bytes(1))) as reader:
        for row in range(len(drawn.source)):
            reader.submit(layout.request(drawn.rows(row, row + 1)))
        for _ in drawn.source:
            if isinstance(slot := reader.take(), DamacyError):
                raise slot
            fields = {}
            for field in layout.outputs:
                address, dtype = slot.address + field.start, NUMPY_DTYPES[field.dtype]
                fields[field.name] = host_view(address, (1, *field.shape), dtype, slot)[0].copy()
            samples.append(fields)
            reader.slots.give_back(slot)
    return samples
