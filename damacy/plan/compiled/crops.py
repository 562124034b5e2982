"""Reads, joins and checks the crops of a request."""

from cython import cfunc, exceptval
from cython.cimports.damacy.agent.arrays import Ints, Ints2, Ints3, i64
from cython.cimports.damacy.plan.tables import SHAPE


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
