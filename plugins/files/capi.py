"""A NIXL agent with one file backend, and a read through it that compiled code can make."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from damacy.agent import MemoryKind, Region
from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.agent.capi import IN_PROGRESS, READ, NixlAgent, Segment, library
from damacy.agent.compiled import (
    Ints,
    Ints2,
    as_int,
    c_function,
    c_int,
    call_c,
    call_named,
    compiled,
    helper,
    pointer,
)
from damacy.agent.errors import Refusal

_RANGES_PER_POLL = 64  # that the POSIX backend submits
Span = tuple[int, int, int]  # address, bytes and device


class Session(NamedTuple):
    """An agent's handles, then the functions of the same names in the C API."""

    agent: int
    name: int
    status: int  # the address of the latest read's
    files: int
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


class FileAgent(NixlAgent):
    """After a failed read it must be closed, to end that read."""

    def __init__(self, backend: str, parameters: Mapping[str, str], kind: MemoryKind) -> None:
        super().__init__(backend, parameters)
        self._registered: dict[Span, Region | None] = {}
        self._status = ctypes.c_int64()
        segments = Segment[kind.name], Segment.FILE
        self._memory, files = (self.create("reg_dlist", each) for each in segments)
        words = [self.handle, ctypes.addressof(self.name), ctypes.addressof(self._status), files]
        words += [self.create("xfer_dlist", each) for each in segments]
        names = Session._fields[len(words) :]
        self.session = Session(*words, *(c_function(library(), f"nixl_capi_{n}") for n in names))

    @property
    def last_refusal(self) -> Refusal | None:
        """If it was NIXL that failed the latest read."""
        return self.refusal(self._status.value) if self._status.value else None

    def register(self, region: Region) -> None:
        self._call_for("register_mem", _span_of(region))
        # cuFile pins GPU memory, which must so outlive that. Of host memory NIXL only keeps notes.
        self._registered[_span_of(region)] = region if region.kind is MemoryKind.GPU else None

    def register_only(self, regions: Sequence[Region]) -> None:
        wanted = {_span_of(region): region for region in regions}
        for span in self._registered.keys() - wanted.keys():
            self._call_for("deregister_mem", span)
            del self._registered[span]
        for span, region in wanted.items():
            if span not in self._registered:
                self.register(region)

    def close(self) -> None:
        super().close()
        self._registered.clear()

    def _call_for(self, name: str, span: Span) -> None:
        self.call(name, self.handle, self.describe(self._memory, *span), None, waits=True)


def _span_of(region: Region) -> Span:
    return region.address, region.nbytes, region.device


@helper
def _complete(nixl: Session, request: int, n_ranges: int) -> int:
    """Nothing moves without polling, and NIXL has no call that waits."""
    status = c_int(call_c(nixl.post_xfer_req, (nixl.agent, request, 0)))
    eager_polls, pause_us = n_ranges // _RANGES_PER_POLL + 4, 20
    while status == IN_PROGRESS:
        eager_polls -= 1
        if eager_polls < 0:
            call_named("usleep", (pause_us,))
            pause_us = min(pause_us + pause_us // 4, 500)
        status = c_int(call_c(nixl.get_xfer_status, (nixl.agent, request)))
    return status


@compiled
def read_ranges(nixl: Session, ranges: Ints2, descriptors: Ints, base: int, device: int) -> bool:
    """Read to `base`, and wait. Each run of rows of one blob takes the next of `descriptors`."""
    call_c(nixl.reg_dlist_clear, (nixl.files,))
    call_c(nixl.xfer_dlist_clear, (nixl.local,))
    call_c(nixl.xfer_dlist_clear, (nixl.remote,))
    run = -1
    for number, row in enumerate(ranges):
        if number == 0 or row[BLOB] != ranges[number - 1, BLOB]:
            run += 1
            call_c(nixl.reg_dlist_add_desc, (nixl.files, 0, 0, descriptors[run], 0, 0))
        call_c(nixl.xfer_dlist_add_desc, (nixl.local, base + row[TARGET], row[LENGTH], device))
        call_c(nixl.xfer_dlist_add_desc, (nixl.remote, row[OFFSET], row[LENGTH], descriptors[run]))
    status = pointer(nixl.status, np.int64)
    status[0] = c_int(call_c(nixl.register_mem, (nixl.agent, nixl.files, 0)))
    if status[0]:
        return False
    request = np.zeros(1, np.int64)
    words = nixl.agent, READ, nixl.local, nixl.remote, nixl.name, as_int(request.ctypes.data), 0
    status[0] = c_int(call_c(nixl.create_xfer_req, words))
    if not status[0]:
        status[0] = _complete(nixl, request[0], len(ranges))
    if not status[0]:  # else it may be in flight, and releasing it then corrupts the agent
        call_c(nixl.release_xfer_req, (nixl.agent, request[0]))
        call_c(nixl.destroy_xfer_req, (request[0],))
    # After a failure too: cuFile keeps descriptors by number, for the whole process.
    deregistered = c_int(call_c(nixl.deregister_mem, (nixl.agent, nixl.files, 0)))
    if not status[0]:
        status[0] = deregistered
    return as_int(status[0]) == 0
