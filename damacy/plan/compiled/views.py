"""The tuples of tables in tables.py, as code without the GIL sees them.

Each checks the types of its arrays, and points into them. So it must not outlive them.
"""

from cython import address as ref
from cython import cclass, final, pointer
from cython.cimports.damacy.agent.arrays import Ints, Ints2, i64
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

    def __init__(
        self,
        arrays: Array[::1],
        chunks: Chunk[::1],
        ranges: Range[::1],
        placements: Placement[::1],
        axes: Axis[::1],
    ):
        self.arrays, self.chunks, self.ranges = ref(arrays[0]), ref(chunks[0]), ref(ranges[0])
        self.placements, self.axes = ref(placements[0]), ref(axes[0])
        self.n_arrays, self.n_chunks, self.n_ranges = len(arrays), len(chunks), len(ranges)
