"""The link between ranks: NIXL's UCX backend, or its LIBFABRIC backend in that place.

NIXL has no call that waits. So compiled code polls it, without the GIL and ever more slowly, and
Python runs only when something has happened.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import weakref
from typing import Any, NamedTuple

import numpy as np

from damacy.agent import Region
from damacy.agent.arrays import (
    Ints2,
    c_function,
)
from damacy.agent.errors import NixlError
from damacy.agent.group.link import MAX_READS
from damacy.agent.group.settings import GroupError, PeerError
from damacy.agent.nixl.capi import READ, NixlAgent, NixlSegment, library
from damacy.agent.nixl.library import environment, load_plugin
from damacy.plugins.compiled import LinkPoller

HANDLE, STATUS = range(2)  # of a read
DONE, NEW = 0, 2
# With a progress thread, which answers reads over TCP, and sleeps for up to 0.1 s at a time.
_CONFIG = struct.pack("??iiIQQ?", True, False, 0, 0, 0, 100_000, 0, False)
# A connect that blocks would stall all peers for the sake of one that is cut off.
_PARAMETERS = {"UCX": {"engine_config": "TCP_CONN_NB=y"}}
# UCX would take SIGHUP for itself, and the handlers of fatal signals from the program.
_SIGNALS = {"UCX_DEBUG_SIGNO": "0", "UCX_ERROR_SIGNALS": ""}
_NEEDS = {
    "UCX": "With RDMA, `ulimit -l` must cover the node's cache",
    "LIBFABRIC": "It needs libfabric and an EFA device, and `ulimit -l` must cover the cache",
}


class LinkCalls(NamedTuple):
    """Handles, then the functions of the same names in the C API."""

    agent: int
    notifications: int
    local: int
    remote: int
    xfer_dlist_clear: int
    xfer_dlist_add_desc: int
    post_xfer_req: int
    get_xfer_status: int
    get_notifs: int
    notif_map_size: int


class NixlLink:
    def __init__(self, backend: str, name: str) -> None:
        self._regions: dict[Region, int] = {}  # each with its list of descriptors
        self._reads = np.zeros((MAX_READS, 2), np.int64)
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._bell).atexit = False
        variables = {key: os.environ.get(key, value) for key, value in _SIGNALS.items()}
        try:
            library()  # which sets variables of its own
            with environment(variables):
                load_plugin(backend)
            parameters = _PARAMETERS.get(backend, {})
            self._nixl = nixl = NixlAgent(backend, parameters, variables, name, _CONFIG)
        except NixlError as error:
            raise GroupError(f"{error}. {_NEEDS[backend]}") from None
        handles = [nixl.handle, nixl.create("notif_map")]
        handles += [nixl.create("xfer_dlist", NixlSegment.HOST) for _ in range(2)]
        names = LinkCalls._fields[len(handles) :]
        self._calls = LinkCalls(*handles, *(c_function(library(), f"nixl_capi_{n}") for n in names))
        self._poller = LinkPoller(self._calls, self._reads, self._bell)
        # Not even the interpreter's exit may free memory that NIXL can still write to.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def register(self, region: Region) -> None:
        nixl = self._nixl
        entries = nixl.create("reg_dlist", NixlSegment.HOST)
        nixl.describe(entries, region.address, region.nbytes, 0)
        try:
            nixl.call("register_mem", nixl.handle, entries, 0, waits=True)
        except NixlError as error:
            raise GroupError(f"{error}. {_NEEDS[nixl.backend]}") from None
        self._regions[region] = entries

    def deregister(self, region: Region) -> None:
        self._call("deregister_mem", self._regions.pop(region), 0, waits=True)

    def metadata(self) -> bytes:
        data, size = ctypes.c_void_p(), ctypes.c_size_t()
        self._call("get_local_md", ctypes.byref(data), ctypes.byref(size))
        return _take(data, size.value)

    def connect(self, peer: str, metadata: bytes) -> None:
        name = ctypes.c_void_p()
        self._call("load_remote_md", metadata, len(metadata), ctypes.byref(name), waits=True)
        if _take(name) != peer.encode():
            raise PeerError("its metadata is that of another agent")

    def disconnect(self, peer: str) -> None:
        with contextlib.suppress(PeerError):  # NIXL does it by itself when a read finds it dead
            self._call("invalidate_remote_md", peer.encode(), waits=True)

    def send(self, peer: str, message: bytes) -> None:
        self._call("gen_notif", peer.encode(), message, len(message), 0)

    def receive(self, max_bytes: int) -> list[tuple[str, bytes]]:
        call, held, messages = self._nixl.call, self._calls.notifications, []
        name, data, size = ctypes.c_char_p(), ctypes.c_void_p(), ctypes.c_size_t()
        outputs = ctypes.byref(data), ctypes.byref(size)
        call("notif_map_size", held, ctypes.byref(size))
        for sender in range(size.value):
            call("notif_map_get_agent_at", held, sender, ctypes.byref(name))
            call("notif_map_get_notifs_size", held, name, ctypes.byref(size))
            peer = (name.value or b"").decode(errors="replace")
            for number in range(size.value):
                call("notif_map_get_notif", held, name, number, *outputs)
                if size.value <= max_bytes:
                    messages.append((peer, ctypes.string_at(data, size.value)))
        call("notif_map_clear", held)
        return messages

    def read(self, peer: str, spans: Ints2, base: int) -> int:
        calls, handle = self._calls, ctypes.c_uint64()
        number = self._poller.describe(spans, base)
        lists = calls.local, calls.remote
        # It fails for spans outside of what the peer has registered.
        self._call("create_xfer_req", READ, *lists, peer.encode(), ctypes.byref(handle), 0)
        self._reads[number] = handle.value, NEW
        return number

    def wait(self, timeout_s: float) -> list[tuple[int, str]]:
        ended, timeout_ns = [], int(timeout_s * 1e9)
        for number in self._poller.poll(timeout_ns).tolist():
            handle, status = self._reads[number].tolist()
            self._reads[number, HANDLE] = 0
            with contextlib.suppress(PeerError):
                self._call("release_xfer_req", handle)
                self._nixl.call("destroy_xfer_req", handle)
            problem = "" if status == DONE else self._nixl.refusal(status).of("its memory")
            ended.append((number, str(problem)))
        return ended

    def wake(self) -> None:
        self._poller.ring()

    def close(self) -> None:
        """The agent ends before its memory goes, so that no peer's read finds it unmapped."""
        self._nixl.close()
        self._regions.clear()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    def _call(self, name: str, *arguments: Any, waits: bool = False) -> None:
        try:
            self._nixl.call(name, self._nixl.handle, *arguments, waits=waits)
        except NixlError as error:
            raise PeerError(str(error)) from None


def _take(memory: ctypes.c_void_p, size: int = -1) -> bytes:
    """What NIXL has allocated for the caller."""
    content = ctypes.string_at(memory, size)
    ctypes.PyDLL(None).free(memory)
    return content
