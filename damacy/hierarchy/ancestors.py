"""Reads the groups above what is opened: an image's metadata names the axes of its levels."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from damacy.agent import BackendUnavailable
from damacy.agent.uris import scheme_of
from damacy.errors import DamacyError
from damacy.formats.ome import Ome
from damacy.hierarchy.pyramids import Pyramids
from damacy.store.documents import as_object, read_optional
from damacy.store.requests import Requests
from damacy.store.trees import TreeReader, as_open_error

_MAX_STEPS = 4  # from a level up to its image

_Found = dict[str, Any] | Exception | None  # a group's attributes; None where there is no group


def read_ancestors(
    reader: TreeReader, roots: list[str], pyramids: Pyramids
) -> dict[str, DamacyError]:
    """Adds their images to `pyramids`. Gives an error for each root whose image may be lost."""
    known: dict[str, _Found] = {}
    faults = {}
    climbing = {root: root for root in roots}
    past_a_plain_folder: set[str] = set()
    for step in range(_MAX_STEPS):
        climbing = {root: up for root, uri in climbing.items() if (up := _above(uri, step))}
        _read_new(reader, list(climbing.values()), known, pyramids)
        for root, uri in list(climbing.items()):
            found = known[uri]
            if isinstance(found, Exception):
                goes_on = False
                if root not in past_a_plain_folder and not isinstance(found, BackendUnavailable):
                    faults[root] = _lost_names(root, as_open_error(found))
            elif found is None:
                goes_on = root not in past_a_plain_folder
                past_a_plain_folder.add(root)
            else:
                goes_on = not Ome(found).declared
            if not goes_on:
                del climbing[root]
    _read_new(reader, pyramids.labelled_images(), known, pyramids)
    return faults


def follow_links(
    reader: TreeReader, arrays: list[str], pyramids: Pyramids
) -> dict[str, DamacyError]:
    """A link to a level has that level's axes. Gives errors as `read_ancestors` does."""
    local = [uri for uri in arrays if not scheme_of(uri) and not pyramids.level_at(uri)]
    targets = {uri: os.path.realpath(uri) for uri in local if os.path.islink(uri)}
    faults = read_ancestors(reader, list(targets.values()), pyramids) if targets else {}
    for uri, target in targets.items():
        pyramids.add_link(uri, target)
    return {uri: faults[target] for uri, target in targets.items() if target in faults}


def _above(uri: str, step: int) -> str | None:
    parent = uri.rpartition("/")[0]
    if not parent or parent.endswith("/"):
        return None
    # The first part of a web address may be a bucket, and then its neighbours are not the user's.
    is_server = scheme_of(parent) in ("http", "https") and parent.count("/") == 2
    return None if is_server and step else parent


def _read_new(
    reader: TreeReader, uris: list[str], known: dict[str, _Found], pyramids: Pyramids
) -> None:
    new = [uri for uri in dict.fromkeys(uris) if uri not in known]
    for uri, found in zip(
        new, reader.each(partial(_attributes, reader.requests), new), strict=True
    ):
        known[uri] = found
        if isinstance(found, dict):
            pyramids.add(uri, found)


def _attributes(requests: Requests, uri: str) -> dict[str, Any] | None:
    if (document := read_optional(requests, f"{uri}/zarr.json").content) is not None:
        return as_object(document.get("attributes"))
    if (attributes := read_optional(requests, f"{uri}/.zattrs").content) is not None:
        return attributes
    return None if read_optional(requests, f"{uri}/.zgroup").content is None else {}


def _lost_names(root: str, cause: DamacyError) -> DamacyError:
    return type(cause)(
        f"the axes of {root} are not known, since a group above it, which may name them, cannot be"
        f" read; restore that group's metadata, or get access to it: {cause}",
        "open",
    )
