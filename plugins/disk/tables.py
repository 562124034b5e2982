"""What the disk cache's files hold, and the tables that its compiled code fills.

A *segment* is two files that only grow. NAME.data holds ranges of objects, each followed by its
checksums. NAME.index holds a `DISK_RECORD` for each, written after it. Nothing in either is
trusted: a record that is torn or damaged leads to bytes that fail their check.
"""

from damacy.agent.arrays import record

FORMAT_VERSION = 1
MIN_CACHE_BYTES = 128 << 10
MOVER = "disk"  # as stats name it

CELL_BYTES = 1 << 20  # a chunk is cut into cells, so that few records are searched for a byte
# After each step of a range, 4 bytes are stored: the CRC-32 so far, XOR the range's mask. So any
# part can be checked, by reading less than a step more at each end.
STEP_BYTES = 2 << 10

DISK_RECORD = record(
    "key",  # of the object's address and version
    "cell",  # where it starts in the object
    "offset",  # in the object
    "length",
    "position",  # in the data file
)
DISK_ENTRY = record("key", "cell", "offset", "length", "position", "segment", "next")  # in memory

# Columns of a table with a row for each blob. A blob that is never cached has zeros.
KEY, SALT = range(2)

# A part of a wanted row, or of a few that follow it, that lies in one entry, or else in one cell.
DISK_SPAN = record("row", "last_row", "cell", "offset", "length", "entry")
NO_ENTRY = -1

# A span that is to be stored.
DISK_WRITE = record("key", "cell", "offset", "length", "address", "salt")

# How to check a range that is read from a data file. The reader sets `is_sound`.
DISK_CHECK = record("position", "length", "mask", "is_sound", "row", "last_row", "entry")
