"""The table of the resampling pass, which turns boxes in a device's scratch into a batch.

A row maps a 3-D part of one output to one box. Axis 2 is the innermost, and a box has no gaps.
"""

from __future__ import annotations

from damacy.agent.arrays import record

# Places are fixed-point numbers, so that all devices choose the same voxels. They are rounded to
# WEIGHT_BITS: what misses a voxel's centre by less lies on it, and takes nothing from a neighbour.
PLACE_BITS, WEIGHT_BITS = 32, 20

# Output voxel j lies at `start + matrix @ j` in its box, and is kept within that. With `linear`,
# a box holds integers of up to 16 bits, float32 or float64, and a result of NaN becomes
# `substitute`, unless it took from a NaN with its sign bit set, which is a pad.
# Else the voxel at the floor of the place is copied, bit for bit.
RESAMPLING = record(
    "source",  # of the box, in the scratch
    "target",  # of the first output voxel, in the slot
    "source_dtype",
    "dtype",
    "linear",
    "substitute",  # bits of an output voxel
    *("size0", "size1", "size2"),  # of the box
    *("extent0", "extent1", "extent2"),  # of the output
    *("stride0", "stride1", "stride2"),  # likewise, in bytes
    *("start0", "start1", "start2"),
    *("m00", "m01", "m02", "m10", "m11", "m12", "m20", "m21", "m22"),
)


def table_bytes(rows: int) -> int:
    """The scratch starts with this much room, where a GPU keeps the table."""
    return -(-rows * RESAMPLING.itemsize // 256) * 256
