"""Finds the repository behind a user's session, which Icechunk tells only in its pickled state.

Whatever is not as expected there leaves the session to read for itself.
"""

from __future__ import annotations

import os
from typing import Any

import msgspec

from damacy.agent.uris import split_url
from damacy.store.kinds.icechunk.library import target_uri
from damacy.store.kinds.interface import Location


def location_of_session(session: Any) -> Location | None:
    if not session.read_only:
        return None
    try:
        return _from_state(msgspec.msgpack.decode(session.__getstate__()["_session"]), session)
    except (msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError):
        return None


def _from_state(state: Any, session: Any) -> Location:
    storage, (containers, authorized, *_) = state[2], state[4]
    options: dict[str, Any] = {}
    match storage:
        case {"type": "S3Storage", "bucket": bucket, "prefix": prefix, "extra_read_headers": []}:
            if storage.get("key_layout", "Standard") != "Standard":
                raise ValueError
            uri = f"s3://{bucket}/{prefix}"
            options[f"s3://{bucket}"] = _s3_options(storage["config"], storage["credentials"])
        case {"backend": {"object_store_provider_type": "local_file_system_object_store_provider"}}:
            uri = os.path.abspath(storage["backend"]["path"])
        case _:
            raise ValueError
    stores = {prefix: store for _, prefix, store in containers}
    for prefix in authorized.keys() & stores.keys():
        match stores[prefix]:
            case {"s3": config} | {"s3_compatible": config}:
                own = _s3_options(config, (authorized[prefix] or ["s3", "from_env"])[1:])
                if options.setdefault(split_url(prefix).root, own) != own:
                    raise ValueError
            case {"local_file_system": _}:
                pass
            case _:
                raise ValueError
        options.setdefault("allowed_targets", []).append(target_uri(prefix))
    return Location(f"{uri.rstrip('/')}/@{session.snapshot_id}", options)


def _s3_options(config: list[Any], credentials: list[Any]) -> dict[str, Any]:
    region, endpoint, anonymous, _, is_path_style, _, pays, *_ = config
    options = {"region": region, "endpoint_url": endpoint, "requester_pays": pays or None}
    if endpoint and not is_path_style:
        options["addressing_style"] = "virtual"
    match ["anonymous"] if anonymous else credentials:
        case ["anonymous"]:
            options["anonymous"] = True
        case ["static", key, secret, token, _]:
            options |= {"access_key_id": key, "secret_access_key": secret, "session_token": token}
        case ["from_env"]:
            pass
        case _:
            raise ValueError
    return {name: value for name, value in options.items() if value is not None}
