"""A NIXL agent with one file backend, and what compiled code needs to read through it."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from damacy.agent import MemoryKind, Region
from damacy.agent.arrays import (
    c_function,
)
from damacy.agent.errors import Refusal
from damacy.agent.nixl.capi import NixlAgent, NixlSegment, library

Span = tuple[int, int, int]  # address, bytes and device


class NixlHandles(NamedTuple):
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
        segments = NixlSegment[kind.name], NixlSegment.FILE
        self._memory, files = (self.create("reg_dlist", each) for each in segments)
        words = [self.handle, ctypes.addressof(self.name), ctypes.addressof(self._status), files]
        words += [self.create("xfer_dlist", each) for each in segments]
        names = NixlHandles._fields[len(words) :]
        self.session = NixlHandles(
            *words, *(c_function(library(), f"nixl_capi_{n}") for n in names)
        )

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
