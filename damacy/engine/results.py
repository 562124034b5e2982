"""What the engine delivers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from damacy.device import Slot
from damacy.errors import DamacyError

if TYPE_CHECKING:
    from damacy.engine.planner import Request


class Finished(NamedTuple):
    request: Request
    slot: Slot


class Failed(NamedTuple):
    """A batch that cannot be read. The engine goes on with the next."""

    request: Request
    error: DamacyError
