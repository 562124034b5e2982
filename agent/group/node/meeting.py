"""Where the ranks of a node find each other, and are handed the files that they share.

The place is an abstract Unix socket, and the files are memfds. Neither is in a file system, so
/dev/shm may be small, and the kernel frees both when the last rank ends, however it ends. The
first rank makes them. It hands on the listening socket too, so no rank has a special part.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import errno
import hashlib
import os
import re
import secrets
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from damacy.agent.group.settings import GroupError, GroupSettings, check_wanted

FORMAT = 2  # of the greeting, and of the shared files

_GREETING = struct.Struct("<qq16s256p")  # the format, the world size, the node's id, the job
_CREDENTIALS = struct.Struct("iII")  # process, user, group
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_RETRY_S = 0.01
_VISIT_S = 2.0


class SharedFiles(NamedTuple):
    """Descriptors."""

    ranks: int
    entries: int
    chunks: int


class Meeting:
    """One process's hold on the meeting place. Only a place of its own has no `listener`."""

    def __init__(self, listener: socket.socket | None, files: SharedFiles, greeting: bytes) -> None:
        _, world_size, node, job = _GREETING.unpack(greeting)
        self.files = files
        self.world_size: int = world_size  # as the first rank had it
        self.node: bytes = node  # random, and the same for all who have met
        self.job: str = job.decode(errors="replace")  # to be shown, and cut short
        self._greeting = greeting
        self._listener = listener
        # Locks belong to an open file, and the one that was handed over is everybody's.
        self.own_ranks_file = os.open(f"/proc/self/fd/{files.ranks}", os.O_RDWR)
        self._bell = os.eventfd(0)
        self._descriptors = [*files, self.own_ranks_file, self._bell]
        _open_meetings.add(self)

    @classmethod
    def found(cls, listener: socket.socket | None, settings: GroupSettings) -> Meeting:
        files = SharedFiles(*map(_new_file, SharedFiles._fields))
        node, job = secrets.token_bytes(16), settings.job.encode(errors="replace")
        return cls(listener, files, _GREETING.pack(FORMAT, settings.world_size, node, job))

    def greet(self, timeout_s: float) -> None:
        """Hand the files to a process that comes within this time, if it is this user's."""
        waiting = select.poll()
        for each in filter(None, [self._listener, self._bell]):
            waiting.register(each, select.POLLIN)
        if not (waiting.poll(1000 * timeout_s) and self._listener):
            return
        try:
            with self._listener.accept()[0] as newcomer:
                if _user_of(newcomer) == os.geteuid():
                    descriptors = [self._listener.fileno(), *self.files]
                    socket.send_fds(newcomer, [self._greeting], descriptors)
        except OSError:  # another rank was quicker, or the newcomer has gone
            time.sleep(_RETRY_S)

    def stop_greeting(self) -> None:
        """From now on `greet` does not wait."""
        os.eventfd_write(self._bell, 1)

    def close(self) -> None:
        """No `greet` may be under way."""
        if self._listener:
            self._listener.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def meet(
    settings: GroupSettings, timeout_s: float, is_wanted: Callable[[], bool]
) -> Meeting | None:
    """Find the others, or be the first. None if they are there, but none answers in this time."""
    address, deadline = address_of(settings), time.monotonic() + timeout_s
    while (left := deadline - time.monotonic()) > 0:
        if listener := _listen(address):
            return Meeting.found(listener, settings)
        with contextlib.suppress(ConnectionError, TimeoutError, BlockingIOError):
            return _ask(address, min(left, _VISIT_S))
        check_wanted(is_wanted)
        time.sleep(_RETRY_S)  # the first is about to listen, or the last has just left
    return None


def visit_all(name: str) -> Iterator[Meeting]:
    """Of each job that has a group of this name without etcd. Close each before the next."""
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    for address in set(re.findall(f"@({_group_address(name, ())}/[0-9a-f]+)\n", sockets)):
        with contextlib.suppress(ConnectionError, TimeoutError, BlockingIOError):
            yield _ask(f"\0{address}", _VISIT_S)


def address_of(settings: GroupSettings) -> str:
    """Groups that another etcd keeps apart stay apart here."""
    etcd = [settings.namespace, *sorted(settings.endpoints)] if settings.endpoints else ()
    return f"\0{_group_address(settings.name, etcd)}/{_digest(settings.job)}"


def _group_address(name: str, etcd: Sequence[str]) -> str:
    return f"damacy/{os.geteuid()}/{_digest([name, *etcd])}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _listen(address: str) -> socket.socket | None:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    listener.setblocking(False)
    listener.listen(socket.SOMAXCONN)
    return listener


def _ask(address: str, timeout_s: float) -> Meeting:
    descriptors, count = array.array("i"), 1 + len(SharedFiles._fields)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as others:
        others.settimeout(timeout_s)
        others.connect(address)
        if (user := _user_of(others)) != os.geteuid():
            raise GroupError(
                f"a process of user {user} holds its place on this node; give it another name"
            )
        room = socket.CMSG_LEN(count * descriptors.itemsize)
        # socket.recv_fds ignores its flags.
        greeting, parts, *_ = others.recvmsg(_GREETING.size, room, socket.MSG_CMSG_CLOEXEC)
    if not greeting:
        raise ConnectionResetError
    for *_, data in parts:
        descriptors.frombytes(data)
    format = int.from_bytes(greeting[:8], "little")
    if format != FORMAT or len(descriptors) < count:
        for descriptor in descriptors:
            os.close(descriptor)
        raise GroupError(
            "a rank on this node runs another version of damacy; install one"
            if format != FORMAT
            else "this process has too many open files; raise `ulimit -n`"
        )
    listener = socket.socket(fileno=descriptors[0])
    listener.setblocking(False)
    return Meeting(listener, SharedFiles(*descriptors[1:]), greeting)


def _new_file(name: str) -> int:
    """conda's Python has no `os.memfd_create`."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    descriptor: int = create(f"damacy-{name}".encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(descriptor, 0o600)
    return descriptor


def _user_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def _close_in_fork() -> None:
    """Else a data loader's worker would keep a dead rank's memory, and make it seem alive."""
    for meeting in _open_meetings:
        meeting.close()


_open_meetings = weakref.WeakSet[Meeting]()
os.register_at_fork(after_in_child=_close_in_fork)
