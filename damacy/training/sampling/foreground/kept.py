"""Keeps a scan of the masks in `disk_cache`, for as long as none of their files changes."""

from __future__ import annotations

import hashlib
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.agent import AgentError
from damacy.agent.uris import uri_below
from damacy.diagnostics.progress import Progress
from damacy.errors import DamacyError
from damacy.formats.metadata import ArrayMetadata
from damacy.hierarchy.array import StorageOptions
from damacy.plan.subsets import Subset
from damacy.plugins.disk.results import KeptResults
from damacy.store.connection import open_requests
from damacy.store.kinds.interface import Extent
from damacy.store.lookup import read_array_node
from damacy.store.requests import Requests
from damacy.training.sampling.foreground.masks import Mask
from damacy.training.sampling.foreground.options import Foreground
from damacy.training.sampling.foreground.scan import kept_of_each
from damacy.training.state import full_digest

_VERSION = 1  # of a scan's tables, and of how they are found
_FILES_AT_A_TIME = 1 << 14

Columns = list[NDArray[Any]]


class MaskStorage(NamedTuple):
    options: StorageOptions
    results: KeptResults | None = None


def kept_scan(
    scan: Callable[[StorageOptions], Columns],
    masks: Sequence[Mask],
    foreground: Foreground,
    storage: MaskStorage,
) -> Columns:
    """What `scan` gives, or what it gave an earlier job."""
    options, results = storage
    if not (results and (versions := _versions(masks, options))):
        return scan(options)
    asked = foreground.classes, foreground.weighted, [mask.settings for mask in masks]
    key = full_digest(("foreground", _VERSION, kept_of_each(masks), asked, versions))
    if content := results.get(key):
        return list(np.load(io.BytesIO(content)).values())
    columns = scan(options)
    if _versions(masks, options) == versions:  # else the scan may hold some of each
        np.savez(file := io.BytesIO(), *columns)
        results.put(key, file.getvalue())
    return columns


def _versions(masks: Sequence[Mask], options: StorageOptions) -> str | None:
    """A digest of the masks' metadata and files. None if one could change unseen."""
    digest = hashlib.sha256()
    with open_requests(options) as requests, Progress("Looking for changed masks") as progress:
        try:
            files = _files(requests, masks, digest.update)
            while uris := list(itertools.islice(files, _FILES_AT_A_TIME)):
                progress.total += len(uris)
                for found in requests.locate_all(uris, again=True):
                    if isinstance(found, Exception) or (found and found.blob.version.is_weak):
                        return None
                    digest.update(ascii(found and _identity(requests, found)).encode())
                progress.advance(len(uris))
        except (AgentError, DamacyError):  # the scan meets it again, and says where
            return None
    return digest.hexdigest()


def _files(
    requests: Requests, masks: Sequence[Mask], note: Callable[[bytes], object]
) -> Iterator[str]:
    """The URIs of the files that a scan reads. Each array's metadata goes to `note`."""
    uris = list(dict.fromkeys(mask.scanned.uri for mask in masks))
    nodes = requests.each(lambda uri: read_array_node(requests, uri), uris)
    metadata: dict[str, ArrayMetadata] = {}
    for uri, node in zip(uris, nodes, strict=True):
        if isinstance(node, Exception):
            raise node
        note(ascii((uri, node.document)).encode())
        metadata[uri] = node.array()
    for uri, subset in dict.fromkeys((mask.scanned.uri, mask.scanned._subset) for mask in masks):
        for position in itertools.product(*_file_positions(subset, metadata[uri].file_shape)):
            yield uri_below(uri, metadata[uri].key_encoding.key(position))


def _file_positions(subset: Subset, file_shape: tuple[int, ...]) -> Iterator[Sequence[int]]:
    for indices, size in zip(subset.indices, file_shape, strict=False):
        if isinstance(indices, range) and indices and abs(indices.step) <= size:
            first, last = sorted([indices[0], indices[-1]])
            yield range(first // size, last // size + 1)
        else:
            yield np.unique(np.array(indices, np.int64) // size).tolist()


def _identity(requests: Requests, extent: Extent) -> tuple[object, ...]:
    """Two servers may have one URI. An inode is left out: it differs between mounts."""
    blob = extent.blob
    server = requests.agent.backend(blob.uri).server_of(blob.uri)
    version = blob.version.tag, blob.version.touched
    return server, blob.uri, blob.size, version, extent.offset, extent.length
