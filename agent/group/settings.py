"""What a rank joins a group with, and the group's errors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from damacy.agent.errors import AgentClosed, AgentError, BackendUnavailable

MAX_WORLD_SIZE = 1 << 16
NODE_SCHEME = "node"
CACHE = "cache"  # as stats name the mover of bytes from the node's cache
TRANSPORTS = "UCX", "LIBFABRIC"


class GroupError(BackendUnavailable):
    """The group cannot form, or its ranks disagree."""


class PeerError(AgentError):
    """A peer did not give what it was asked for. Another try may do better."""


class ReadStuck(PeerError):
    """A read of a peer's memory was given up, and may still land."""


class StoreUnreachable(AgentError):
    """No endpoint of the store answered."""


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    """As `damacy.RankGroup`, with what the environment says filled in."""

    name: str
    rank: int
    world_size: int
    job: str = ""
    endpoints: tuple[str, ...] = ()  # none if all ranks are on this node
    namespace: str = "/nixl/agents/"
    data: tuple[str, ...] = ()
    exports: Mapping[str, str] = field(default_factory=dict)
    transport: str = "UCX"
    join_timeout_s: float = 300.0
    peer_timeout_s: float = 2.0
    lease_s: int = 10
    linger_s: float = 60.0

    @property
    def patience_s(self) -> float:
        """With a peer that is alive, but completes nothing: its storage may be stuck."""
        return 10 * self.peer_timeout_s


def check_wanted(is_wanted: Callable[[], bool]) -> None:
    if not is_wanted():
        raise AgentClosed("it was closed while it joined the group")


def missing_ranks(settings: GroupSettings, arrived: Container[int], where: str) -> str:
    """The error of a join that has timed out. It names the ranks as in "1, 4-7"."""
    missing = (rank for rank in range(settings.world_size) if rank not in arrived)
    spans = []
    for _, pairs in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    job = f" and job={settings.job!r}" if settings.job else ""
    return (
        f"after {settings.join_timeout_s:g} s, these of {settings.world_size} ranks are missing:"
        f" {', '.join(spans)}; check that they run {where}, with this name{job}, or raise"
        " join_timeout_s"
    )
