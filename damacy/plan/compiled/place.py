"""Cuts crops along the chunk grid."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cast, cfunc, declare, double, nogil, pointer, sizeof, void
from cython.cimports.damacy.agent.arrays import (
    Ints,
    Ints2,
    Ints3,
    double_of,
    first_row,
    i64,
    new_ints,
)
from cython.cimports.damacy.plan.tables import (
    CHUNK_SHAPE,
    CHUNK_STRIDE,
    CHUNKS_PER_FILE,
    FILE_GRID,
    MORE_MISSING,
    Axis,
    Chunk,
    Placement,
)
from cython.cimports.libc.math import isnan
from cython.cimports.libc.stdint import INT64_MAX
from cython.cimports.libc.string import memset

from damacy.plan.tables import AXIS, CHUNK, PLACEMENT

if not cython.compiled:
    from .recycling import recycled
    from .sorting import Keyed, sort_by_key
    from .views import CropsView


_INNER = declare(i64, 0)  # rows of `keys`, the least significant first
_FILE = declare(i64, 1)
_ARRAY = declare(i64, 2)


def count_placements(table, geometry: Ints3):
    """A float, since it is asked before anything has bounded it."""
    crops = CropsView(table)
    total: double = 0
    for crop in range(len(crops.array)):
        count: double = 1
        for axis in range(crops.start.shape[1]):
            start, size = crops.start[crop, axis], geometry[crops.array[crop], CHUNK_SHAPE, axis]
            spanned = (start + crops.extent[crop, axis] - 1) // size - start // size + 1
            # A long step passes over chunks.
            count *= min(spanned, crops.taken[crop, axis]) if len(crops.taken) else spanned
        total += count
    return total


@cfunc
@nogil
def _add_axis(
    axes: pointer[Axis], first: i64, count: i64, extent: i64, source: i64, target: i64
) -> i64:
    """Fold the axis into the one inside it where both ends continue it. Returns the new count."""
    if count:
        inner = ref(axes[first + count - 1])
        if (
            source == inner.extent * inner.source_stride
            and target == inner.extent * inner.target_stride
        ):
            inner.extent *= extent
            return count
    axis = ref(axes[first + count])
    axis.extent, axis.source_stride, axis.target_stride = extent, source, target
    return count + 1


@cfunc
@nogil
def plain_placement(part: pointer[Placement]) -> void:
    part.adjust = part.scale = part.offset = part.missing = part.substitute = 0
    part.low = part.high = part.n_more_missing = 0


@cfunc
@nogil
def _set_adjustment(
    part: pointer[Placement], axes: pointer[Axis], crops: CropsView, crop: i64
) -> void:
    """Once the placement has its axes, since missing values go behind them."""
    plain_placement(part)
    if len(crops.adjustment):
        values = ref(crops.adjustment[crop, 0])
        part.adjust, part.scale, part.offset = values[0], values[1], values[2]
        part.missing, part.substitute = values[3], values[4]
        part.low, part.high = values[5], values[6]
        for column in range(MORE_MISSING, crops.adjustment.shape[1]):
            if not isnan(double_of(values[column])):
                axis = ref(axes[part.first_axis + part.n_axes])
                axis.extent, axis.source_stride, axis.target_stride = 1, 0, values[column]
                part.n_axes += 1
                part.n_more_missing += 1


@cfunc
@nogil
def _cut_crops(
    crops: CropsView,
    geometry: Ints3,
    placements: pointer[Placement],
    axes: pointer[Axis],
    keys: Ints2,
    passed: Ints,
) -> void:
    """`passed` counts on each axis the crop's voxels before the current chunk."""
    rank = crops.start.shape[1]
    stepped: bint = len(crops.taken) > 0
    row: i64 = 0
    n_axes: i64 = 0
    for crop in range(len(crops.array)):
        array = crops.array[crop]
        more: bint = True
        while more:
            part = ref(placements[row])
            part.source, part.target, part.dtype = 0, crops.target[crop], crops.dtype[crop]
            part.size, part.first_axis, part.n_axes = 1, n_axes, 0
            part.absolute = 0
            inner: i64 = 0
            file: i64 = 0
            inner_stride: i64 = 1
            file_stride: i64 = 1
            more = False
            for axis in range(rank - 1, -1, -1):
                step = crops.step[crop, axis] if stepped else 1
                total = crops.taken[crop, axis] if stepped else crops.extent[crop, axis]
                done: i64 = passed[axis]
                at = crops.start[crop, axis] + done * step
                size = geometry[array, CHUNK_SHAPE, axis]
                per_file = geometry[array, CHUNKS_PER_FILE, axis]
                source: i64 = geometry[array, CHUNK_STRIDE, axis]
                target = crops.stride[crop, axis]
                chunk = at // size
                extent: i64 = total - done
                room: i64 = (chunk + 1) * size - at
                if step:
                    extent = min(extent, room if step == 1 else (room + step - 1) // step)

                part.source += (at - chunk * size) * source
                part.target += done * target
                part.size *= extent
                if extent > 1:
                    source *= step
                    part.n_axes = _add_axis(axes, n_axes, part.n_axes, extent, source, target)
                inner += chunk % per_file * inner_stride
                file += chunk // per_file * file_stride
                inner_stride *= per_file
                file_stride *= geometry[array, FILE_GRID, axis]
                if not more:  # step to the next chunk, like an odometer
                    more = done + extent < total
                    passed[axis] = done + extent if more else 0
            if part.n_axes == 0:
                part.n_axes = _add_axis(axes, n_axes, 0, 1, 0, 0)
            _set_adjustment(part, axes, crops, crop)
            keys[_INNER, row], keys[_FILE, row], keys[_ARRAY, row] = inner, file, array
            n_axes += part.n_axes
            row += 1


@cfunc
@nogil
def _group(
    keys: Ints2, order: pointer[Keyed], chunks: pointer[Chunk], files: Ints2
) -> tuple[i64, i64]:
    n_chunks: i64 = 0
    n_files: i64 = 0
    for row in range(keys.shape[1]):
        key = order[row].row
        inner, file, array = keys[_INNER, key], keys[_FILE, key], keys[_ARRAY, key]
        new_file: bint = row == 0 or files[n_files - 1, 0] != array or files[n_files - 1, 1] != file
        if new_file:
            files[n_files, 0], files[n_files, 1] = array, file
            n_files += 1
        if new_file or chunks[n_chunks - 1].inner != inner:
            chunk = ref(chunks[n_chunks])
            memset(chunk, 0, sizeof(Chunk))
            chunk.array, chunk.file, chunk.inner = array, n_files - 1, inner
            chunk.first_placement = row
            n_chunks += 1
        chunks[n_chunks - 1].n_placements += 1
    return n_chunks, n_files


@cfunc
@nogil
def _sorted_order(keys: Ints2, room: pointer[Keyed]) -> pointer[Keyed]:
    """In one pass, unless the keys are too large to share a number."""
    count: i64 = keys.shape[1]
    for row in range(count):
        room[row] = Keyed(0, row)
    weight: i64 = 1
    for key in range(len(keys)):
        size: i64 = 1
        for row in range(count):
            size = max(size, keys[key, row] + 1)
        if size > INT64_MAX // weight:
            so_far = sort_by_key(room, count)
            for row in range(count):
                room[row] = Keyed(0, so_far[row].row)
            weight = 1
        for row in range(count):
            room[row].key += weight * keys[key, room[row].row]
        weight *= size
    return sort_by_key(room, count)


@cfunc
def _most_axes(crops: CropsView) -> i64:
    """That a placement may have."""
    taken: Ints2 = crops.taken if len(crops.taken) else crops.extent
    long_axes: i64 = 0
    for axis in range(taken.shape[1]):
        for crop in range(len(taken)):
            if taken[crop, axis] > 1:
                long_axes += 1
                break
    return max(1, long_axes) + max(0, crops.adjustment.shape[1] - MORE_MISSING)


def place(table, geometry: Ints3, count: i64):
    """The files, as rows of (array, number in its grid); the chunks; and their placements."""
    crops = CropsView(table)
    unsorted, placements = recycled(count, PLACEMENT), recycled(count, PLACEMENT)
    axis_table, chunk_table = recycled(count * _most_axes(crops), AXIS), recycled(count, CHUNK)
    parts = cast(pointer[Placement], first_row(unsorted, sizeof(Placement)))
    by_chunk = cast(pointer[Placement], first_row(placements, sizeof(Placement)))
    axes = cast(pointer[Axis], first_row(axis_table, sizeof(Axis)))
    chunks = cast(pointer[Chunk], first_row(chunk_table, sizeof(Chunk)))
    files: Ints2 = np.empty((count, 2), np.int64)
    keys: Ints2 = np.empty((3, count), np.int64)
    room: Ints2 = np.empty((2 * count, 2), np.int64)
    passed: Ints = new_ints(crops.start.shape[1])
    with nogil:
        _cut_crops(crops, geometry, parts, axes, keys, passed)
        order = _sorted_order(keys, cast(pointer[Keyed], ref(room[0, 0])))
        for row in range(count):
            by_chunk[row] = parts[order[row].row]
        n_chunks, n_files = _group(keys, order, chunks, files)
    return files.base[:n_files], chunk_table[:n_chunks], placements, axis_table
