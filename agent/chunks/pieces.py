"""The tables of the chunk store. A piece is a stored chunk; its parts are the bytes wanted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from damacy.agent.arrays import Ints, Ints2
from damacy.agent.backend import Blob
from damacy.agent.memory import Region

# Columns of a table of pieces, after BLOB, OFFSET, LENGTH and ROOM (0 keeps it out of the memory
# tier). A DIRECT piece may be read straight into GPU memory. Up to MAX_GAP unwanted bytes before
# a part are read with it, if that saves a request.
FIRST_PART, N_PARTS, DIRECT, MAX_GAP, PIECE_COLUMNS = range(4, 9)

# The first columns of a table of parts. `acquire` writes the last three. A part that was read
# into GPU memory has a GPU address, and at its host address only room for a copy. Parts of the
# same run lie in one allocation, so one copy may span several of them.
PART_OFFSET, PART_LENGTH, PART_ADDRESS, PART_GPU_ADDRESS, PART_RUN = range(5)

# Columns of a table of reads, after BLOB, OFFSET, LENGTH and TARGET. A row may also fill the GAP
# bytes before its target, and is part of the piece that the last two give.
GAP, PIECE_OFFSET, PIECE_LENGTH, READ_COLUMNS = range(4, 8)

READ_ALIGNMENT = 64  # of a target
DIRECT_ALIGNMENT = 4096  # of a direct read's offset, length and target

Release = Callable[[], None]
Locate = Callable[[Sequence[str]], Sequence[Blob | None]]


class CacheUse(Enum):
    """What the tiers may do for a request."""

    FILL = "fill"
    READ = "read"  # give what they have; the memory tier claims no room
    NONE = "none"  # all comes from storage


class Content(NamedTuple):
    """What caches know a file's bytes by. Its `repr` is the same in every process."""

    blob: Blob
    part: str = ""  # the file's URI, where it is only a part of the blob
    index_checksum: int = 0  # of a shard


class Collection(NamedTuple):
    """Blobs that a group may share, such as those of an array."""

    uri: str
    digest: str  # of the metadata that says how its blobs are read
    server: str = ""  # as `Agent.server_of` gives it
    # Where a key is no blob of its own, but lies in an archive or another file:
    key: str = ""  # the one that is meant
    locate: Locate | None = None  # how this rank finds the blobs of keys


class Blobs(NamedTuple):
    """The blobs that a table's BLOB column counts, and what caches know them by."""

    blobs: Sequence[Blob]
    contents: Sequence[Content] = ()
    collections: Sequence[Collection | None] = ()  # to a group, if there is one


class Pieces(NamedTuple):
    """What is wanted of the chunk store. The parts of consecutive pieces are consecutive."""

    source: Blobs
    table: Ints2
    parts: Ints2
    use: CacheUse = CacheUse.FILL


class Reads(NamedTuple):
    """What a tier is asked for: a row for each part, not yet merged."""

    source: Blobs
    table: Ints2
    region: Region  # registered with the agent
    use: CacheUse = CacheUse.FILL
    # Keeps the targets out of other use until its result is called. Without it, they are only
    # safe until the transfer ends, or `Tier.keep` returns.
    hold: Callable[[], Release] | None = None

    def take(self, rows: Ints) -> Reads:
        return self._replace(table=self.table[rows])
