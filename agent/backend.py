"""What a storage backend does for the agent."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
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


class Blob(NamedTuple):
    """A file or object, as it was when first seen."""

    uri: str
    size: int
    version: Hashable  # changes when the blob is replaced, as far as the backend can tell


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


@dataclass(frozen=True, kw_only=True)
class Settings:
    threads: int | None = None  # per backend; None leaves it to the backend
    max_read_bytes: int = 8 << 20  # a longer range is split
    timeout_s: float | None = 300.0  # of a transfer, from its start
    cpus: frozenset[int] = frozenset()  # where I/O threads run; empty for anywhere
    gds: bool = False  # read files with GPUDirect Storage
    storage_options: Mapping[str, object] = field(default_factory=dict, repr=False)


class Backend(ABC):
    """One way to reach storage. It declares what it can do; the agent never asks which it is."""

    name: ClassVar[str]
    memory: ClassVar[frozenset[MemoryKind]]  # what it can read into
    request_bytes: ClassVar[int]  # this many unwanted bytes cost about as much as one request

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def register(self, region: Region) -> None:
        """Called once for each region of a kind in `memory`, before any read into it."""

    @abstractmethod
    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        """Look blobs up. None means truly absent, and never just unreachable."""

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
