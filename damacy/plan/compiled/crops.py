"""Reads, joins and checks the crops of a request."""

from cython import cast, cfunc, declare, pointer
from cython.cimports.damacy.agent.arrays import Ints, Ints2, Ints3, byte_at, i32, i64, u8, uint32_at
from cython.cimports.damacy.plan.tables import SHAPE

# In version 2 of marshal's format, a list, a tuple and a small int each start with a tag and a
# 32-bit number: the length, or the value.
_ITEM_BYTES = declare(i64, 5)
_TUPLE = declare(i64, ord("("))
_INT = declare(i64, ord("i"))


@cfunc
def _number(item: i64) -> i64:
    return cast(i32, uint32_at(item + 1))


def read_starts(boxes: bytes, extent: Ints, starts: Ints2, first: i64, count: i64):
    """From a marshalled list. False unless all its boxes have this extent, and small numbers."""
    rank: i64 = len(extent)
    if len(boxes) != _ITEM_BYTES * (1 + count * (1 + 3 * rank)):
        return False
    text: pointer[u8] = boxes
    at: i64 = cast(i64, text) + _ITEM_BYTES
    for row in range(first, first + count):
        if byte_at(at) != _TUPLE or _number(at) != rank:
            return False
        at += _ITEM_BYTES
        for axis in range(rank):
            start, stop = at + _ITEM_BYTES, at + 2 * _ITEM_BYTES
            if byte_at(at) != _TUPLE or byte_at(start) != _INT or byte_at(stop) != _INT:
                return False
            starts[row, axis] = _number(start)
            if _number(stop) - starts[row, axis] != extent[axis]:
                return False
            at += 3 * _ITEM_BYTES
    return True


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
