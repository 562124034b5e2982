"""Notices what Lightning does not tell a loader, so that only the call stack shows it.

From a loader without a length, it takes batches one ahead: the first before it calls `set_epoch`,
and it saves the loader's state while a batch is still waiting for its step. And it does not load
the state from a checkpoint of an epoch's end.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

_SETUP = "_FitLoop.setup_data"


class Prefetch(NamedTuple):
    """What is known of a Lightning loop that takes batches one ahead."""

    epoch: int | None = None  # that Lightning is about to name, if it has not done so yet
    has_loaded_state: bool = False

    def epoch_to_set(self, present: int) -> int | None:
        """A loaded state holds, unless Lightning is past its epoch."""
        is_behind = self.epoch is not None and self.epoch <= present
        return None if self.has_loaded_state and is_behind else self.epoch


def find_prefetch() -> Prefetch | None:
    """Find out whether Lightning's prefetcher is asking for a pass's first batch."""
    if _caller("_PrefetchDataFetcher.__iter__") is None:
        return None
    if (loop := _caller(_SETUP)) is None:
        return Prefetch()
    return Prefetch(loop.epoch_progress.current.processed, loop.restarting)


def find_unloaded_state(loader: object) -> dict[str, Any] | None:
    """Find the loader's state in a checkpoint from which Lightning does not load it.

    For a loader whose samples come from an iterator, which goes on from epoch to epoch.
    """
    if (loop := _caller(_SETUP)) is None or loop.trainer.reload_dataloaders_every_n_epochs:
        return None
    if not (states := loop._combined_loader_states_to_load) or loop._combined_loader is None:
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    pairs = zip(stateful, states, strict=False)
    state = next((state for each, state in pairs if each is loader), None)
    return state if state and not state.get("finished") else None


def _caller(method: str) -> Any:
    """Return the object whose `method` has led to this call, or None."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != method:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
