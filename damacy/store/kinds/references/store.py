"""The store of a set of references. They are read once: no other version would be safe to mix."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from damacy.agent import AgentError, Blob, TransferError
from damacy.agent.uris import normalize, scheme_of, split_url
from damacy.errors import DamacyError, InvalidArgument
from damacy.store.kinds.interface import Extent, Located, Store, changed
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.references.interface import WHOLE_FILE, Reference, References, invalid
from damacy.store.kinds.targets import (
    REMEMBERED_TARGETS,
    PinnedTargets,
    allowed_targets,
    lies_under,
    not_allowed,
)

_PUBLIC_SCHEMES = "", "s3", "s3a", "gs", "gcs", "az", "http", "https"


class ReferenceStore(Store):
    mover = "inline"
    copy_waits = False

    def __init__(self, files: PlainStore, root: str, references: References) -> None:
        self.root = root
        self.shared = self._references = references
        self._files = files
        self._allowed = allowed_targets(files)
        self._targets = PinnedTargets(files, references.blob)
        # Inline bytes have no server of their own, by which a node's cache could tell them apart.
        version, server = references.blob.version, files.agent.server_of(references.blob.uri)
        self._inline_version = version._replace(tag=f"{server} {version.tag}")
        self._cwd = os.getcwd() if not scheme_of(root) else ""
        self._target_of = functools.lru_cache(REMEMBERED_TARGETS)(self._find_target)

    def locate(self, uris: Sequence[str], again: bool = False) -> list[Located]:
        found = list(map(self._resolved, self._references.find(list(map(self.key_of, uris)))))
        targets = {each.url for each in found if isinstance(each, Reference)}
        blobs = self._targets.look_up(targets, again)
        is_current = all(map(self._targets.__contains__, targets)) or self._is_current()
        located: list[Located] = []
        for uri, each in zip(uris, found, strict=True):
            try:
                if isinstance(each, Reference):
                    located.append(self._extent(uri, each, blobs[each.url], is_current))
                elif isinstance(each, bytes):
                    located.append(Extent.copied(uri, len(each), self._inline_version))
                else:
                    located.append(each)
            except (DamacyError, TransferError) as error:
                located.append(error)
        return located

    def read(self, uri: str, span: slice) -> tuple[Extent, bytes] | None:
        (found,) = self._references.find([self.key_of(uri)])
        if isinstance(found, bytes):
            return Extent.copied(uri, len(found), self._inline_version), found[span]
        (extent,) = self.locate([uri])
        if not isinstance(extent, Extent):
            if extent:
                raise extent
            return None
        return self._files.read_extent(extent, span)

    def children(self, uri: str, limit: int) -> list[str]:
        return self._references.folders.children(self.key_of(uri), limit)

    def _is_current(self) -> bool:
        """Once the references are written anew, their files may be new too."""
        source = self._references.blob
        return not source.has_changed(*self._files.current(source.uri)[1:])

    def _extent(
        self, uri: str, reference: Reference, blob: Blob | TransferError, is_current: bool
    ) -> Extent | TransferError:
        if not (is_current or reference.url in self._targets):
            raise changed(self._references.blob.uri, "make a new loader or pipeline")
        if isinstance(blob, TransferError):
            raise blob
        self._targets.pin(blob)
        _, offset, length = reference
        return Extent.within(uri, blob, offset, blob.size if length == WHOLE_FILE else length)

    def _resolved(
        self, found: Reference | bytes | Exception | None
    ) -> Reference | bytes | Exception | None:
        if not isinstance(found, Reference):
            return found
        try:
            return Reference(self._target_of(found.url), found.offset, found.length)
        except DamacyError as error:
            return error
        except (AgentError, UnicodeError) as error:
            return invalid(self.root, str(error))

    def _find_target(self, url: str) -> str:
        is_relative = not (scheme_of(url) or url.startswith(("/", "~", "file:")))
        uri = self._beside(url) if is_relative else normalize(url)
        if scheme_of(self.root):
            is_own = lies_under(uri, [split_url(self.root).root])
        else:  # abfs:// can name any host, which would get the environment's credentials
            is_own = scheme_of(uri) in _PUBLIC_SCHEMES
        if not (is_own or lies_under(uri, self._allowed)):
            raise not_allowed(self.root, uri)
        return uri

    def _beside(self, path: str) -> str:
        """kerchunk keeps a path as it was given, and fsspec reads it in the working directory."""
        if scheme_of(self.root):
            own = split_url(self.root)
            is_in_bucket = path.startswith(f"{own.authority}/")  # as fsspec names objects
            folder = f"{own.scheme}:/" if is_in_bucket else self.root.rpartition("/")[0]
            return normalize(f"{folder}/{path}")
        beside, here = normalize(path, os.path.dirname(self.root)), normalize(path, self._cwd)
        if not os.path.exists(here):
            return beside
        if os.path.exists(beside) and not os.path.samefile(beside, here):
            raise InvalidArgument(
                f"{self.root} refers to {path}, and both {beside} and {here} exist; change the"
                " working directory, or write the references with absolute paths"
            )
        return here
