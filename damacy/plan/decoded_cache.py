"""Plans for the cache of decoded chunks. A chunk enters it by one more placement, of all of it."""

from __future__ import annotations

import numpy as np

from damacy.agent.cache import CLAIMED, HIT, ROOM, Found
from damacy.agent.compiled import Ints2, brief
from damacy.formats.metadata import Compression
from damacy.plan.place import plain_placement
from damacy.plan.supply import pieces_of
from damacy.plan.tables import AXIS, PLACEMENT, Arrays, Axes, Chunks, Limits, Placements, Route

_NEVER_FITS = 1 << 62


@brief
def decoded_pieces(arrays: Arrays, chunks: Chunks, limits: Limits) -> Ints2:
    """For `Cache.look_up`. A chunk that is plainly too large to decode whole is a MISS."""
    pieces = pieces_of(chunks)
    for row, chunk in enumerate(chunks):
        if chunk.nbytes < 0:
            continue
        array = arrays[chunk.array]
        decoded = 0 if array.compression == Compression.NONE else array.chunk_bytes
        fits = (
            chunk.nbytes < limits.lone_input_bytes
            and decoded <= limits.lone_decoded_bytes
            and chunk.nbytes + decoded < limits.lone_total_bytes
        )
        pieces[row, ROOM] = array.chunk_bytes if fits else _NEVER_FITS
    return pieces


@brief
def use_cache(
    arrays: Arrays, chunks: Chunks, placements: Placements, axes: Axes, found: Found
) -> tuple[Placements, Axes]:
    """Route the hits to the cache, and add the placements that fill what was claimed."""
    claimed = moved = 0
    for row, chunk in enumerate(chunks):
        if found.state[row] == HIT:
            chunk.route = Route.CACHED.value
        elif found.state[row] == CLAIMED:
            claimed += 1
            moved += chunk.n_placements
    if not claimed:
        return placements, axes

    n_parts, n_axes = len(placements), len(axes)
    parts, more_axes = (
        np.empty(n_parts + moved + claimed, PLACEMENT),
        np.empty(n_axes + claimed, AXIS),
    )
    for row in range(n_parts):
        parts[row] = placements[row]
    for row in range(n_axes):
        more_axes[row] = axes[row]
    for row, chunk in enumerate(chunks):
        if found.state[row] != CLAIMED:
            continue
        for i in range(chunk.n_placements):  # a chunk's placements lie together
            parts[n_parts + i] = placements[chunk.first_placement + i]
        array, whole, axis = (
            arrays[chunk.array],
            parts[n_parts + chunk.n_placements],
            more_axes[n_axes],
        )
        plain_placement(whole)
        whole.source, whole.target, whole.absolute = 0, found.address[row], 1
        whole.dtype, whole.first_axis, whole.n_axes = array.dtype, n_axes, 1
        whole.size = axis.extent = array.chunk_bytes // array.itemsize
        axis.source_stride = axis.target_stride = array.itemsize
        chunk.first_placement, chunk.n_placements = n_parts, chunk.n_placements + 1
        n_parts += chunk.n_placements
        n_axes += 1
    return parts, more_axes
