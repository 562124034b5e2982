"""What the engine delivers."""

from __future__ import annotations

from typing import NamedTuple

from damacy.devices.interface import Slot
from damacy.errors import DamacyError, ShutdownError
from damacy.plan.request import BatchRequest


class Finished(NamedTuple):
    """A batch that lies complete in its slot."""

    request: BatchRequest
    slot: Slot


class Failed(NamedTuple):
    """A batch that cannot be read. The engine goes on with the next."""

    request: BatchRequest
    error: DamacyError


Result = Finished | Failed | DamacyError  # the last ends the engine


def interrupted(by: BaseException) -> ShutdownError:
    cause = "Ctrl-C" if isinstance(by, KeyboardInterrupt) else type(by).__name__
    return ShutdownError(f"{cause} interrupted the pipeline; make a new one")
