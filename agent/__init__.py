"""Moves byte ranges of files and objects into registered memory, through NIXL.

import numpy as np
from damacy.agent import Agent
from damacy.plugins import select_backend

buffer = np.zeros(4096, np.uint8)
with Agent(select_backend) as agent:
    region = agent.register(buffer)
    agent.read("data/c/0/0", [(512, 4096, 0)], region).wait()
"""

from damacy.agent.agent import Agent
from damacy.agent.backend import Backend, Blob, Settings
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
    "Backend",
    "BackendUnavailable",
    "Blob",
    "MemoryKind",
    "Region",
    "Settings",
    "Transfer",
    "TransferError",
    "TransferTimeout",
]
