"""Checks that the ranks of a torch job read the same snapshots of their Icechunk repositories.

Each pins a branch when it opens it, and a commit may come between two ranks. This uses torch's
key-value store, not a collective, so it cannot hang where only some ranks make a loader.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence

from damacy.errors import InvalidArgument

_checked = Counter[str]()  # loaders, by name


class SnapshotAgreement:
    """For one loader. `name` tells it from loaders of other data, in the same way on each rank."""

    def __init__(self, name: str, snapshots: Sequence[tuple[str, str]]) -> None:
        self._snapshots = snapshots  # each with its repository first
        self._name = name
        self._key = ""

    def check(self) -> None:
        """The first rank to come here sets the snapshots; any other that differs raises."""
        distributed = sys.modules.get("torch.distributed")
        if not (self._snapshots and distributed and distributed.is_available()):
            return
        if not distributed.is_initialized():
            return
        if not self._key:  # a later loader of the same data may have a later snapshot
            _checked[self._name] += 1
            self._key = f"damacy/snapshots/{self._name}/{_checked[self._name]}"
        own = " ".join(snapshot for _, snapshot in self._snapshots)
        first = distributed.distributed_c10d._get_default_store().compare_set(self._key, "", own)
        for theirs, (repository, ours) in zip(
            first.decode().split(), self._snapshots, strict=False
        ):
            if theirs != ours:
                raise InvalidArgument(
                    f"this rank reads the snapshot {ours} of {repository}, and another reads"
                    f" {theirs}: the branch moved while they opened it. Open a tag or a snapshot,"
                    f" such as {repository}/@{theirs}"
                )
