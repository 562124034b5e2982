"""The files that references and virtual chunks point into: which may be read, and which version."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from urllib.parse import unquote

from damacy.agent import Blob, TransferError
from damacy.agent.uris import scheme_of, split_url
from damacy.errors import InvalidArgument
from damacy.plugins.objects.options import StorageOptions
from damacy.store.kinds.interface import changed
from damacy.store.kinds.plain import PlainStore

REMEMBERED_TARGETS = 1 << 16  # with the verdict on each
_STALE = "the references into it may be out of date. Write them again, and make a new loader"


def allowed_targets(files: PlainStore) -> tuple[str, ...]:
    return StorageOptions(files.agent.settings.storage_options).of("").allowed_targets


def lies_under(uri: str, prefixes: Iterable[str]) -> bool:
    """Also once links are followed, or a server has undone escapes and backslashes."""
    if not scheme_of(uri):
        uri = os.path.realpath(uri)
        prefixes = [os.path.realpath(each) for each in prefixes if not scheme_of(each)]
    elif _leads_up(uri):
        return False
    return f"{uri}/".startswith(tuple(f"{each.rstrip('/')}/" for each in prefixes))


def _leads_up(url: str) -> bool:
    return ".." in re.split(r"[/\\?#;]", unquote(unquote(url)))


def not_allowed(source: str, uri: str) -> InvalidArgument:
    if scheme_of(uri) and _leads_up(uri):
        return InvalidArgument(
            f"{source} refers to {uri}, but a URL with '..' is not allowed, since it may lead"
            " anywhere; write the references with whole URLs"
        )
    place = split_url(uri).root if scheme_of(uri) else os.path.dirname(os.path.realpath(uri))
    return InvalidArgument(
        f"{source} refers to {uri}, which you have not allowed it to read; if you trust it, give"
        f' storage_options={{"allowed_targets": ["{place}"]}}'
    )


class PinnedTargets:
    """Holds each file to the version that was seen first, since no index in it can be compared.

    `source` is the file that refers to them.
    """

    def __init__(self, files: PlainStore, source: Blob) -> None:
        self._files = files
        self._pinned: dict[str, Blob] = {}
        written = source.version.tag
        self._opened_ns = max(time.time_ns(), written if isinstance(written, int) else 0)
        self._source = source.uri

    def __contains__(self, uri: str) -> bool:
        return uri in self._pinned

    def look_up(self, uris: Iterable[str], again: bool) -> dict[str, Blob | TransferError]:
        found: dict[str, Blob | TransferError] = {}
        wanted = []
        for uri in set(uris):
            if not again and uri in self._pinned:
                found[uri] = self._pinned[uri]
            else:
                wanted.append(uri)
        for uri, blob in zip(wanted, self._files.stat(wanted, again), strict=True):
            found[uri] = blob or TransferError(
                f"{self._source} refers to {uri}, which does not exist; restore it, or write the"
                " references again"
            )
        return found

    def pin(self, blob: Blob) -> None:
        """Raises if it has changed since the references were read."""
        pinned = self._pinned.get(blob.uri)
        if pinned is blob:
            return
        written = blob.version.tag  # a time only for a file
        is_new = isinstance(written, int) and self._opened_ns < written <= time.time_ns()
        if pinned.has_changed(blob.size, blob.version) if pinned else is_new:
            raise changed(blob.uri, _STALE)
        self._pinned[blob.uri] = blob
