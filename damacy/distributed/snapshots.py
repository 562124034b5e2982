"""Checks that ranks read the same snapshots of their Icechunk repositories.

Each pins a branch when it opens it, and a commit may come between two ranks. The first to post its
snapshots sets them. No rank waits for another, so it cannot hang where only some make a loader.
"""

from __future__ import annotations

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Sequence

from damacy.errors import InvalidArgument

Post = Callable[[str, str], str]  # takes a key and a value, and gives the key's first value

_readers = Counter[str]()  # by name; a later one may have a later snapshot, on every rank


class SnapshotAgreement:
    """For one loader or pipeline."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}

    def check(self, name: str, snapshots: Sequence[tuple[str, str]], post: Post) -> None:
        """`name` says what was opened, alike on each rank. A snapshot follows its repository."""
        if name not in self._keys:
            _readers[name] += 1
            self._keys[name] = hashlib.sha256(ascii((name, _readers[name])).encode()).hexdigest()
        first = post(self._keys[name], " ".join(snapshot for _, snapshot in snapshots))
        for theirs, (repository, ours) in zip(first.split(), snapshots, strict=False):
            if theirs != ours:
                raise InvalidArgument(
                    f"this rank reads the snapshot {ours} of {repository}, and another reads"
                    f" {theirs}: the branch moved while they opened it. Open a tag or a snapshot,"
                    f" such as {repository}/@{theirs}"
                )


def post_to_torch(key: str, value: str) -> str:
    """In the key-value store of torch.distributed, if that has been started."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return value
    store = distributed.distributed_c10d._get_default_store()
    return str(store.compare_set(f"damacy/{key}", "", value).decode())
