"""Turns what users open, a path, a URL or an object of zarr-python's, into a URI with options."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from damacy.agent.uris import uri_below
from damacy.errors import InvalidArgument
from damacy.plugins.objects.options import StorageOptions
from damacy.store.kinds.interface import Location
from damacy.store.kinds.zarr_python import registry

_SNAPSHOT = re.compile(r"/@([0-9A-Z]{20})(?=/|$)")


def is_zarr_object(value: object) -> bool:
    zarr = sys.modules.get("zarr")
    return bool(zarr) and isinstance(value, _zarr_classes())


def is_location(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike) or is_zarr_object(value)


def location_of(value: Any) -> Location:
    """A store whose files we cannot reach gets a URI that holds while the store lives."""
    if not is_zarr_object(value):
        return Location(os.fsdecode(value))
    store, path = (value, "") if hasattr(value, "list_dir") else (value.store, value.path)
    root, options = _location_of_store(store)
    return Location(uri_below(root.rstrip("/"), path.strip("/")) or "/", options)


def merged_options(sets: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Options that came with stores, which are all for one bucket each, or allow targets."""
    merged: dict[str, Any] = {}
    for name, value in (item for options in sets for item in options.items()):
        if name == "allowed_targets":
            merged[name] = sorted({*merged.get(name, ()), *value})
        elif merged.setdefault(name, value) != value:
            raise InvalidArgument(
                f"two stores reach {name} with different settings; read them with two loaders",
                "open",
            )
    return merged


def with_given_options(
    of_stores: Mapping[str, Any], given: Mapping[str, Any] | None
) -> Mapping[str, Any] | None:
    """What the user gives for a bucket comes before what its store said."""
    if not of_stores:
        return given
    merged = {**of_stores, **(given or {})}
    allowed = [StorageOptions(each).get("allowed_targets", ()) for each in (of_stores, given or {})]
    return merged | ({"allowed_targets": [*allowed[0], *allowed[1]]} if any(allowed) else {})


def split_snapshot(uri: str) -> tuple[str, str, str]:
    """The URI of an Icechunk repository, the snapshot that `uri` is pinned to, and the rest."""
    found = _SNAPSHOT.search(uri)
    return (uri[: found.start()], found[1], uri[found.end() :]) if found else (uri, "", "")


def lasting_uri(uri: str) -> str:
    """Without what may be another in the next run: a snapshot, or the number of a store."""
    repository, _, rest = split_snapshot(uri)
    return registry.without_number(repository + rest)


def snapshots_of(uris: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Each repository and snapshot once, in order."""
    pinned = (split_snapshot(uri)[:2] for uri in uris if "/@" in uri)
    return tuple(dict.fromkeys(each for each in pinned if each[1]))


def _zarr_classes() -> tuple[type, ...]:
    import zarr.abc.store
    import zarr.storage

    return zarr.Array, zarr.Group, zarr.abc.store.Store, zarr.storage.StorePath


def _location_of_store(store: Any) -> Location:
    from damacy.store.kinds.zarr_python.locations import location_of_store

    name, icechunk = type(store).__name__, sys.modules.get("icechunk")
    if icechunk and type(store) is icechunk.IcechunkStore:
        from damacy.store.kinds.icechunk.sessions import location_of_session

        found, name = location_of_session(store.session), f"{name}.{store.session.snapshot_id}"
    else:
        found = location_of_store(store)
    return found or Location(registry.root_of(store, name))
