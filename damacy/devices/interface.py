"""What the engine asks of a device. `cpu/` and `cuda/` each provide one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

from damacy.agent import Region
from damacy.agent.arrays import Ints2, Records
from damacy.agent.memory import allocate_host
from damacy.devices.budget import Budget
from damacy.errors import DamacyError
from damacy.formats.metadata import Bytes
from damacy.plan.decoding import Decoding
from damacy.plan.tables import Fault, Limits, Work

# At first, the read-ahead ring holds so many waves: one in upload, one ready, and two in flight.
RING_WAVES = 4
WAVES_AHEAD = 3  # that are packed, and still need their host memory


class AssemblyStep(NamedTuple):
    """The part of a wave that goes into one batch."""

    sources: range
    placements: range
    largest_placement: int  # voxels
    output_bytes: int


class StagedWave(NamedTuple):
    """A wave whose bytes have been fetched and whose tables are written, ready to run."""

    tables: Bytes  # holds `work` from its start, with room after it
    has_pinned_tables: bool
    fetched_bytes: int  # that the moves and `unpinned` span
    work: Work
    steps: list[AssemblyStep]
    moves: list[Ints2]  # see plan/waves.py
    decoded_bytes: int
    longest_stream: int  # decoded
    unpinned: list[tuple[int, Bytes]]  # more of the fetched bytes, each with its offset
    release: Callable[[], None]  # the device calls it when it has done with the host's memory


class Mark(NamedTuple):
    """A point in the user's GPU work: a CUDA event, or the present end of a stream."""

    kind: Literal["event", "stream"]
    handle: int
    owner: object = None


class Slot(ABC):
    """The memory of one batch, or of a bundle. It is freed when the last reference to it goes."""

    address: int
    ready_stream: int
    dlpack_device: tuple[int, int]

    @abstractmethod
    def note_export(self, address: int, stream: int) -> None:
        """Note that the batch at `address` goes to a reader, who has named this stream."""

    @abstractmethod
    def wait_for(self, address: int, mark: Mark) -> None:
        """Note that the readers of the batch at `address` are done at `mark`, on any stream."""

    @abstractmethod
    def copy(self, address: int, nbytes: int, to_host: bool) -> Region:
        """Copy these bytes into new memory. The copy is complete on return."""


# Waits for the end of a step. Gives the first of its chunks that is damaged, if any.
Outcome = Callable[[], "tuple[int, Fault] | None"]


class WaveRun(ABC):
    """One wave on a device. Steps run in the order of their calls, across waves too."""

    @abstractmethod
    def upload_ahead(self) -> None:
        """Start what need not wait for the last wave, which has started and still lacks steps."""

    @abstractmethod
    def start(self, await_next_step: Callable[[], bool] | None) -> None:
        """Start what can be done before a slot is free. The waves before must have all started.

        Behind long training steps, `await_next_step` returns shortly before one more of them ends,
        or with False if there is no time to spare.
        """

    @abstractmethod
    def assemble(self, number: int, slot: Slot) -> Outcome:
        """Start a step, after the slot's last readers. When the last is done, so is the wave."""


class DirectStaging(ABC):
    """GPU memory that storage fills without the host, and its twin in pinned host memory."""

    region: Region
    host: Region

    @abstractmethod
    def reveal_framing(self, ranges: Ints2) -> None:
        """Copy the headers within these ranges (see plan/waves.py) to the host's twin."""

    @abstractmethod
    def reveal(self, address: int, nbytes: int) -> None:
        """Fill these bytes of the host's twin."""


class Device(ABC):
    """Decodes waves and assembles them into slots. The CPU and CUDA each have one."""

    label: int | Literal["cpu"]
    budget: Budget
    limits: Limits
    decoding: Decoding
    direct: DirectStaging | None = None
    gpu_cache: Region | None = None  # for decoded chunks, in the device's own memory
    slots: list[Slot]
    box_scratch: Slot | None = None  # a batch that is resampled is assembled here first
    cpus: frozenset[int]  # near the device; empty for any
    niceness = 0  # of the threads that read files or decode for it
    committed_bytes: int

    def allocate_pinned(self, nbytes: int) -> Region:
        """Return new host memory that the device reads at full speed, until it is closed."""
        return allocate_host(nbytes)

    def pin(self, region: Region) -> None:  # noqa: B027
        """Let the device read this host memory likewise. Its content stays as it is."""

    @abstractmethod
    def plan_run(self, wave: StagedWave) -> WaveRun:
        """Do the host's part of a wave. Runs start in the order in which they were planned."""

    @abstractmethod
    def resample(self, table: Records, slot: Slot, assembled: Outcome) -> Outcome:
        """Fill the slot from `box_scratch`, as plan/resampling.py says.

        It runs after the batch's last step, whose outcome is `assembled`, and before later steps.
        """

    def fatal_error(self, in_flight: range, suspect: bool) -> DamacyError | None:
        """Return an error if the device has died, which spoils finished batches too.

        It is cheap unless `suspect`.
        """
        return None

    @abstractmethod
    def stop(self) -> None:
        """Wake all who wait."""

    @abstractmethod
    def close(self, deadline: float) -> None:
        """Free everything but the slots that users still hold. No step may be running."""
