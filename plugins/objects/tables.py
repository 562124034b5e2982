"""What the Python and the compiled side of an object store's reads share."""

from enum import IntEnum
from typing import NamedTuple

from damacy.agent.arrays import record

CLIENT_REQUESTS = 25  # the connections of an AWS client, which NIXL has no parameter for
# The start of an object that is kept, to notice a reply that ignores Range. A reply that is cut
# within it escapes the check. A shorter one would match chunks' headers.
HEAD_BYTES = 32

OBJECT_READS = record(
    "number",  # of the job; never used twice
    "rows",
    "ranges",
    "base",  # of the region
    "claims",  # by row: not 0 once some request has won the right to end it
    "pending",  # the rows that have not ended
    "copying",  # how many threads may be writing to the region
    "holders",  # NIXL's queue, and each of its requests, that point here
    "next_job",
    "next_row",
    # By blob:
    "keys",
    "heads",  # a byte for the length, then HEAD_BYTES; 0 where replies need no such check
    "unconfirmed",  # a flag: NIXL has read from it, so its version must be looked up
)


class RowEvent(IntEnum):
    """What a NIXL client reports of a row."""

    WAS_LAST = 0  # of its job, and has landed
    SLOW = 1  # worth a hedge; NIXL may still land it
    DOUBTFUL = 2
    REFUSED = 3  # or stalled


class ObjectHandles(NamedTuple):
    """An agent's handles, then the functions of the same names in the C API."""

    agent: int
    name: int
    buffers: int
    objects: int
    local: int
    remote: int
    reg_dlist_clear: int
    reg_dlist_add_desc: int
    xfer_dlist_clear: int
    xfer_dlist_add_desc: int
    register_mem: int
    deregister_mem: int
    create_xfer_req: int
    post_xfer_req: int
    get_xfer_status: int
    release_xfer_req: int
    destroy_xfer_req: int
