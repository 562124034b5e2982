"""A NIXL agent with an object backend, and the buffers that its requests fill.

A request has one range. Of several, NIXL would report the first failure at once, and never tell
when the others have stopped writing. That takes many short calls, which here keep the GIL: beside
a busy thread, getting it back would take 5 ms each time.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import random
import time
from collections import defaultdict
from typing import Any, NamedTuple

from damacy.agent import Region
from damacy.agent.nixl import NixlError, c_api_path, environment, load_plugin
from damacy.plugins.objects.connector import NixlAccess
from damacy.plugins.objects.delivery import Read

_DRAM_SEGMENT, _OBJECT_SEGMENT = 0, 3
_READ, _IN_PROGRESS = 0, 1
_CONFIG_BYTES = 128  # zeroed: no threads, no locks, no telemetry
_SMALLEST_BUFFER = 1 << 16
_MAX_IDLE_BYTES = 64 << 20
_MARK_STRIDE = 1 << 16
_MAX_KEYS = 4096
_names = itertools.count()
_marks = random.Random()


@functools.cache
def _function(name: str, count: int, waits: bool) -> Any:
    function = (ctypes.CDLL if waits else ctypes.PyDLL)(c_api_path())[f"nixl_capi_{name}"]
    function.argtypes = [ctypes.c_void_p] * count
    return function


def _call(name: str, *arguments: Any, waits: bool = False) -> None:
    if (status := _function(name, len(arguments), waits)(*arguments)) < 0:
        raise NixlError(f"{name} failed with NIXL status {status}")


class _Buffer(NamedTuple):
    pages: mmap.mmap
    address: int


class Request:
    """NIXL reports a short body as a success, so marks are put where the bytes should arrive."""

    def __init__(self, read: Read, buffer: _Buffer) -> None:
        self.read = read
        self.buffer = buffer
        self.handle = ctypes.c_void_p()
        self.started = self.progress_at = time.monotonic()
        self.given_up = False
        self._mark = _marks.randrange(1, 255)  # much data ends in 0 or 255
        self._marked = range((read.length - 1) % _MARK_STRIDE, read.length, _MARK_STRIDE)
        for position in self._marked:
            buffer.pages[position] = self._mark
        self._marks_left = len(self._marked)

    def note_progress(self, now: float) -> None:
        left = sum(self.buffer.pages[position] == self._mark for position in self._marked)
        if left != self._marks_left:
            self._marks_left, self.progress_at = left, now

    def content(self) -> memoryview | None:
        """None if it may be short. One whole range in 256 ends in the mark by chance."""
        content = memoryview(self.buffer.pages)[: self.read.length]
        return None if content[-1] == self._mark else content


class Lane:
    """Runs up to `width` requests. For one thread; close it when none is left."""

    def __init__(self, access: NixlAccess, width: int) -> None:
        load_plugin(access.plugin)
        self.access = access
        self.width = width
        self.requests: list[Request] = []
        self._name = f"damacy-{os.getpid()}-o{next(_names)}".encode()
        self._keys: dict[str, int] = {}
        self._key_numbers = itertools.count()
        self._idle: defaultdict[int, list[_Buffer]] = defaultdict(list)  # by size
        self._idle_bytes = 0
        self._owned: list[tuple[str, ctypes.c_void_p]] = []
        self._status = _function("get_xfer_status", 2, False)
        # Not even the interpreter's exit may free buffers that NIXL can still write to.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        try:
            config = ctypes.create_string_buffer(_CONFIG_BYTES)
            self._agent = self._create("agent", self._name, config, call="create_configured_agent")
            parameters = self._create("params")
            for key, value in {**access.parameters, "num_threads": str(width)}.items():
                _call("params_add", parameters, key.encode(), value.encode())
            with environment(access.environment):
                self._create("backend", self._agent, access.plugin.encode(), parameters)
            segments = _DRAM_SEGMENT, _OBJECT_SEGMENT
            self._buffers, self._objects = (self._create("reg_dlist", each) for each in segments)
            self._local, self._remote = (self._create("xfer_dlist", each) for each in segments)
        except BaseException:
            self.close()
            raise

    def start(self, read: Read) -> None:
        number = self._keys.get(read.key)
        if number is None:
            number = self._register(read.key)
        request = Request(read, self._take_buffer(read.length))
        _call("xfer_dlist_clear", self._local)
        _call("xfer_dlist_clear", self._remote)
        _call("xfer_dlist_add_desc", self._local, request.buffer.address, read.length, 0)
        _call("xfer_dlist_add_desc", self._remote, read.offset, read.length, number)
        lists, handle = (self._local, self._remote), ctypes.byref(request.handle)
        _call("create_xfer_req", self._agent, _READ, *lists, self._name, handle, None)
        try:
            _call("post_xfer_req", self._agent, request.handle, None)
        except NixlError:
            self.release(request)
            raise
        self.requests.append(request)

    def ended(self) -> list[tuple[Request, bool]]:
        """The requests that write no more, and whether each succeeded."""
        status, agent = self._status, self._agent
        return [
            (request, not code)
            for request in self.requests
            if (code := status(agent, request.handle)) != _IN_PROGRESS
        ]

    def release(self, request: Request) -> None:
        """Only once it has ended: this cancels nothing."""
        if request in self.requests:
            self.requests.remove(request)
        _call("release_xfer_req", self._agent, request.handle)
        _call("destroy_xfer_req", request.handle)
        pages = request.buffer.pages
        self._idle[len(pages)].append(request.buffer)
        self._idle_bytes += len(pages)
        if self._idle_bytes > _MAX_IDLE_BYTES:
            pages.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        for kind, handle in reversed(self._owned):
            _call(f"destroy_{kind}", handle, waits=kind == "agent")
        self._idle.clear()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    def _create(self, kind: str, *arguments: Any, call: str = "") -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        slow = kind in ("agent", "backend")
        _call(call or f"create_{kind}", *arguments, ctypes.byref(handle), waits=slow)
        self._owned.append((kind, handle))
        return handle

    def _register(self, key: str) -> int:
        """A number is never used twice: NIXL would read the newer key in place of the older."""
        if len(self._keys) >= _MAX_KEYS:  # a request that has started no longer needs its key
            oldest = next(iter(self._keys))
            self._change("deregister_mem", self._objects, 0, 0, self._keys.pop(oldest), oldest)
        number = next(self._key_numbers)
        self._change("register_mem", self._objects, 0, 0, number, key)
        self._keys[key] = number
        return number

    def _take_buffer(self, nbytes: int) -> _Buffer:
        size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_BUFFER)
        if self._idle[size]:
            self._idle_bytes -= size
            return self._idle[size].pop()
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        buffer = _Buffer(pages, Region.of(pages).address)
        self._change("register_mem", self._buffers, buffer.address, size, 0, "")
        return buffer

    def _change(
        self, call: str, entries: ctypes.c_void_p, address: int, nbytes: int, number: int, key: str
    ) -> None:
        name = key.encode()
        _call("reg_dlist_clear", entries)
        _call("reg_dlist_add_desc", entries, address, nbytes, number, name, len(name))
        _call(call, self._agent, entries, None)
