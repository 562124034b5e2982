"""The tuples of tables in tables.py, as code without the GIL sees them.

Each checks the types of its arrays, and points into them. So it must not outlive them.
"""

from cython import cast, cclass, final, pointer, sizeof
from cython.cimports.damacy.agent.arrays import Ints, Ints2, first_row, i64
from cython.cimports.damacy.plan.tables import Array, Axis, Chunk, Placement, Range


@final
@cclass
class CropsView:
    array: Ints
    start: Ints2
    extent: Ints2
    target: Ints
    stride: Ints2
    dtype: Ints
    taken: Ints2
    step: Ints2
    adjustment: Ints2

    def __init__(self, crops):
        self.array, self.start, self.extent, self.target, self.stride, self.dtype = crops[:6]
        self.taken, self.step, self.adjustment = crops[6:]


@final
@cclass
class PlanView:
    arrays: pointer[Array]
    chunks: pointer[Chunk]
    ranges: pointer[Range]
    placements: pointer[Placement]
    axes: pointer[Axis]
    n_arrays: i64
    n_chunks: i64
    n_ranges: i64

    def __init__(self, arrays, chunks, ranges, placements, axes):
        self.arrays = cast(pointer[Array], first_row(arrays, sizeof(Array)))
        self.chunks = cast(pointer[Chunk], first_row(chunks, sizeof(Chunk)))
        self.ranges = cast(pointer[Range], first_row(ranges, sizeof(Range)))
        self.placements = cast(pointer[Placement], first_row(placements, sizeof(Placement)))
        self.axes = cast(pointer[Axis], first_row(axes, sizeof(Axis)))
        self.n_arrays, self.n_chunks, self.n_ranges = len(arrays), len(chunks), len(ranges)
