"""Plans for the cache of decoded chunks. A chunk enters it by one more placement, of all of it."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, declare
from cython.cimports.damacy.agent.arrays import Ints, Ints2, i64, new_table
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET
from cython.cimports.damacy.agent.cache import CLAIMED, HIT, ROOM
from cython.cimports.damacy.agent.chunks.pieces import PIECE_COLUMNS
from cython.cimports.damacy.plan.tables import Array, Axis, Chunk, Limits, Placement, Route

from damacy.plan.tables import AXIS, PLACEMENT

if not cython.compiled:
    from .place import plain_placement


_NEVER_FITS = declare(i64, 1 << 62)


def decoded_pieces(arrays: Array[::1], chunks: Chunk[::1], device_limits):
    """For `Cache.look_up`. A chunk that is plainly too large for the device is a MISS."""
    limits: Limits = device_limits._asdict()
    pieces: Ints2 = new_table(len(chunks), PIECE_COLUMNS)
    for row in range(len(chunks)):
        chunk = ref(chunks[row])
        pieces[row, BLOB], pieces[row, OFFSET] = chunk.file, chunk.offset
        pieces[row, LENGTH] = chunk.nbytes
        if chunk.nbytes < 0:
            continue
        array = ref(arrays[chunk.array])
        fits: bint = array.chunk_bytes < limits.lone_input_bytes  # by way of the host stage
        pieces[row, ROOM] = array.chunk_bytes if fits else _NEVER_FITS
    return pieces.base


def use_cache(
    arrays: Array[::1], chunks: Chunk[::1], placements: Placement[::1], axes: Axis[::1], found
):
    """Route the hits to the cache, and add the placements that fill what was claimed."""
    state: Ints = found.state
    address: Ints = found.address
    claimed: i64 = 0
    moved: i64 = 0
    for row in range(len(chunks)):
        chunk = ref(chunks[row])
        if state[row] == HIT:
            chunk.route = Route.CACHED
        elif state[row] == CLAIMED:
            claimed += 1
            moved += chunk.n_placements
    if not claimed:
        return placements.base, axes.base

    n_parts: i64 = len(placements)
    n_axes: i64 = len(axes)
    parts: Placement[::1] = np.empty(n_parts + moved + claimed, PLACEMENT)
    more_axes: Axis[::1] = np.empty(n_axes + claimed, AXIS)
    for row in range(n_parts):
        parts[row] = placements[row]
    for row in range(n_axes):
        more_axes[row] = axes[row]
    for row in range(len(chunks)):
        chunk = ref(chunks[row])
        if state[row] != CLAIMED:
            continue
        for i in range(chunk.n_placements):  # a chunk's placements lie together
            parts[n_parts + i] = placements[chunk.first_placement + i]
        array, axis = ref(arrays[chunk.array]), ref(more_axes[n_axes])
        whole = ref(parts[n_parts + chunk.n_placements])
        plain_placement(whole)
        whole.source, whole.target, whole.absolute = 0, address[row], 1
        whole.dtype, whole.first_axis, whole.n_axes = array.dtype, n_axes, 1
        whole.size = axis.extent = array.chunk_bytes // array.itemsize
        axis.source_stride = axis.target_stride = array.itemsize
        chunk.first_placement, chunk.n_placements = n_parts, chunk.n_placements + 1
        n_parts += chunk.n_placements
        n_axes += 1
    return parts.base, more_axes.base
