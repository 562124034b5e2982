"""Notices when Lightning takes batches one ahead, as it does from a loader without a length.

It takes the first before it calls `set_epoch`, and saves the loader's state while a batch is
still waiting for its step. It tells a loader of neither, so only the call stack shows it.
"""

from __future__ import annotations

import inspect
from typing import NamedTuple


class Prefetch(NamedTuple):
    epoch: int | None  # that Lightning is about to name, if it has not done so yet


def find_prefetch() -> Prefetch | None:
    """For the caller that asks for a pass's first batch."""
    found, frame = None, inspect.currentframe()
    while frame:
        name = frame.f_code.co_qualname
        if name == "_PrefetchDataFetcher.__iter__":
            found = Prefetch(None)
        elif found and name == "_FitLoop.setup_data":
            return Prefetch(frame.f_locals["self"].epoch_progress.current.processed)
        frame = frame.f_back
    return found
