"""Opens arrays and groups by their URIs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from damacy.hierarchy.array import StorageOptions
from damacy.hierarchy.crawl import crawl
from damacy.store.locations import is_location, location_of

if TYPE_CHECKING:
    import zarr.abc.store

Openable: TypeAlias = "str | os.PathLike[str] | zarr.Array[Any] | zarr.Group | zarr.abc.store.Store"


@overload
def open(uri: Openable, *, storage_options: StorageOptions = None) -> Any: ...
@overload
def open(uri: Iterable[Openable], *, storage_options: StorageOptions = None) -> list[Any]: ...
def open(uri: Openable | Iterable[Openable], *, storage_options: StorageOptions = None) -> Any:
    """Read the metadata of a Zarr array, or of a group and all that is under it.

    Args:
        uri: A path or URL, which may lead into a zip archive, kerchunk references or an Icechunk
            repository; or an Array, Group or Store of zarr-python's; or many of them.
        storage_options: How object stores are reached, such as `{"anonymous": True}`.

    Returns:
        An Array or a Group; for many URIs, a list of them in the same order.

    Raises:
        NotFound: No array or group is there. The message says what is.
        StorageError: The store cannot be read.
        DecodeError: The metadata is damaged or not supported. A group's member raises
            this only when it is taken.
        InvalidArgument: The store needs an extra that is not installed.
    """
    if is_location(uri):
        return crawl([location_of(uri)], storage_options)[0]
    if not isinstance(uri, Iterable) or isinstance(uri, Mapping):  # whose keys are no paths
        raise TypeError(f"open takes a URI, a path or a list of them, not {type(uri).__name__}")
    given = list(uri)  # keeps zarr-python's stores alive
    return crawl(list(map(location_of, given)), storage_options)
