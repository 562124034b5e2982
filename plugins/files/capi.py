"""A NIXL agent with one file backend, and a read through it that compiled code can make."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from damacy.agent import BackendUnavailable, MemoryKind, Region
from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.agent.compiled import (
    Ints,
    Ints2,
    as_int,
    c_function,
    c_int,
    call_c,
    call_named,
    compiled,
)
from damacy.agent.nixl import NixlError, c_api_path

_SEGMENTS = {MemoryKind.HOST: 0, MemoryKind.GPU: 1}
_FILE_SEGMENT = 4
_READ, _IN_PROGRESS = 0, 1
_RANGES_PER_POLL = 64  # that the POSIX backend submits
_CONFIG_BYTES = 128  # zeroed: no threads, no locks, no telemetry
_names = itertools.count()


class Session(NamedTuple):
    """An agent's handles, then the functions of the same names in the C API."""

    agent: int
    name: int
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


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(c_api_path())
    except OSError as error:
        raise BackendUnavailable(f"NIXL 1.5 or newer is needed: {error}") from None


def _call(name: str, *arguments: Any) -> None:
    words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    if status := _library()[f"nixl_capi_{name}"](*words):
        raise NixlError(f"{name} failed with NIXL status {status}")


class FileAgent:
    """For one thread at a time. After a failed read it must be closed, to end that read."""

    def __init__(self, backend: str, parameters: Mapping[str, str], kind: MemoryKind) -> None:
        self._name = ctypes.create_string_buffer(f"damacy-{os.getpid()}-f{next(_names)}".encode())
        self._owned: list[tuple[str, int]] = []
        self._segment = _SEGMENTS[kind]
        self.regions: list[Region] = []
        try:
            config = ctypes.create_string_buffer(_CONFIG_BYTES)
            agent = self._create("agent", self._name, config, call="create_configured_agent")
            params = self._create("params")
            for key, value in parameters.items():
                _call("params_add", params, key.encode(), value.encode())
            self._create("backend", agent, backend.encode(), params)
            handles = [
                agent,
                ctypes.addressof(self._name),
                self._create("reg_dlist", _FILE_SEGMENT),
            ]
            handles += [self._create("xfer_dlist", each) for each in (self._segment, _FILE_SEGMENT)]
        except NixlError:
            self.close()
            raise
        names = Session._fields[len(handles) :]
        self.session = Session(*handles, *(c_function(_library(), f"nixl_capi_{n}") for n in names))

    def register(self, region: Region) -> None:
        entries = self._create("reg_dlist", self._segment)
        _call("reg_dlist_add_desc", entries, region.address, region.nbytes, region.device, 0, 0)
        _call("register_mem", self.session.agent, entries, 0)
        self.regions.append(region)

    def close(self) -> None:
        while self._owned:
            kind, handle = self._owned.pop()
            _call(f"destroy_{kind}", handle)
        self.regions.clear()

    def _create(self, kind: str, *arguments: Any, call: str = "") -> int:
        handle = ctypes.c_uint64()
        _call(call or f"create_{kind}", *arguments, ctypes.byref(handle))
        self._owned.append((kind, handle.value))
        return handle.value


@compiled
def _complete(nixl: Session, request: int, n_ranges: int) -> bool:
    """Nothing moves without polling, and NIXL has no call that waits."""
    status = c_int(call_c(nixl.post_xfer_req, (nixl.agent, request, 0)))
    eager_polls, pause_us = n_ranges // _RANGES_PER_POLL + 4, 20
    while status == _IN_PROGRESS:
        eager_polls -= 1
        if eager_polls < 0:
            call_named("usleep", (pause_us,))
            pause_us = min(pause_us + pause_us // 4, 500)
        status = c_int(call_c(nixl.get_xfer_status, (nixl.agent, request)))
    return status == 0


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
    if c_int(call_c(nixl.register_mem, (nixl.agent, nixl.files, 0))):
        return False
    request = np.zeros(1, np.int64)
    out = as_int(request.ctypes.data)
    words = nixl.agent, _READ, nixl.local, nixl.remote, nixl.name, out, 0
    sound = c_int(call_c(nixl.create_xfer_req, words)) == 0 and _complete(
        nixl, request[0], len(ranges)
    )
    if sound:  # else it may be in flight, and releasing it then corrupts the agent
        call_c(nixl.release_xfer_req, (nixl.agent, request[0]))
        call_c(nixl.destroy_xfer_req, (request[0],))
    # After a failure too: cuFile keeps descriptors by number, for the whole process.
    return c_int(call_c(nixl.deregister_mem, (nixl.agent, nixl.files, 0))) == 0 and sound
