"""Gives a URI to a store that has none, which holds in this process while the store lives."""

from __future__ import annotations

import itertools
import re
import weakref
from typing import Any

from damacy.errors import NotFound

SCHEME = "zarr"

_NUMBER = re.compile(rf"^({SCHEME}://[^/]*)-[0-9]+")
_stores = weakref.WeakValueDictionary[str, Any]()
_roots: dict[int, str] = {}  # by id, since stores cannot be hashed
_numbers = itertools.count(1)


def root_of(store: Any, name: str) -> str:
    root = _roots.get(id(store), "")
    if _stores.get(root) is not store or not root.startswith(f"{SCHEME}://{name}-"):
        root = _roots[id(store)] = f"{SCHEME}://{name}-{next(_numbers)}"
        _stores[root] = store
    return root


def store_at(root: str) -> Any:
    if (store := _stores.get(root)) is None:
        raise NotFound(
            f"{root} stood for a store of zarr-python's, which is gone or in another process; open"
            " the store again here"
        )
    return store


def without_number(uri: str) -> str:
    """The same in each run."""
    return _NUMBER.sub(r"\1", uri)
