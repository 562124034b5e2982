"""The interface that a storage backend gives the agent."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from damacy.agent.errors import TransferError
from damacy.agent.memory import MemoryKind, Region

# A table of ranges is int64, with these columns: index into a list of blobs, offset in that
# blob, length, and offset in the region that receives it.
BLOB, OFFSET, LENGTH, TARGET = range(4)
Ranges = NDArray[np.int64]
Failures = dict[int, TransferError]  # by row of the table


class Version(NamedTuple):
    """What tells a blob from an earlier one of the same size.

    Another `tag` means that it has changed. Another `touched` or `inode` means only that it may
    have: a file gets those from `chmod` too, and from a FUSE or SMB mount for no reason at all.
    """

    tag: int | str  # an ETag, or a file's mtime; 0 if there is none
    touched: int = 0  # a file's ctime, which no tool can set; without an ETag, Last-Modified
    inode: int = 0
    is_weak: bool = False  # it could change and keep this version


NO_VERSION = Version(0, is_weak=True)
SAME_SECOND_S = 3  # a time in whole seconds is weak for so long; FAT counts in twos


class Blob(NamedTuple):
    """A file or object, with the size in bytes and the version that a lookup found."""

    uri: str
    size: int
    version: Version

    def has_changed(self, size: int, version: Version) -> bool:
        """For certain. Some servers give an ETag in one kind of reply and not in another."""
        before, now = self.version.tag, version.tag
        return size != self.size or bool(before and now and before != now)

    def may_have_changed(self, version: Version) -> bool:
        return self.version.is_weak or version != self.version


class Outcome(Protocol):
    """As much of a Future as a transfer needs."""

    def done(self) -> bool: ...

    def result(self, timeout: float | None = None) -> Failures: ...


class Job(NamedTuple):
    """Some rows of a table, on their way. Failures count rows from `first_row`."""

    first_row: int
    outcome: Outcome
    mover: str  # what moves the bytes, as stats name it
    rerouted: Mapping[str, int] = {}  # bytes that other movers took over, complete at the end
    # Also complete at the end: for each blob, whether what was read may be of another version.
    doubted: bytes | bytearray = b""
    progress: Callable[[], object] = tuple  # its result changes while the job is not stuck


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Says how an agent's backends read.

    Args:
        threads: For each backend. Default: None, which leaves it to the backend.
        max_read_bytes: A longer range is split. Default: 8 MiB.
        timeout_s: How long a transfer may go without progress; None for ever. Default: 300.
        cpus: Where I/O threads run. Default: anywhere.
        gds: Read files with GPUDirect Storage. Default: False.
        storage_options: How object stores are reached. Default: none.
        niceness: How much nicer than the main thread those that read files are. Default: 0.
    """

    threads: int | None = None
    max_read_bytes: int = 8 << 20
    timeout_s: float | None = 300.0
    cpus: frozenset[int] = frozenset()
    gds: bool = False
    storage_options: Mapping[str, object] = field(default_factory=dict, repr=False)
    niceness: int = 0


class Backend(ABC):
    """One way to reach storage. It declares what it can do; the agent never asks which it is."""

    name: ClassVar[str]
    memory: ClassVar[frozenset[MemoryKind]]  # what it can read into
    # These two are asked for each batch, so a backend may change them as it measures its store.
    request_bytes: int  # this many unwanted bytes cost about as much as one request
    window_bytes = 0  # latency times bandwidth: with so many in flight, the store never idles

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def register(self, region: Region) -> None:
        """Called once for each region of a kind in `memory`, before any read into it."""

    def deregister(self, region: Region) -> None:  # noqa: B027
        """No read into it is under way. A backend that keeps regions lets go of this one."""

    @abstractmethod
    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        """Look blobs up. None means truly absent, and never just unreachable."""

    def stat_again(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        """As `stat`, with nothing taken from what the backend remembers."""
        return self.stat(uris)

    def forget_listings(self) -> None:  # noqa: B027
        """Take nothing that it remembers now for a later `stat`. This must not block."""

    def stat_to_read(self, uris: Sequence[str], nbytes: int) -> list[Blob | TransferError | None]:
        """As `stat`, for blobs that will be read whole, and should have at most `nbytes`.

        A backend may read them now, where that spares it a request.
        """
        return self.stat(uris)

    def server_of(self, uri: str) -> str:
        """Where a blob that was found lies, which its URI may not say. "" if it is not remote."""
        return ""

    @abstractmethod
    def fetch(self, uri: str, span: slice) -> tuple[Blob, bytes] | None:
        """`content[span]` of a blob, for metadata. None means truly absent."""

    @abstractmethod
    def children(self, uri: str, limit: int) -> list[str]:
        """Up to `limit` names of the folders directly under `uri`."""

    @abstractmethod
    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        """Start to read. A job ends when nothing of it can write any more.

        A range that fails does not keep the others from being read.
        """

    @abstractmethod
    def stop(self) -> None:
        """Drop the work that has not started, and wake all who wait."""

    @abstractmethod
    def join(self, deadline: float) -> bool:
        """Wait for the rest to end. False if some still ran at `deadline`."""
