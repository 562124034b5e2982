"""A NIXL agent with one backend, through NIXL's C API.

The Python bindings give up the GIL in each call, and beside a busy thread, getting it back takes
5 ms. Here only the calls that wait give it up, and compiled code can make the same calls.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from damacy.agent.errors import BackendUnavailable, NixlError, NixlStatus, Refusal, nixl_error
from damacy.agent.nixl.library import c_api_path, environment, load_plugin, start_failure

READ, IN_PROGRESS = 0, 1

_CONFIG_BYTES = 128  # zeroed: no threads, no locks, no telemetry
# The C API has numbers of its own, and reports most of NIXL's statuses as BACKEND.
_STATUSES = {
    IN_PROGRESS: NixlStatus.IN_PROGRESS,
    -1: NixlStatus.INVALID_PARAM,
    -2: NixlStatus.BACKEND,
    -3: NixlStatus.NOT_ALLOWED,
    -6: NixlStatus.NOT_FOUND,
}
_names = itertools.count()


class NixlSegment(IntEnum):
    HOST = 0
    GPU = 1
    OBJECT = 3
    FILE = 4


@functools.cache
def library(waits: bool = False) -> ctypes.CDLL:
    try:
        return (ctypes.CDLL if waits else ctypes.PyDLL)(c_api_path())
    except OSError as error:
        raise BackendUnavailable(f"NIXL 1.5 or newer is needed: {error}") from None


@functools.cache
def function(name: str, count: int, waits: bool = False) -> Any:
    """`nixl_capi_<name>`, which takes `count` words."""
    found = library(waits)[f"nixl_capi_{name}"]
    found.argtypes = [ctypes.c_void_p] * count
    return found


class NixlAgent:
    """For one thread at a time. `variables` are in the environment while the backend starts."""

    def __init__(
        self,
        backend: str,
        parameters: Mapping[str, str],
        variables: Mapping[str, str] = {},
        name: str = "",
        config: bytes = b"",
    ) -> None:
        self.backend = backend
        self.name = ctypes.create_string_buffer(
            (name or f"damacy-{os.getpid()}-c{next(_names)}").encode()
        )
        self._owned: list[tuple[str, int]] = []
        load_plugin(backend)
        try:
            arguments = self.name, ctypes.create_string_buffer(config, _CONFIG_BYTES)
            # With this variable, each agent would start a client of etcd that we have no use for.
            with environment({"NIXL_ETCD_ENDPOINTS": None}):
                self.handle = self.create("agent", *arguments, call="create_configured_agent")
            listed = self.create("params")
            for key, value in parameters.items():
                self.call("params_add", listed, key.encode(), value.encode())
            with environment(variables):
                self.create("backend", self.handle, backend.encode(), listed)
        except BaseException as error:
            self._destroy_owned()
            if isinstance(error, NixlError):
                raise start_failure(error.status, backend) from None
            raise

    def call(self, name: str, *arguments: Any, waits: bool = False) -> None:
        if (code := function(name, len(arguments), waits)(*arguments)) < 0:
            raise nixl_error(self.refusal(code).status, self.backend, f"run {name}")

    def create(self, kind: str, *arguments: Any, call: str = "") -> int:
        """The handle of something that lasts until `close`."""
        handle, waits = ctypes.c_uint64(), kind in ("agent", "backend")
        self.call(call or f"create_{kind}", *arguments, ctypes.byref(handle), waits=waits)
        self._owned.append((kind, handle.value))
        return handle.value

    def describe(self, entries: int, address: int, nbytes: int, number: int, key: str = "") -> int:
        """Make this the only entry of a registration list."""
        name = key.encode()
        self.call("reg_dlist_clear", entries)
        self.call("reg_dlist_add_desc", entries, address, nbytes, number, name, len(name))
        return entries

    def refusal(self, code: int) -> Refusal:
        return Refusal(self.backend, _STATUSES.get(code, NixlStatus.UNKNOWN))

    def close(self) -> None:
        self._destroy_owned()

    def _destroy_owned(self) -> None:
        while self._owned:
            kind, handle = self._owned.pop()
            self.call(f"destroy_{kind}", handle, waits=kind == "agent")
