"""`damacy.open`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, overload

from damacy.hierarchy.array import StorageOptions
from damacy.hierarchy.crawl import crawl

Location = str | os.PathLike[str]


@overload
def open(uri: Location, *, storage_options: StorageOptions = None) -> Any: ...
@overload
def open(uri: Iterable[Location], *, storage_options: StorageOptions = None) -> list[Any]: ...
def open(uri: Location | Iterable[Location], *, storage_options: StorageOptions = None) -> Any:
    """The Array at `uri`, or the Group with all that is under it. Many URIs give a list."""
    if isinstance(uri, str | bytes | os.PathLike):
        return crawl([os.fsdecode(uri)], storage_options)[0]
    if not isinstance(uri, Iterable):
        raise TypeError(f"open takes a URI, a path or a list of them, not {type(uri).__name__}")
    return crawl([os.fsdecode(each) for each in uri], storage_options)
