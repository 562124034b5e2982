"""The tables from which compiled/expand.py makes a batch's crops out of its samples' boxes.

A box is a regular grid of one array's voxels, relative to a sample's origin. Where it passes the
array's edge it is cut into pieces, each of which is a crop within the array.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent.arrays import Ints, Ints2, Records, record


class Pad(IntEnum):
    NONE = 0
    CONSTANT = 1
    EDGE = 2
    REFLECT = 3
    WRAP = 4


BOX = record(
    "member",  # which of the source's arrays
    "field",
    "target",  # within one sample of the field, before the axes' positions
    "dtype",
    "adjust",
    "column",  # of `mean`, `std` and `clip`
    "column_side",  # this side's index in the array adds to `column`; or -1
    "scale",
    "offset",
    "substitute",  # bits of an output voxel
    "constant",
    floats=("scale", "offset"),
)
# A box has one of these for each axis of the frame, in the order of its array's axes.
SIDE = record(
    "axis",  # of the frame
    "follows",  # whether `first` counts from the origin
    "first",
    "step",
    "voxels",
    "length",  # of the array
    "pad",
    "position",  # of the first voxel in the output
    "extent",  # of the output
    "stride",
    "turned_stride",  # with the two axes of a quarter turn exchanged
)

Floats2 = NDArray[np.float64]


class Tables(NamedTuple):
    boxes: Records
    sides: Records
    missing: Floats2  # the missing values of each box, filled up with NaN; one column or more
    box_range: Ints2  # of each source
    array_of: Ints2  # by source and member, as a number among all arrays
    mean: Floats2  # by source and column
    std: Floats2
    low: Floats2  # the two ends of `clip`
    high: Floats2
    field_start: Ints  # in the batch
    sample_bytes: Ints  # of each field
