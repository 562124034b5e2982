"""What a rank joins a group with, and the group's errors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from damacy.agent.errors import AgentError, BackendUnavailable

NODE_SCHEME = "node"
CACHE = "cache"  # as stats name the mover of bytes from the rank's own cache
TRANSPORTS = "UCX", "LIBFABRIC"


class GroupError(BackendUnavailable):
    """The group cannot form, or its ranks disagree."""


class PeerError(AgentError):
    """A peer did not give what it was asked for. Another try may do better."""


class StoreUnreachable(AgentError):
    """No endpoint of the store answered."""


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    """As `damacy.RankGroup`, with nothing left out."""

    name: str
    job: str
    rank: int
    world_size: int
    endpoints: tuple[str, ...]
    namespace: str
    data: tuple[str, ...]
    exports: Mapping[str, str]
    transport: str
    join_timeout_s: float
    peer_timeout_s: float
    lease_s: int
    linger_s: float

    @property
    def patience_s(self) -> float:
        """With a peer that is alive, but completes nothing: its storage may be stuck."""
        return 10 * self.peer_timeout_s
