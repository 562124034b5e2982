"""Ends things at the interpreter's exit, in an order that does not depend on which began first."""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Callable
from enum import IntEnum


class ExitTurn(IntEnum):
    GROUPS = 0  # their reads must not fail before they have left
    BACKENDS = 1


_turns: dict[Callable[[], None], ExitTurn] = {}


def call_at_exit(end: Callable[[], None], turn: ExitTurn) -> None:
    _turns[end] = turn
    atexit.unregister(_end_all)
    atexit.register(_end_all)  # the last is called first: before the libraries loaded so far end


def cancel_at_exit(end: Callable[[], None]) -> None:
    _turns.pop(end, None)


def _end_all() -> None:
    turns = _turns.copy()
    with contextlib.ExitStack() as stack:  # so that an error in one spares no other
        for end in sorted(turns, key=turns.__getitem__, reverse=True):
            stack.callback(end)
