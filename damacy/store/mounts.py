"""Finds the store that a URI lies in, and keeps it open."""

from __future__ import annotations

import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator

from damacy.agent import Blob, TransferError
from damacy.agent.uris import scheme_of
from damacy.errors import DecodeError
from damacy.formats import parse_document
from damacy.formats.limits import MAX_METADATA_BYTES
from damacy.store.copying import Copying
from damacy.store.kinds.interface import COPY_SCHEME, Store
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.references.json_file import JsonReferences
from damacy.store.kinds.references.parquet import ParquetReferences
from damacy.store.kinds.references.store import ReferenceStore
from damacy.store.kinds.tables import table_of
from damacy.store.kinds.zarr_python import registry
from damacy.store.kinds.zip.store import InflatedMembers, ZipStore

_ZIP_NAMES, _JSON_NAMES = (".zip", ".ozx"), (".json",)
_TELLING_NAME = re.compile(r"(?:\.(?:zip|ozx|json|parquet|parq)|/@[^/]+)(?=/|$)", re.IGNORECASE)
_ICECHUNK_1, _ICECHUNK_2 = "refs/branch.main/ref.json", "repo"
_START_BYTES = 256
_MAX_STEPS_UP = 8  # from an array to the root of its store
_INFLATED_MEMBERS, _INFLATED_BYTES = 1 << 16, 1 << 30


class Mounts:
    """A plain array costs no request here: only a telling name or a miss starts a search."""

    def __init__(self, plain: PlainStore) -> None:
        self.plain = plain
        self._stores: dict[str, Store] = {}  # by their own roots, and by others that were given
        # It is told each branch or tag that gets pinned, with the URI of its snapshot.
        self.on_pinned: Callable[[str, str], None] = lambda named, pinned: None
        self._opening = defaultdict[str, threading.Lock](threading.Lock)
        self._inflated = InflatedMembers(_INFLATED_MEMBERS, _INFLATED_BYTES)
        plain.agent.add_backend(COPY_SCHEME, Copying(plain.agent.settings, self.store_of))

    def store_of(self, uri: str) -> Store:
        """For a URI that is, or lies under, one that `resolve` or `search` gave."""
        root = self._root_of(uri)
        store = self._stores[root] if root else self.plain
        return store if store.root == root else self.plain

    def resolved(self, uri: str) -> str:
        """As `resolve`, among the stores that are open."""
        if not (root := self._root_of(uri)):
            return uri
        return self._stores[root].resolve(self._stores[root].key_of(uri, root))

    def resolve(self, uri: str) -> str:
        """The one URI of the node that a user names. It opens a store with a telling name."""
        if scheme_of(uri) == registry.SCHEME:
            self._open("/".join(uri.split("/")[:3]))
        else:
            roots = (uri[: name.end()] for name in _TELLING_NAME.finditer(uri))
            any(map(self._open, roots))
        return self.resolved(uri)

    def search(self, uri: str) -> str | None:
        """As `resolve`, where nothing was found at `uri`: it may lie in a store of any name."""
        if self.store_of(uri) is not self.plain:
            return None
        roots = itertools.islice(_upwards(uri), _MAX_STEPS_UP)
        return self.resolved(uri) if any(map(self._open, roots)) else None

    def reopen(self, root: str) -> None:
        """For the root of a store that other requests have found; "" is that of the plain one."""
        if root and not self._open(root):
            raise TransferError(f"{root} was removed or unmounted while in use")

    def _root_of(self, uri: str) -> str:
        root = uri if self._stores else ""
        while root and root not in self._stores:
            root = root.rpartition("/")[0]
        return root

    def _open(self, root: str) -> bool:
        """Whether a store is there."""
        with self._opening[root]:
            if root not in self._stores and (store := self._find(root)):
                if store.root != root:
                    self.on_pinned(root, store.root)
                self._stores[root] = self._stores.setdefault(store.root, store)
        return root in self._stores

    def _find(self, root: str) -> Store | None:
        files = self.plain
        if scheme_of(root) == registry.SCHEME:
            from damacy.store.kinds.zarr_python.store import ZarrPythonStore  # imports zarr

            store = ZarrPythonStore(root, registry.store_at(root), files.agent.settings.timeout_s)
            store.shared = registry.store_at(root)
            return store
        folder, _, name = root.rpartition("/")
        if name.startswith("@") and (snapshot := self._icechunk(folder, name[1:])):
            return snapshot
        return self._file(root) or self._parquet(root) or self._icechunk(root, "main")

    def _file(self, root: str) -> Store | None:
        if not (found := self._start_of(root, _START_BYTES)):
            return None
        (blob, start), files = found, self.plain
        if start.startswith(b"PK\3\4") or root.lower().endswith(_ZIP_NAMES):
            # A web server may answer for a folder of that name with a page.
            return None if _is_page(root, start) else ZipStore(files, blob, self._inflated)
        has_references = b'"refs"' in start or b'".zgroup"' in start
        if root.lower().endswith(_JSON_NAMES) or (start.lstrip()[:1] == b"{" and has_references):
            return ReferenceStore(files, root, table_of(files, blob, JsonReferences))
        return None

    def _parquet(self, root: str) -> Store | None:
        found = self._start_of(f"{root}/.zmetadata", MAX_METADATA_BYTES + 1)
        if not (found and b'"record_size"' in found[1]):
            return None
        try:
            document = parse_document(found[1])
        except DecodeError as error:
            raise DecodeError(f"{found[0].uri}: {error}") from None
        if "record_size" not in document:
            return None
        return ReferenceStore(self.plain, root, ParquetReferences(self.plain, found[0], document))

    def _icechunk(self, repository: str, revision: str) -> Store | None:
        found = self._start_of(f"{repository}/{_ICECHUNK_2}", _START_BYTES)
        if not (found and found[1].startswith(b"ICE")):
            found = self._start_of(f"{repository}/{_ICECHUNK_1}", _START_BYTES)
            if not (found and b"{" in found[1][:8]):
                return None
        from damacy.store.kinds.icechunk.store import open_snapshot  # imports zarr

        return open_snapshot(self.plain, repository, revision)

    def _start_of(self, uri: str, nbytes: int) -> tuple[Blob, bytes] | None:
        """None also for a folder, and for what may not be read."""
        try:
            found = self.plain.read(uri, slice(nbytes))
        except TransferError as error:
            if error.is_outage or _is_unreadable_file(self.plain, uri):
                raise
            return None
        return found and (found[0].blob, found[1])


def may_name_a_store(uri: str) -> bool:
    """Else `resolve` has nothing to open."""
    return uri.startswith(f"{registry.SCHEME}://") or bool(_TELLING_NAME.search(uri))


def _upwards(uri: str) -> Iterator[str]:
    """The first part of a web address may be a bucket, whose neighbours are not the user's."""
    yield uri
    fewest_slashes = {"": 1, "http": 3, "https": 3}.get(scheme_of(uri), 2)
    while uri.count("/") > fewest_slashes:
        yield (uri := uri.rpartition("/")[0])


def _is_page(uri: str, start: bytes) -> bool:
    return uri.startswith("http") and start.lstrip().startswith(b"<")


def _is_unreadable_file(files: PlainStore, uri: str) -> bool:
    """An archive, say, that lacks the right to be read."""
    is_named = uri.lower().endswith(_ZIP_NAMES + _JSON_NAMES)
    return is_named and isinstance(files.stat([uri])[0], Blob)
