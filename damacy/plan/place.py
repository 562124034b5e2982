"""Cuts crops along the chunk grid."""

from __future__ import annotations

import numpy as np

from damacy.agent.compiled import Ints, Ints2, Ints3, brief, compiled, helper, inlined, lean
from damacy.plan.tables import (
    ADJUSTMENT,
    AXIS,
    CHUNK,
    CHUNK_SHAPE,
    CHUNK_STRIDE,
    CHUNKS_PER_FILE,
    FILE_GRID,
    PLACEMENT,
    Axes,
    Chunks,
    Crops,
    Placement,
    Placements,
)

_INNER, _FILE, _ARRAY = range(3)  # rows of `keys`, the least significant first
_LARGEST_KEY = 2**63 - 1
_MORE_MISSING = len(ADJUSTMENT)  # the first such column of a crop's adjustment


@brief
def count_placements(crops: Crops, geometry: Ints3) -> float:
    """A float, since it is asked before anything has bounded it."""
    total = 0.0
    for crop in range(len(crops.array)):
        count = 1.0
        for axis in range(crops.start.shape[1]):
            start, size = crops.start[crop, axis], geometry[crops.array[crop], CHUNK_SHAPE, axis]
            spanned = (start + crops.extent[crop, axis] - 1) // size - start // size + 1
            # A long step passes over chunks.
            count *= min(spanned, crops.taken[crop, axis]) if len(crops.taken) else spanned
        total += count
    return total


@inlined
def _add_axis(axes: Axes, first: int, count: int, extent: int, source: int, target: int) -> int:
    """Fold the axis into the one inside it where both ends continue it. Returns the new count."""
    if count:
        inner = axes[first + count - 1]
        if (
            source == inner.extent * inner.source_stride
            and target == inner.extent * inner.target_stride
        ):
            inner.extent *= extent
            return count
    axis = axes[first + count]
    axis.extent, axis.source_stride, axis.target_stride = extent, source, target
    return count + 1


@inlined
def plain_placement(part: Placement) -> None:
    part.adjust = part.scale = part.offset = part.missing = part.substitute = 0
    part.n_more_missing = 0


@inlined
def _set_adjustment(part: Placement, axes: Axes, table: Ints2, crop: int) -> None:
    """Once the placement has its axes, since missing values go behind them."""
    plain_placement(part)
    if len(table):
        part.adjust, part.scale, part.offset = table[crop, 0], table[crop, 1], table[crop, 2]
        part.missing, part.substitute = table[crop, 3], table[crop, 4]
        for column in range(_MORE_MISSING, table.shape[1]):
            if not np.isnan(np.int64(table[crop, column]).view(np.float64)):
                axis = axes[part.first_axis + part.n_axes]
                axis.extent, axis.source_stride, axis.target_stride = 1, 0, table[crop, column]
                part.n_axes += 1
                part.n_more_missing += 1


@helper
def _cut_crops(
    crops: Crops, geometry: Ints3, placements: Placements, axes: Axes, keys: Ints2
) -> None:
    rank = crops.start.shape[1]
    stepped = len(crops.taken) > 0
    passed = np.zeros(rank, np.int64)  # of the crop's voxels, before the current chunk
    row = n_axes = 0
    for crop in range(len(crops.array)):
        array = crops.array[crop]
        more = True
        while more:
            part = placements[row]
            part.source, part.target, part.dtype = 0, crops.target[crop], crops.dtype[crop]
            part.size, part.first_axis, part.n_axes = 1, n_axes, 0
            part.absolute = 0
            inner = file = 0
            inner_stride = file_stride = 1
            more = False
            for axis in range(rank - 1, -1, -1):
                step = crops.step[crop, axis] if stepped else 1
                total = crops.taken[crop, axis] if stepped else crops.extent[crop, axis]
                done = passed[axis]
                at = crops.start[crop, axis] + done * step
                size = geometry[array, CHUNK_SHAPE, axis]
                per_file = geometry[array, CHUNKS_PER_FILE, axis]
                source, target = geometry[array, CHUNK_STRIDE, axis], crops.stride[crop, axis]
                chunk = at // size
                extent, room = total - done, (chunk + 1) * size - at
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
            _set_adjustment(part, axes, crops.adjustment, crop)
            keys[_INNER, row], keys[_FILE, row], keys[_ARRAY, row] = inner, file, array
            n_axes += part.n_axes
            row += 1


@lean
def _group(keys: Ints2, order: Ints, chunks: Chunks, files: Ints2) -> tuple[int, int]:
    n_chunks = n_files = 0
    for row in range(len(order)):
        key = order[row]
        inner, file, array = keys[_INNER, key], keys[_FILE, key], keys[_ARRAY, key]
        new_file = row == 0 or files[n_files - 1, 0] != array or files[n_files - 1, 1] != file
        if new_file:
            files[n_files, 0], files[n_files, 1] = array, file
            n_files += 1
        if new_file or chunks[n_chunks - 1].inner != inner:
            chunk = chunks[n_chunks]
            chunk.array, chunk.file, chunk.inner = array, n_files - 1, inner
            chunk.first_placement = row
            n_chunks += 1
        chunks[n_chunks - 1].n_placements += 1
    return n_chunks, n_files


@inlined
def _largest(values: Ints) -> int:
    """Loading code that uses `ndarray.max` would import SciPy."""
    largest = 0
    for value in values:
        largest = max(largest, value)
    return largest


@inlined
def _sorted_order(keys: Ints2) -> Ints:
    """In one pass, unless the keys are too large to share a number."""
    order, joined = np.arange(keys.shape[1]), np.zeros(keys.shape[1], np.int64)
    weight = 1
    for key in range(len(keys)):
        size = _largest(keys[key]) + 1
        if size > _LARGEST_KEY // weight:
            order = order[np.argsort(joined, kind="mergesort")]
            joined, weight = np.zeros_like(joined), 1
        for row in range(len(order)):
            joined[row] += weight * keys[key, order[row]]
        weight *= size
    return order[np.argsort(joined, kind="mergesort")]


@compiled
def place(crops: Crops, geometry: Ints3, count: int) -> tuple[Ints2, Chunks, Placements, Axes]:
    """The files, as rows of (array, number in its grid); the chunks; and their placements."""
    taken = crops.taken if len(crops.taken) else crops.extent
    long_axes = 0
    for axis in range(taken.shape[1]):
        long_axes += _largest(taken[:, axis]) > 1
    most_axes = max(1, long_axes) + max(0, crops.adjustment.shape[1] - _MORE_MISSING)
    parts, axes = np.empty(count, PLACEMENT), np.empty(count * most_axes, AXIS)
    keys = np.empty((3, count), np.int64)
    _cut_crops(crops, geometry, parts, axes, keys)
    order, by_chunk = _sorted_order(keys), np.empty(count, PLACEMENT)
    for row in range(count):
        by_chunk[row] = parts[order[row]]
    chunks, files = np.zeros(count, CHUNK), np.empty((count, 2), np.int64)
    n_chunks, n_files = _group(keys, order, chunks, files)
    return files[:n_files], chunks[:n_chunks], by_chunk, axes
