"""How the host stage packs what crops need of a chunk.

The voxels of each placement lie side by side, in the chunk's own type, byte order and order of
axes. So packing only copies rows, and the device does the rest. A chunk whose placements would take
as much room as itself stays whole.
"""

from cython import address as ref
from cython import cfunc, declare, nogil, pointer, void
from cython.cimports.damacy.agent.arrays import i64, round_up
from cython.cimports.damacy.plan.tables import Axis, Placement

_PACKED_ALIGNMENT = declare(i64, 16)


@cfunc
@nogil
def packed_bytes(part: pointer[Placement], axes: pointer[Axis], itemsize: i64) -> i64:
    """An axis that only repeats a voxel takes no room."""
    nbytes: i64 = itemsize
    for i in range(part.first_axis, part.first_axis + part.n_axes):
        nbytes *= axes[i].extent if axes[i].source_stride else 1
    return round_up(nbytes, _PACKED_ALIGNMENT)


@cfunc
@nogil
def _packed_place(axes: pointer[Axis], count: i64, axis: i64, itemsize: i64) -> tuple[i64, i64]:
    """How many axes lie inside this one when packed, and its stride then."""
    inside: i64 = 0
    stride: i64 = itemsize
    own = axes[axis].source_stride
    for other in range(count):
        theirs = axes[other].source_stride
        if theirs and (theirs < own or (theirs == own and other < axis)):
            inside += 1
            stride *= axes[other].extent
    return inside, stride


@cfunc
@nogil
def read_packed(axes: pointer[Axis], planned: pointer[Axis], count: i64, itemsize: i64) -> void:
    """Make a copy of a placement's `planned` axes read its packed voxels."""
    for axis in range(count):
        if planned[axis].source_stride:
            axes[axis].source_stride = _packed_place(planned, count, axis, itemsize)[1]


@cfunc
@nogil
def write_packed(axes: pointer[Axis], planned: pointer[Axis], count: i64, itemsize: i64) -> i64:
    """Write the axes of the copy that packs a placement's voxels. Returns their number."""
    written: i64 = 0
    axes[0] = Axis(1, 0, 0)
    for axis in range(count):
        if planned[axis].source_stride:
            inside, stride = _packed_place(planned, count, axis, itemsize)
            axes[inside] = Axis(planned[axis].extent, planned[axis].source_stride, stride)
            written += 1
    kept: i64 = 1
    for axis in range(1, written):  # fold those that continue in the chunk too
        inner = ref(axes[kept - 1])
        if axes[axis].source_stride == inner.extent * inner.source_stride:
            inner.extent *= axes[axis].extent
        else:
            axes[kept] = axes[axis]
            kept += 1
    return kept
