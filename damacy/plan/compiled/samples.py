"""Makes and reads the user's Samples: the only work that there is for each of them.

Tuples are read through the C API, since Cython's indexing counts references and takes far longer.
"""

from cython import address as ref
from cython import bint, cast, cclass, cfunc, declare, pointer
from cython.cimports.cpython.object import PyObject, PyObject_GenericSetAttr
from cython.cimports.damacy.agent.arrays import Ints, Ints2, i32, i64
from cython.cimports.damacy.agent.objects import (
    PyLong_AsLongLongAndOverflow,
    PyLong_CheckExact,
    PyTuple_CheckExact,
    PyTuple_GetItem,
    PyTuple_Size,
)


@cfunc
def _are_pairs(box: pointer[PyObject]) -> bint:
    """Whether it is a tuple of pairs of plain integers."""
    if not PyTuple_CheckExact(box):
        return False
    for axis in range(PyTuple_Size(box)):
        pair = PyTuple_GetItem(box, axis)
        if not PyTuple_CheckExact(pair) or PyTuple_Size(pair) != 2:
            return False
        start, stop = PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1)
        if not (PyLong_CheckExact(start) and PyLong_CheckExact(stop)):
            return False
    return True


@cclass
class SampleBase:
    """SampleBase(uri, aabb)\n--\n\nSets these two, through `_normalized` unless they are plain."""

    def __init__(self, uri, aabb):
        if type(aabb) is list:
            aabb = tuple(cast(list, aabb))
        if type(uri) is not str or not _are_pairs(cast(pointer[PyObject], aabb)):
            uri, aabb = self._normalized(uri, aabb)
        PyObject_GenericSetAttr(self, "uri", uri)  # a Sample is frozen
        PyObject_GenericSetAttr(self, "aabb", aabb)


@cfunc
def _read_start(aabb, rank: i64, extent: pointer[i64], start: pointer[i64]) -> bint:
    """False unless the box has this extent, and its numbers fit an i64."""
    box, overflow = cast(pointer[PyObject], aabb), declare(i32, 0)
    if not _are_pairs(box) or PyTuple_Size(box) != rank:
        return False
    for axis in range(rank):
        pair = PyTuple_GetItem(box, axis)
        # One that overflows comes as -1.
        start[axis] = PyLong_AsLongLongAndOverflow(PyTuple_GetItem(pair, 0), ref(overflow))
        stop = PyLong_AsLongLongAndOverflow(PyTuple_GetItem(pair, 1), ref(overflow))
        if not 0 <= start[axis] <= stop or stop - start[axis] != extent[axis]:
            return False
    return True


def pull_samples(samples, kind, extent: Ints, starts: Ints2, arrays: list, numbers: dict):
    """Fill the rows of `starts`. Returns a list with the first that is unusual, or else [].

    `arrays` gets the number of each one's URI, and `numbers` the URIs that are new.
    """
    rank: i64 = extent.shape[0]
    for row in range(len(arrays), starts.shape[0]):
        try:
            sample = next(samples)  # `for` would call `__iter__`, which may start it again
        except StopIteration:
            break
        start = ref(starts[row, 0])
        if type(sample) is not kind or not _read_start(sample.aabb, rank, ref(extent[0]), start):
            return [sample]
        uri = sample.uri
        number = numbers.get(uri)
        if number is None:
            number = numbers[uri] = len(numbers)
        arrays.append(number)
    return []
