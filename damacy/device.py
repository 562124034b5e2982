"""What the engine asks of a device. `cpu/` and `cuda/` each provide one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from damacy.agent import Region

if TYPE_CHECKING:
    from damacy.formats.metadata import Bytes
    from damacy.plan.tables import Fault, Limits, Work


class StagedWave(NamedTuple):
    """A wave in the device's staging memory, ready to run."""

    address: int
    fetched_bytes: int
    work: Work
    decoded_bytes: int
    host_bytes: int
    host_decoded: list[tuple[int, Bytes]]  # with their offsets in that space


class Mark(NamedTuple):
    """A point in the user's GPU work: a CUDA event, or the present end of a stream."""

    kind: Literal["event", "stream"]
    handle: int
    owner: object = None


class Slot(ABC):
    """The memory of one batch. It is freed when the last reference to it goes."""

    address: int
    ready_stream: int
    dlpack_device: tuple[int, int]

    @abstractmethod
    def wait_for(self, mark: Mark) -> None:
        """Keep the next batch from being written before `mark`."""

    @abstractmethod
    def wait_for_readers(self, streams: Iterable[int]) -> None:
        """The same for streams that the batch was exported to, which may be gone by now."""


# Waits for the end of a step. Gives the first of its chunks that is damaged, if any.
Outcome = Callable[[], "tuple[int, Fault] | None"]


class Run(ABC):
    """One wave on a device. Steps run in the order of their calls, across waves too."""

    @abstractmethod
    def decode(self) -> None:
        """Start what can be done before a slot is free."""

    @abstractmethod
    def assemble(self, sources: range, slot: Slot) -> Outcome:
        """Write these chunks' placements. When the wave's last chunk is done, so is the wave."""


class Device(ABC):
    label: int | Literal["cpu"]
    limits: Limits
    staging: Region  # host memory that waves are fetched into
    staging_waves: int
    regions: list[Region]  # all that the agent may fill
    slots: list[Slot]
    cpus: frozenset[int]  # near the device; empty for any
    committed_bytes: int

    @abstractmethod
    def upload(self, wave: StagedWave) -> Run:
        """May block while earlier waves hold the device's memory."""

    @abstractmethod
    def stop(self) -> None:
        """Wake all who wait."""

    @abstractmethod
    def close(self, deadline: float) -> None:
        """Free everything but the slots that users still hold. No step may be running."""
