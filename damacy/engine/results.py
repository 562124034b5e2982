"""What the engine delivers."""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING, NamedTuple

from damacy.agent import AgentError, BackendUnavailable
from damacy.agent.errors import AgentForked, TransferError
from damacy.agent.workers import ThreadRefused
from damacy.devices.interface import Slot
from damacy.errors import DamacyError, InvalidArgument, OutOfMemory, ShutdownError, StorageError

if TYPE_CHECKING:
    from damacy.engine.planner import BatchRequest


class Finished(NamedTuple):
    request: BatchRequest
    slot: Slot


class Failed(NamedTuple):
    """A batch that cannot be read. The engine goes on with the next."""

    request: BatchRequest
    error: DamacyError


def interrupted(by: BaseException) -> ShutdownError:
    cause = "Ctrl-C" if isinstance(by, KeyboardInterrupt) else type(by).__name__
    return ShutdownError(f"{cause} interrupted the pipeline; make a new one")


def typed(error: Exception) -> DamacyError:
    traceback.clear_frames(error.__traceback__)  # else the error keeps their memory allocated
    if isinstance(error, DamacyError):
        return error
    result: DamacyError
    if isinstance(error, BackendUnavailable):
        result = InvalidArgument(str(error))
    elif isinstance(error, AgentForked):
        result = ShutdownError(str(error))
    elif isinstance(error, ThreadRefused):
        result = OutOfMemory(str(error))
    elif isinstance(error, AgentError):
        result = StorageError(str(error))
        result.is_outage = isinstance(error, TransferError) and error.is_outage
    elif isinstance(error, MemoryError):
        result = OutOfMemory(f"the host is out of memory ({error}); use smaller batches")
    else:
        result = DamacyError(f"internal error, please report it: {error!r}")
    result.__cause__ = error
    return result
