"""Makes and reads the user's Samples: the only work that there is for each of them."""

from cython import bint, cclass, cfunc, exceptval
from cython.cimports.cpython.object import PyObject_GenericSetAttr
from cython.cimports.damacy.agent.arrays import Ints, Ints2, i64


@cfunc
def _are_pairs(box: tuple) -> bint:
    for interval in box:
        if type(interval) is not tuple or len(interval) != 2:
            return False
        start, stop = interval
        if type(start) is not int or type(stop) is not int:
            return False
    return True


@cclass
class SampleBase:
    """SampleBase(uri, aabb)\n--\n\nSets these two, through `_normalized` unless they are plain."""

    def __init__(self, uri, aabb):
        if type(aabb) is list:
            aabb = tuple(aabb)
        if type(uri) is not str or type(aabb) is not tuple or not _are_pairs(aabb):
            uri, aabb = self._normalized(uri, aabb)
        PyObject_GenericSetAttr(self, "uri", uri)  # a Sample is frozen
        PyObject_GenericSetAttr(self, "aabb", aabb)


@cfunc
@exceptval(-1)
def _read_start(box: tuple, extent: Ints, starts: Ints2, row: i64) -> i64:
    """0 unless the box has this extent, and its numbers fit an i64."""
    if len(box) != len(extent):
        return 0
    for axis in range(len(extent)):
        interval: tuple = box[axis]
        try:
            start: i64 = interval[0]
            stop: i64 = interval[1]
        except OverflowError:
            return 0
        if not 0 <= start <= stop or stop - start != extent[axis]:
            return 0
        starts[row, axis] = start
    return 1


def pull_samples(samples, kind, extent: Ints, starts: Ints2, arrays: list, numbers: dict):
    """Fill the rows of `starts`. Returns a list with the first that is unusual, or else [].

    `arrays` gets the number of each one's URI, and `numbers` the URIs that are new.
    """
    while len(arrays) < len(starts):
        try:
            sample = next(samples)  # `for` would call `__iter__`, which may start it again
        except StopIteration:
            break
        if type(sample) is not kind or not _read_start(sample.aabb, extent, starts, len(arrays)):
            return [sample]
        uri = sample.uri
        number = numbers.get(uri)
        if number is None:
            number = numbers[uri] = len(numbers)
        arrays.append(number)
    return []
