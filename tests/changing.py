"""Arrays that are written again, in ways that keep the sizes of their files."""

import os
from pathlib import Path

import numpy as np
from format_helpers import LITTLE
from pipeline_helpers import blosc, crops_of, drain, write

import damacy

TILE = 8, 8
TILES = [[(y, y + 8), (x, x + 8)] for y in range(0, 32, 8) for x in range(0, 32, 8)]
CORNER = [[(0, 4), (0, 64)]]  # of `write_blocks`: part of one block


def write_moved(folder, version):
    """One shard with one absent chunk. The versions differ in which, and so in their indexes."""
    values = np.arange(1, 1025, dtype="uint16").reshape(32, 32) + 2000 * version
    values[24 * version : 24 * version + 8, :8] = 0
    return write(folder, values, TILE, [LITTLE], shards=(32, 32))


def write_in_place(folder, version, shards=(32, 32)):
    """Raw chunks, so that the versions have the same index."""
    values = np.arange(1, 1025, dtype="uint16").reshape(32, 32) + 2000 * version
    return write(folder, values, TILE, [LITTLE], shards=shards)


def write_blocks(folder, version):
    """One blosc chunk of two blocks. The versions have them in either order."""
    rng = np.random.default_rng(0)
    halves = [rng.integers(0, top, (256, 1024), np.uint16) for top in (2**12, 2**4)]
    values = np.concatenate(halves[:: 1 - 2 * version])
    return write(folder, values, values.shape, [LITTLE, blosc(blocksize=values.nbytes // 2)])


def keep_times(folder):
    """As in archives and images, whose files all have one time."""
    for path in Path(folder).rglob("*"):
        os.utime(path, (1, 1))


def read(device, pipeline, uri, boxes=TILES):
    pipeline.push(damacy.Sample(str(uri), box) for box in boxes)
    return drain(device, pipeline)


def gives(device, pipeline, uri, values, boxes=TILES):
    return np.array_equal(read(device, pipeline, uri, boxes), crops_of(values, boxes))
