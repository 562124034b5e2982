"""Finds the files or the bucket behind a store of zarr-python's, so that we can read them directly.

A store with any setting that has no equal among our options is left to read for itself.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import zarr.storage

from damacy.agent.uris import split_url
from damacy.store.kinds.interface import Location

_S3 = {name: name for name in ("region", "access_key_id", "secret_access_key", "session_token")}
_OBSTORE = {  # by class: the scheme, the setting that names the bucket, and our names for others
    "S3Store": (
        "s3",
        "bucket",
        _S3 | {"endpoint": "endpoint_url", "token": "session_token"},
    ),
    "GCSStore": ("gs", "bucket", {"service_account": "service_account"}),
    "AzureStore": (
        "az",
        "container_name",
        {"account_name": "account_name", "account_key": "account_key", "endpoint": "account_url"},
    ),
}
_OBSTORE_FLAGS = {"skip_signature": "anonymous", "request_payer": "requester_pays"}
_FSSPEC = {  # by class: the scheme, and our names for its settings
    "S3FileSystem": (
        "s3",
        {name: name for name in ("endpoint_url", "profile", "requester_pays")}
        | {"anon": "anonymous", "key": "access_key_id", "secret": "secret_access_key"}
        | {"token": "session_token", "region_name": "region"},
    ),
    "GCSFileSystem": ("gs", {"anon": "anonymous"}),
}


def location_of_store(store: Any) -> Location | None:
    kind = type(store)  # a subclass may change what a key holds
    if kind is zarr.storage.LocalStore:
        return Location(os.path.abspath(store.root))
    if kind is zarr.storage.ZipStore:
        is_readable = getattr(store, "path", None) and (not store._is_open or _is_at_path(store))
        return Location(os.path.abspath(store.path)) if is_readable else None
    if kind is zarr.storage.ObjectStore:
        return _of_obstore(store.store)
    if kind is zarr.storage.FsspecStore:
        return _of_fsspec(getattr(store.fs, "sync_fs", store.fs), store.path)
    return None


def _is_at_path(store: Any) -> bool:
    """For an open ZipStore. After a chdir or a rename, its path may name another archive."""
    try:
        held = os.fstat(store._zf.fp.fileno())
        return bool(store.read_only) and os.path.samestat(held, os.stat(store.path))
    except (AttributeError, OSError):
        return False


def _of_obstore(store: Any) -> Location | None:
    kind = type(store).__name__
    if kind == "LocalStore":
        return Location(os.path.abspath(store.prefix or "/"))
    if set(getattr(store, "client_options", None) or ()) - {"allow_http"}:
        return None
    if kind == "HTTPStore":
        return Location(store.url)
    if kind not in _OBSTORE or store.credential_provider:
        return None
    scheme, bucket, names = _OBSTORE[kind]
    settings = {
        name: value == "true" if name in _OBSTORE_FLAGS else value
        for name, value in store.config.items()
        if (name, value) != ("virtual_hosted_style_request", "false")
    }
    uri = f"{scheme}://{settings.pop(bucket)}/{store.prefix or ''}"
    return _in_bucket(uri, settings, names | _OBSTORE_FLAGS)


def _of_fsspec(system: Any, path: str) -> Location | None:
    kind, settings = type(system).__name__, dict(system.storage_options)
    if kind == "LocalFileSystem":
        return Location(os.path.abspath(system._strip_protocol(path)))
    settings.pop("asynchronous", None)
    settings.pop("skip_instance_cache", None)
    if kind == "HTTPFileSystem" and not settings:
        return Location(path)
    if kind not in _FSSPEC:
        return None
    scheme, names = _FSSPEC[kind]
    settings |= settings.pop("client_kwargs", None) or {}
    if settings.get("token") == "anon":
        settings["anon"] = bool(settings.pop("token"))
    return _in_bucket(f"{scheme}://{path.rpartition('://')[2]}", settings, names)


def _in_bucket(uri: str, settings: Mapping[str, Any], names: Mapping[str, str]) -> Location | None:
    given = {name: value for name, value in settings.items() if value not in (None, False)}
    if not given.keys() <= names.keys():
        return None
    options = {names[name]: value for name, value in given.items()}
    return Location(uri, {split_url(uri).root: options} if options else {})
