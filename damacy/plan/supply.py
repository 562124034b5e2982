"""Where each chunk's stored bytes come from: storage, by way of the host or not, or the cache."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from damacy.agent.arrays import Ints


class ByteSource(IntEnum):
    """Where a chunk's stored bytes are read to, or found."""

    STAGING = 0  # read into the wave's host buffer
    DIRECT = 1  # read into that buffer's twin on the GPU
    CACHED = 2  # it is in the host cache
    ADMITTED = 3  # all of it is read into the host cache


class ChunkSources(NamedTuple):
    """The ByteSource of each chunk of a batch, and its addresses in the caches."""

    way: Ints  # of each chunk
    home: Ints  # its address in the host cache
    decoded_home: Ints  # its address in the cache of decoded chunks
    file_bytes: Ints  # of each file, if any may be read DIRECT


# Columns of a table of framed ranges, whose headers the host must see.
FRAMED_START, FRAMED_BYTES, FRAMED_IS_BLOSC = range(3)
