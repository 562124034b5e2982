"""Joins and checks the crops of a request."""

from cython.cimports.damacy.agent.arrays import Ints, Ints2, Ints3, i64
from cython.cimports.damacy.plan.tables import SHAPE


def relocate(array: Ints, target: Ints, sizes: Ints, renumbered: Ints, stride: i64):
    """For the joined crops of a bundle. `sizes` has each batch's number of crops, then of URIs."""
    first_crop: i64 = 0
    first_uri: i64 = 0
    for batch in range(len(sizes) // 2):
        for crop in range(first_crop, first_crop + sizes[2 * batch]):
            array[crop] = renumbered[first_uri + array[crop]]
            target[crop] += batch * stride
        first_crop += sizes[2 * batch]
        first_uri += sizes[2 * batch + 1]


def first_lossy(array: Ints, outputs: Ints, sources: Ints, deliverable: Ints2):
    for crop in range(len(array)):
        if not deliverable[sources[array[crop]], outputs[crop]]:
            return crop
    return -1


def first_outside(array: Ints, start: Ints2, extent: Ints2, geometry: Ints3):
    for crop in range(len(array)):
        for axis in range(start.shape[1]):
            length = geometry[array[crop], SHAPE, axis]
            if not 0 <= start[crop, axis] <= length - extent[crop, axis]:
                return crop, axis
    return -1, -1
