"""The errors that the agent and its backends raise."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class AgentError(RuntimeError):
    """Base of the agent's errors."""


class AgentClosed(AgentError):
    """The agent, or one of its pools, was closed."""


class AgentForked(AgentError):
    """This process is a fork of one that had used what does not survive a fork."""


class BackendUnavailable(AgentError):
    """No backend serves the URI, or the one that does cannot start."""


class TransferError(AgentError):
    """Bytes could not be read. The message names the URI and the cause.

    With `is_outage`, the store is at fault and not this blob, so another would fare no better.
    """

    is_outage = False


class AccessDenied(TransferError):
    """The store refused the request. It may say so of an absent key, too."""


class BlobChanged(TransferError):
    """The blob is no longer the version that was looked up."""


class StoreDown(TransferError):
    """The store cannot be reached, or fails requests whatever their key."""

    is_outage = True


class TransferTimeout(TransferError):
    """A deadline passed. The transfer may still write to its buffer."""

    is_outage = True


class NixlStatus(Enum):
    """The statuses other than success, with the names that NIXL gives them."""

    IN_PROGRESS = "NIXL_IN_PROG"
    NOT_POSTED = "NIXL_ERR_NOT_POSTED"
    INVALID_PARAM = "NIXL_ERR_INVALID_PARAM"
    BACKEND = "NIXL_ERR_BACKEND"
    NOT_FOUND = "NIXL_ERR_NOT_FOUND"
    MISMATCH = "NIXL_ERR_MISMATCH"
    NOT_ALLOWED = "NIXL_ERR_NOT_ALLOWED"
    REPOST_ACTIVE = "NIXL_ERR_REPOST_ACTIVE"
    UNKNOWN = "NIXL_ERR_UNKNOWN"
    NOT_SUPPORTED = "NIXL_ERR_NOT_SUPPORTED"
    REMOTE_DISCONNECT = "NIXL_ERR_REMOTE_DISCONNECT"
    CANCELED = "NIXL_ERR_CANCELED"


class NixlError(TransferError):
    """NIXL failed a call. `nixl_error` makes one that says why."""

    status = NixlStatus.UNKNOWN
    backend = ""


_FILES = {
    NixlStatus.BACKEND: "the file is shorter than expected, or its disk or mount failed the read",
    NixlStatus.IN_PROGRESS: "the disk or mount does not respond",
}
_GDS = _FILES | {
    NixlStatus.BACKEND: "cuFile refuses the filesystem, or udev has no record of its disk",
}
_OBJECTS = {
    NixlStatus.BACKEND: "the server refused the request or could not be reached",
    NixlStatus.IN_PROGRESS: "the server has stalled",
}
_PEERS = {
    NixlStatus.BACKEND: "the peer has exited, or no transport reaches it",
    NixlStatus.IN_PROGRESS: "the peer is frozen, or a firewall drops its packets",
    NixlStatus.NOT_FOUND: "the peer has left, or has not registered that memory",
    NixlStatus.NOT_ALLOWED: "a peer restarted under a name that is still loaded",
}
_CAUSES_BY_BACKEND = {
    "POSIX": _FILES,
    "GDS_MT": _GDS,
    "OBJ": _OBJECTS,
    "AZURE_BLOB": _OBJECTS,
    "UCX": _PEERS,
    "LIBFABRIC": _PEERS,
}
_CAUSES = {
    NixlStatus.IN_PROGRESS: "the other side does not respond",
    NixlStatus.INVALID_PARAM: "this NIXL release rejects a parameter, an address or a length",
    NixlStatus.NOT_FOUND: "the plugin is missing, or the memory or file is not registered",
    NixlStatus.MISMATCH: "the two sides differ in their ranges, or in their NIXL release",
    NixlStatus.NOT_ALLOWED: "the call conflicts with what is already registered or loaded",
    NixlStatus.NOT_SUPPORTED: "this build of the plugin lacks the feature or the kind of memory",
    NixlStatus.REMOTE_DISCONNECT: "the peer has exited, or the network to it is down",
    NixlStatus.CANCELED: "the connection was closed during the transfer",
}
_NO_KNOWN_CAUSE = "set NIXL_LOG_LEVEL=WARN to see NIXL's reason"


def nixl_error(
    status: NixlStatus | Exception, backend: str, action: str, cause: str | None = None
) -> NixlError:
    """For a status, or for an exception of NIXL's Python bindings.

    `action` completes "cannot", and names the URI or peer: "read s3://bucket/key". `cause` takes
    the place of the usual one, where the caller knows better.
    """
    if not isinstance(status, NixlStatus):
        text = str(status)
        status = next((each for each in NixlStatus if each.value in text), NixlStatus.UNKNOWN)
    likely = (_CAUSES | _CAUSES_BY_BACKEND.get(backend, {})).get(status)
    cause = cause or (f"most likely {likely}" if likely else _NO_KNOWN_CAUSE)
    verb = "is stuck in" if status is NixlStatus.IN_PROGRESS else "reports"
    error = NixlError(f"cannot {action}: NIXL's {backend} backend {verb} {status.value}; {cause}")
    error.status, error.backend = status, backend
    return error


class Refusal(NamedTuple):
    """NIXL failed a read, and did not say which range or why. Reading again another way tells."""

    backend: str
    status: NixlStatus

    def of(self, uri: str) -> NixlError:
        return nixl_error(self.status, self.backend, f"read {uri}")

    def explained_by(self, cause: TransferError) -> TransferError:
        text = f"{cause} (NIXL's {self.backend} backend: {self.status.value})"
        error: TransferError
        if isinstance(cause, AccessDenied | BlobChanged):
            error = type(cause)(text)
        else:
            error = NixlError(text)
            error.status, error.backend = self.status, self.backend
        error.is_outage = cause.is_outage
        return error
