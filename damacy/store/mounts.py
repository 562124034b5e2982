"""Finds the store that a URI lies in."""

from __future__ import annotations

from damacy.store.kinds.interface import Store
from damacy.store.kinds.plain import PlainStore


class Mounts:
    def __init__(self, plain: PlainStore) -> None:
        self.plain = plain

    def store_of(self, uri: str) -> Store:
        return self.plain
