"""A job as the reading threads see it: a table of ranges, and the addresses of what it needs."""

from damacy.agent.arrays import record

MAX_PIECE_ROWS = 1024
REQUEST_BYTES = 16 << 10  # a range costs about as much as this many bytes more

FILE_READS = record(
    "pending",  # the rows that have not ended; it is waited on as a futex
    "next_job",
    "next_row",
    "rows",
    "ranges",
    # By blob:
    "paths",
    "identities",
    "doubted",
    "checks",  # of the disk cache, by row; they replace the blobs' identities. Or else 0.
    "crc32",  # the function, for those
    "piece_bytes",
    "base",  # of the region
    "device",
    "region_changes",  # how often the registered regions had changed at its start
)
