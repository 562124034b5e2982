"""What a tier of the chunk store must do; and storage, which lies below them all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints, Ints2, ints
from damacy.agent.backend import Failures
from damacy.agent.chunks.pieces import Pieces, Reads
from damacy.agent.compiled import align_direct_reads, merge_reads
from damacy.agent.errors import TransferError
from damacy.agent.memory import MemoryKind, Region
from damacy.agent.transfer import Transfer

Read = Callable[[Reads], Transfer]
# Each with a table of its rows, whose first columns are BLOB and OFFSET.
Transfers = list[tuple[Ints2, Transfer]]


class TierGaveUp(TransferError):
    """A tier can neither deliver nor pass the read on. Ask again with `CacheUse.NONE`."""


class Tier(ABC):
    """Copies bytes that it has to their targets, and leaves the rest to the tiers below it."""

    mover = ""  # as a transfer names the bytes that came from it
    # While it has nearly all that is asked for: what a request costs, in place of storage's cost.
    request_bytes: int | None = None

    @abstractmethod
    def read(self, reads: Reads, below: Read) -> Transfer:
        """Start to read, without blocking. Failures count the rows of `reads`.

        It may lengthen a row in place by its gap, within its piece. `keep` then sees that too.
        """

    def register(self, region: Region) -> None:  # noqa: B027
        """Take note of a block of the ring, before any read into it."""

    def keep(self, reads: Reads) -> None:  # noqa: B027
        """See rows that have landed and are surely of their version, unless it gave them all."""

    def discard(self, reads: Reads) -> None:  # noqa: B027
        """Never give these bytes again: they are whole pieces that may be damaged."""

    def stop(self) -> None:  # noqa: B027
        """Drop the work that has not started, and wake all who wait."""

    def join(self, deadline: float) -> bool:
        """Wait for the rest to end. False if some still ran at `deadline`."""
        return True


class Held(ABC):
    """What a memory tier has of some pieces. Its arrays have a row for each, from the first."""

    addresses: Ints  # where the whole piece lies once the transfers have ended; 0 for nowhere
    is_hit: Ints  # this rank reads nothing for it
    transfers: Transfers
    hits_have_decoded = False  # else they may only have landed

    @abstractmethod
    def confirm(self, rows: range) -> tuple[int, int]:
        """Note that these pieces have decoded. Returns how many were hits, and how many not."""

    @abstractmethod
    def reject(self, damaged: Sequence[int]) -> None:
        """Note that the rest never will, and never give the damaged ones again."""


class MemoryTier(ABC):
    """Holds whole pieces in one pinned region, where they are used without a copy."""

    @abstractmethod
    def hold(self, pieces: Pieces, rows: range, below: Read) -> Held:
        """Find these pieces, and start to read those that there is room for, without blocking."""


def read_storage(agent: Agent, reads: Reads) -> Transfer:
    """Start to read from storage, with one request for each run of neighbouring rows."""
    blobs, longest = reads.source.blobs, agent.settings.max_read_bytes
    merged, firsts = merge_reads(reads.table, longest)
    if reads.region.kind is MemoryKind.GPU:
        align_direct_reads(merged, ints(blob.size for blob in blobs))
    return agent.gather(blobs, merged, reads.region).then(partial(_of_each_row, firsts))


def _of_each_row(firsts: Ints, merged: Failures) -> Failures:
    return {
        row: error for run, error in merged.items() for row in range(firsts[run], firsts[run + 1])
    }
