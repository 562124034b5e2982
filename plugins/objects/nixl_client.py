"""A NIXL agent with an object backend, and what compiled code needs to read through it."""

from __future__ import annotations

import ctypes
import os

from damacy.agent import BackendUnavailable
from damacy.agent.arrays import c_function
from damacy.agent.nixl.capi import NixlAgent, NixlSegment, library
from damacy.agent.workers import library_threads
from damacy.plugins.objects.connector import NixlAccess
from damacy.plugins.objects.tables import ObjectHandles

_started_in: dict[str, int] = {}  # the process, by plugin


def _skip_inherited_exit_handlers() -> None:
    """In a forked child. That of the AWS library joins the parent's threads, and crashes."""
    if _started_in:
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)  # handlers run last to first, and are given the status
        libc.on_exit(libc.fcloseall, None)


os.register_at_fork(after_in_child=_skip_inherited_exit_handlers)


class NixlObjectClient(NixlAgent):
    """Runs up to `width` requests, each on one of its plugin's threads. Close it when none runs."""

    def __init__(self, access: NixlAccess, width: int) -> None:
        parameters = {**access.parameters, "num_threads": str(width)}
        if _started_in.setdefault(access.plugin, os.getpid()) != os.getpid():
            raise BackendUnavailable("the process that forked this one had started it")
        with library_threads(width):
            super().__init__(access.plugin, parameters, access.environment)
        words = [self.handle, ctypes.addressof(self.name)]
        for kind in "reg_dlist", "xfer_dlist":
            words += [self.create(kind, each) for each in (NixlSegment.HOST, NixlSegment.OBJECT)]
        names = ObjectHandles._fields[len(words) :]
        self.handles = ObjectHandles(
            *words, *(c_function(library(), f"nixl_capi_{name}") for name in names)
        )
