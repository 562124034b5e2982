"""A Loader's place in its epochs, as JSON."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from damacy.agent.arguments import is_integer
from damacy.diagnostics.log import log
from damacy.errors import InvalidArgument
from damacy.training.epochs import EpochPosition

_VERSION = 2  # 1 had no `order`


class SamplerIdentity(NamedTuple):
    """Digests that tell whether a state belongs to a loader."""

    sampling: str  # a digest of all that decides the samples
    locations: str  # of the arrays' URIs
    differs_in_version_1: bool = False  # which drew other samples, so its digest was another
    snapshots: tuple[tuple[str, str], ...] = ()  # each with its Icechunk repository first
    edges: str | None = None  # of how near to them rotated or zoomed samples may come


def digest(value: object) -> str:
    return full_digest(value)[:16]


def full_digest(value: object) -> str:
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
    return hashed.hexdigest()


def saved(place: EpochPosition, identity: SamplerIdentity, order: str | None) -> dict[str, Any]:
    """Build a state. `order` is a digest of the list of samples, if they are a list."""
    digests = {"sampling": identity.sampling, "locations": identity.locations, "order": order}
    state = {"version": _VERSION, **place._asdict(), **digests}
    optional = {"snapshots": _snapshot_ids(identity), "edges": identity.edges}
    return state | {key: value for key, value in optional.items() if value}


def restored(
    state: Any,
    identity: SamplerIdentity,
    total: int | None,
    moved: bool,
    order_now: Callable[[], object],
) -> tuple[EpochPosition, str | None]:
    """Check a state, and return its place and order.

    A list must be as it was when the state's loader was made, or as it was in its pass.
    """

    def refusal(problem: str) -> InvalidArgument:
        return InvalidArgument(f"the state {problem}", "load_state_dict")

    if not isinstance(state, Mapping) or not is_integer(state.get("version")):
        raise refusal("has no version; pass what Loader.state_dict() returned")
    if not 1 <= state["version"] <= _VERSION:
        raise refusal(f"has version {state['version']}, not {_VERSION}; upgrade damacy")
    if identity.snapshots and (problem := _other_snapshot(state.get("snapshots"), identity)):
        if not moved:
            raise refusal(f"{problem}, or pass moved=True to go on with the present one")
        log.warning("the state %s", problem)
    order = state.get("order")
    is_same = state.get("sampling") == identity.sampling or (order and order == order_now())
    is_migrated = not is_same and state["version"] == 1 and identity.differs_in_version_1
    if not (is_same or is_migrated):
        raise refusal(
            "is from another data set or sampler: the arrays' number or shapes, the seed, n or"
            " another setting differs; restore those, or start an epoch with set_epoch"
        )
    if state.get("edges", identity.edges) != identity.edges:
        raise refusal(
            "is from other fields: a field's pad or offsets differ, and so rotated or zoomed"
            " samples would lie elsewhere; restore those, or start an epoch with set_epoch"
        )
    if state.get("locations") != identity.locations and not moved:
        raise refusal(
            "is from another data set: the arrays have other URIs, or another order; if they are"
            " the same arrays in a new place, pass moved=True"
        )
    epoch, position, finished = state.get("epoch"), state.get("position"), state.get("finished")
    counts = all(is_integer(count) and count >= 0 for count in (epoch, position))
    most = total if total and not is_migrated else 2**62
    if not (counts and isinstance(finished, bool)) or state["position"] > most:
        raise refusal("is damaged: its epoch or position is not valid; use an earlier checkpoint")
    place = EpochPosition(int(state["epoch"]), int(state["position"]), finished)
    return _migrated(place, total) if is_migrated else place, order


def _snapshot_ids(identity: SamplerIdentity) -> str:
    return " ".join(snapshot for _, snapshot in identity.snapshots)


def _other_snapshot(saved_ids: object, identity: SamplerIdentity) -> str | None:
    before = saved_ids.split() if isinstance(saved_ids, str) else []
    for then, (repository, now) in zip(before, identity.snapshots, strict=False):
        if then != now:
            return (
                f"is from the snapshot {then} of {repository}, and this loader reads {now}; to"
                f" resume on the same data, open {repository}/@{then}"
            )
    return None


def _migrated(place: EpochPosition, total: int | None) -> EpochPosition:
    log.warning(
        "the state is from a release that misplaced this sampler's crops; going on at its epoch and"
        " position, with samples that are placed right"
    )
    return EpochPosition(place.epoch, total, True) if total and place.position >= total else place
