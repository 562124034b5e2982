"""Where a Loader is in its epochs, and that as JSON."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from damacy.errors import InvalidArgument
from damacy.training.field import is_integer

_VERSION = 1


class Identity(NamedTuple):
    sampling: str  # a digest of all that decides the samples
    locations: str  # of the arrays' URIs


def digest(value: object) -> str:
    hashed = hashlib.sha256()

    def add(part: object) -> None:
        if isinstance(part, np.ndarray):
            add(part.shape)
            hashed.update(part.astype(part.dtype.newbyteorder("<")).tobytes())
        elif isinstance(part, tuple | list):
            hashed.update(b"[%d" % len(part))
            for each in part:
                add(each)
        else:
            hashed.update(ascii(part).encode() + b",")

    add(value)
    return hashed.hexdigest()[:16]


@dataclass
class Place:
    epoch: int = 0
    position: int = 0  # samples handed out, by all ranks together
    finished: bool = False
    resuming: bool = False  # the next pass goes on from `position`
    pinned: bool = False  # and stays in this epoch, even if nothing of it is left

    def with_epoch(self, epoch: int) -> Place:
        if self.resuming and epoch == self.epoch:
            return Place(epoch, self.position, self.finished, resuming=True, pinned=True)
        return Place(epoch)

    def next_pass(self) -> Place:
        if self.finished and not self.pinned:
            return Place(self.epoch + 1)
        return (
            Place(self.epoch, self.position, self.finished) if self.resuming else Place(self.epoch)
        )

    def saved(self, identity: Identity) -> dict[str, Any]:
        place = {"epoch": self.epoch, "position": self.position, "finished": self.finished}
        return {"version": _VERSION, **place, **identity._asdict()}


def restored(state: Any, identity: Identity, total: int | None, moved: bool) -> Place:
    def refusal(problem: str) -> InvalidArgument:
        return InvalidArgument(f"the state {problem}", "load_state_dict")

    if not isinstance(state, Mapping) or not is_integer(state.get("version")):
        raise refusal("has no version; pass what Loader.state_dict() returned")
    if state["version"] != _VERSION:
        raise refusal(f"has version {state['version']}, not {_VERSION}; upgrade damacy")
    if state.get("sampling") != identity.sampling:
        raise refusal(
            "is from another data set or sampler: the arrays' number or shapes, the seed, n or"
            " another setting differs; restore those, or start an epoch with set_epoch"
        )
    if state.get("locations") != identity.locations and not moved:
        raise refusal(
            "is from another data set: the arrays have other URIs, or another order; if they are"
            " the same arrays in a new place, pass moved=True"
        )
    epoch, position, finished = state.get("epoch"), state.get("position"), state.get("finished")
    counts = all(is_integer(count) and count >= 0 for count in (epoch, position))  # type: ignore[operator]
    if not (counts and isinstance(finished, bool)) or state["position"] > (total or 2**62):
        raise refusal("is damaged: its epoch or position is not valid; use an earlier checkpoint")
    return Place(int(state["epoch"]), int(state["position"]), finished, resuming=True)
