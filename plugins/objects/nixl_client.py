"""A NIXL agent with an object backend, and the buffers that its requests fill.

A request has one range. Of several, NIXL would report the first failure at once, and never tell
when the others have stopped writing. That takes many short calls, which here keep the GIL: beside
a busy thread, getting it back would take 5 ms each time.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import random
import time
from collections import defaultdict
from typing import NamedTuple

from damacy.agent import BackendUnavailable, Region
from damacy.agent.errors import NixlError, Refusal
from damacy.agent.nixl.capi import IN_PROGRESS, READ, NixlAgent, NixlSegment, function
from damacy.agent.workers import library_threads
from damacy.plugins.objects.connector import NixlAccess
from damacy.plugins.objects.delivery import ObjectRead

_SMALLEST_BUFFER = 1 << 16
_MAX_IDLE_BYTES = 64 << 20
_MARK_STRIDE = 1 << 16
_MAX_KEYS = 4096
_marks = random.Random()
_started_in: dict[str, int] = {}  # the process, by plugin


def _skip_inherited_exit_handlers() -> None:
    """In a forked child. That of the AWS library joins the parent's threads, and crashes."""
    if _started_in:
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)  # handlers run last to first, and are given the status
        libc.on_exit(libc.fcloseall, None)


os.register_at_fork(after_in_child=_skip_inherited_exit_handlers)


class _RequestBuffer(NamedTuple):
    pages: mmap.mmap
    address: int


class NixlRequest:
    """NIXL reports a short body as a success, so marks are put where the bytes should arrive."""

    def __init__(self, read: ObjectRead, buffer: _RequestBuffer) -> None:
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


class NixlObjectClient:
    """Runs up to `width` requests. For one thread; close it when none is left."""

    def __init__(self, access: NixlAccess, width: int) -> None:
        parameters = {**access.parameters, "num_threads": str(width)}
        if _started_in.setdefault(access.plugin, os.getpid()) != os.getpid():
            raise BackendUnavailable("the process that forked this one had started it")
        with library_threads(width):
            self._agent = agent = NixlAgent(access.plugin, parameters, access.environment)
        self.access = access
        self.width = width
        self.requests: list[NixlRequest] = []
        self._keys: dict[str, int] = {}
        self._key_numbers = itertools.count()
        self._idle: defaultdict[int, list[_RequestBuffer]] = defaultdict(list)  # by size
        self._idle_bytes = 0
        self._status = function("get_xfer_status", 2)
        segments = NixlSegment.HOST, NixlSegment.OBJECT
        self._buffers, self._objects = (agent.create("reg_dlist", each) for each in segments)
        self._local, self._remote = (agent.create("xfer_dlist", each) for each in segments)
        # Not even the interpreter's exit may free buffers that NIXL can still write to.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def start(self, read: ObjectRead) -> None:
        number = self._keys.get(read.key)
        if number is None:
            number = self._register(read.key)
        request = NixlRequest(read, self._take_buffer(read.length))
        agent = self._agent
        agent.call("xfer_dlist_clear", self._local)
        agent.call("xfer_dlist_clear", self._remote)
        agent.call("xfer_dlist_add_desc", self._local, request.buffer.address, read.length, 0)
        agent.call("xfer_dlist_add_desc", self._remote, read.offset, read.length, number)
        lists, handle = (self._local, self._remote), ctypes.byref(request.handle)
        agent.call("create_xfer_req", agent.handle, READ, *lists, agent.name, handle, None)
        try:
            agent.call("post_xfer_req", agent.handle, request.handle, None)
        except NixlError:
            self.release(request)
            raise
        self.requests.append(request)

    def ended(self) -> list[tuple[NixlRequest, Refusal | None]]:
        """The requests that write no more, each with its failure if it has one."""
        status, agent = self._status, self._agent.handle
        return [
            (request, self._agent.refusal(code) if code else None)
            for request in self.requests
            if (code := status(agent, request.handle)) != IN_PROGRESS
        ]

    def release(self, request: NixlRequest) -> None:
        """Only once it has ended: this cancels nothing."""
        if request in self.requests:
            self.requests.remove(request)
        self._agent.call("release_xfer_req", self._agent.handle, request.handle)
        self._agent.call("destroy_xfer_req", request.handle)
        pages = request.buffer.pages
        self._idle[len(pages)].append(request.buffer)
        self._idle_bytes += len(pages)
        if self._idle_bytes > _MAX_IDLE_BYTES:
            pages.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        self._agent.close()
        self._idle.clear()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    def _register(self, key: str) -> int:
        """A number is never used twice: NIXL would read the newer key in place of the older."""
        if len(self._keys) >= _MAX_KEYS:  # a request that has started no longer needs its key
            oldest = next(iter(self._keys))
            self._change("deregister_mem", self._objects, 0, 0, self._keys.pop(oldest), oldest)
        number = next(self._key_numbers)
        self._change("register_mem", self._objects, 0, 0, number, key)
        self._keys[key] = number
        return number

    def _take_buffer(self, nbytes: int) -> _RequestBuffer:
        size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_BUFFER)
        if self._idle[size]:
            self._idle_bytes -= size
            return self._idle[size].pop()
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        buffer = _RequestBuffer(pages, Region.of(pages).address)
        self._change("register_mem", self._buffers, buffer.address, size, 0, "")
        return buffer

    def _change(
        self, call: str, entries: int, address: int, nbytes: int, number: int, key: str
    ) -> None:
        agent = self._agent
        agent.call(call, agent.handle, agent.describe(entries, address, nbytes, number, key), None)
