"""The interface of a transport that carries messages and bytes between ranks."""

from __future__ import annotations

from typing import Protocol

from damacy.agent.arrays import Ints2
from damacy.agent.memory import Region

MAX_READS = 256  # in flight


class Link(Protocol):
    """For one thread, except `wake`. A call that fails raises PeerError."""

    def register(self, region: Region) -> None: ...

    def deregister(self, region: Region) -> None:
        """No read into it may be in flight."""

    def metadata(self) -> bytes:
        """What a peer needs to reach this link, and the regions registered so far."""

    def connect(self, peer: str, metadata: bytes) -> None: ...

    def disconnect(self, peer: str) -> None:
        """No read of that peer may be in flight."""

    def send(self, peer: str, message: bytes) -> None: ...

    def receive(self, max_bytes: int) -> list[tuple[str, bytes]]:
        """The messages that `wait` has seen, each with its sender. Longer ones are dropped."""

    def read(self, peer: str, spans: Ints2, base: int) -> int:
        """Start to read rows of (address, length, target from `base`). It cannot be called off."""

    def wait(self, timeout_s: float) -> list[tuple[int, str]]:
        """For a message, a `wake` or the end of reads. Returns those, and why each failed."""

    def wake(self) -> None: ...

    def close(self) -> None:
        """No read may be in flight."""
