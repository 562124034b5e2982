"""Opens arrays and groups by their URIs."""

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
    """Read the metadata of a Zarr array, or of a group and all that is under it.

    Args:
        uri: A path or URL, or many of them.
        storage_options: How object stores are reached, such as `{"anonymous": True}`.

    Returns:
        An Array or a Group; for many URIs, a list of them in the same order.

    Raises:
        NotFound: No array or group is there. The message says what is.
        StorageError: The store cannot be read.
        DecodeError: The metadata is damaged or not supported. A group's member raises
            this only when it is taken.
    """
    if isinstance(uri, str | bytes | os.PathLike):
        return crawl([os.fsdecode(uri)], storage_options)[0]
    if not isinstance(uri, Iterable):
        raise TypeError(f"open takes a URI, a path or a list of them, not {type(uri).__name__}")
    return crawl([os.fsdecode(each) for each in uri], storage_options)
