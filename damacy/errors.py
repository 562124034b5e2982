"""The errors that damacy raises."""

from __future__ import annotations

import inspect
import traceback
from contextlib import suppress
from enum import IntEnum
from typing import Any, ClassVar, TypeVar

from damacy.agent import AgentError, BackendUnavailable
from damacy.agent.errors import AgentForked, TransferError
from damacy.agent.workers import ThreadRefused

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Status(IntEnum):
    """The kinds of fault, as the C library numbers them. Each error's `status` is one."""

    OK = 0
    AGAIN = 1
    INVAL = 2
    NOTFOUND = 3
    DTYPE = 4
    RANK = 5
    IO = 6
    DECODE = 7
    CUDA = 8
    OOM = 9
    BUDGET = 10
    SHUTDOWN = 11


class DamacyError(RuntimeError):
    """The base of damacy's errors. A malformed argument is a ValueError or TypeError instead.

    Args:
        message: The cause and the remedy.
        what: The call that met the fault; by default "pop".

    Attributes:
        status: The kind of fault, as a Status.
        what: As given.
        record: For the error of a batch, what `damacy replay` takes as a JSON file; else None.
    """

    status: ClassVar[Status] = Status.INVAL
    record: dict[str, Any] | None = None

    def __init__(self, message: str = "", what: str = "pop") -> None:
        super().__init__(printable(message))
        self.what = what


class TryAgain(DamacyError):
    """Nothing is pushed or in flight. Not terminal."""

    status = Status.AGAIN


class InvalidArgument(DamacyError):
    """A box, URI or setting that cannot be honoured."""

    status = Status.INVAL


class NotFound(DamacyError):
    """There is no array at the URI."""

    status = Status.NOTFOUND


class DtypeMismatch(DamacyError):
    """The array's type cannot be delivered as the requested one."""

    status = Status.DTYPE


class RankMismatch(DamacyError):
    """A box, the sample shape and the array disagree on the number of axes."""

    status = Status.RANK


class StorageError(DamacyError):
    """Bytes could not be read. With `is_outage`, the store is at fault and not this sample."""

    status = Status.IO
    is_outage = False


class DecodeError(DamacyError):
    """Metadata, a shard index or a chunk is damaged, or in a format that is not supported."""

    status = Status.DECODE


class NativeCudaError(DamacyError):
    """The CUDA driver or nvCOMP reported a failure."""

    status = Status.CUDA


class OutOfMemory(DamacyError):
    """The machine could not provide the memory that the budget allows."""

    status = Status.OOM


class BudgetExceeded(DamacyError):
    """The work does not fit the memory budget or a stated limit."""

    status = Status.BUDGET


class ShutdownError(DamacyError):
    """The pipeline is closed, or has stopped at an earlier error."""

    status = Status.SHUTDOWN


class PoolStarved(DamacyError):
    """No batch was ready within `pop_timeout_s`. Not terminal."""

    status = Status.SHUTDOWN


_Error = TypeVar("_Error", bound=DamacyError)


def raised_again(error: _Error, what: str) -> _Error:
    """Copy an error for another call to raise, so that tracebacks do not pile up on one."""
    copy = type(error)(str(error), what)
    vars(copy).update(vars(error), what=what)
    copy.__cause__ = error.__cause__
    return copy


def typed(error: Exception) -> DamacyError:
    """Turn any error into the DamacyError that the user gets."""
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


def clear_callers(error: Exception) -> None:
    """Clear the calls that led to an error which waits its turn, since they hold batches."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    with suppress(RuntimeError):  # the rest are still running
        while frame and not frame.f_code.co_flags & _RESUMABLE:
            returned, frame = frame, frame.f_back
            returned.clear()


def printable(text: str) -> str:
    """Escape control characters: paths and metadata end up in terminals."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
