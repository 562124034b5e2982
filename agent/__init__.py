"""Moves byte ranges of files and objects into registered memory, through NIXL.

docs/agent.md shows its use.
"""

from damacy.agent.agent import Agent
from damacy.agent.backend import Backend as Backend  # for plugins/, and not public
from damacy.agent.backend import Blob, Settings
from damacy.agent.errors import (
    AgentClosed,
    AgentError,
    BackendUnavailable,
    TransferError,
    TransferTimeout,
)
from damacy.agent.memory import MemoryKind, Region
from damacy.agent.transfer import Transfer

__all__ = [
    "Agent",
    "AgentClosed",
    "AgentError",
    "BackendUnavailable",
    "Blob",
    "MemoryKind",
    "Region",
    "Settings",
    "Transfer",
    "TransferError",
    "TransferTimeout",
]
