"""The store of one snapshot. Its URI is that of the repository, and then `/@<snapshot>`."""

from __future__ import annotations

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from damacy.agent import AgentError, Blob, TransferError
from damacy.agent.backend import Version
from damacy.agent.uris import normalize, scheme_of
from damacy.diagnostics.log import log
from damacy.errors import DamacyError, DecodeError
from damacy.formats import is_group, parse_array, parse_document
from damacy.store.cache import LruCache
from damacy.store.kinds.icechunk.library import open_session, target_uri
from damacy.store.kinds.icechunk.manifest import INLINE, NATIVE, ChunkPlace, Manifest
from damacy.store.kinds.interface import Extent, Located, Span, Store, copied_uri, parts_of
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.targets import (
    REMEMBERED_TARGETS,
    PinnedTargets,
    allowed_targets,
    lies_under,
    not_allowed,
)
from damacy.store.kinds.zarr_python.store import ZarrPythonStore, summary

_CHUNK = re.compile(r"(.*)/c((?:/(?:0|[1-9][0-9]{0,18}))*)", re.DOTALL)
_CHUNK_FILE = re.compile("[0-9A-Z]{20}")
_LISTED_AT_ONCE = 16384  # chunks, each with objects of Python's for the while
_UNAUTHORIZED = re.compile(r"resolves to the url prefix ([^\s,]+)")
_MAX_ARRAYS = 1 << 20


def open_snapshot(files: PlainStore, repository: str, revision: str) -> Store:
    session = open_session(files, repository, revision)
    if hasattr(session.store, "array_chunk_iterator"):
        return IcechunkStore(files, repository, session)
    log.info("this Icechunk cannot list where chunks lie, so it reads those of %r", repository)
    store = UnlistedIcechunkStore(files, repository, session)
    store.refuse_links_out(allowed_targets(files))
    return store


class UnlistedIcechunkStore(ZarrPythonStore):
    """Icechunk reads everything."""

    mover = "Icechunk 1 (cannot list chunks)"

    def __init__(self, files: PlainStore, repository: str, session: Any) -> None:
        root = f"{repository}/@{session.snapshot_id}"
        super().__init__(root, session.store, files.agent.settings.timeout_s)
        self.version = Version(session.snapshot_id)

    def refuse_links_out(self, allowed: Sequence[str]) -> None:
        """Icechunk goes by how a location is spelt, and would follow a link out of a folder."""
        if not (
            folders := tuple(f"{each.rstrip('/')}/" for each in allowed if not scheme_of(each))
        ):
            return
        urls = self.run(
            self.root, asyncio.to_thread(self._store.session.all_virtual_chunk_locations)
        )
        for uri in map(target_uri, set(urls)):
            if uri.startswith(folders) and not lies_under(uri, allowed):
                raise not_allowed(self.root, uri)

    async def get(self, uri: str, start: int = 0, stop: int | None = None) -> bytes | None:
        try:
            return await super().get(uri, start, stop)
        except Exception as error:
            if url := _UNAUTHORIZED.search(summary(error)):
                raise not_allowed(self.root, target_uri(url[1])) from None
            raise


class IcechunkStore(UnlistedIcechunkStore):
    """Icechunk reads the metadata and the manifests."""

    mover = "inline"
    copy_waits = False

    def __init__(self, files: PlainStore, repository: str, session: Any) -> None:
        super().__init__(files, repository, session)
        self._files = files
        self._repository = repository
        self._allowed = allowed_targets(files)
        snapshot = files.current(f"{repository}/snapshots/{session.snapshot_id}")
        self._targets = PinnedTargets(files, snapshot._replace(uri=self.root))
        self._target_of = lru_cache(REMEMBERED_TARGETS)(self._find_target)
        self._manifests = LruCache[str, Manifest](_MAX_ARRAYS, 0)  # which count no bytes, and stay

    def locate(self, uris: Sequence[str], again: bool = False) -> list[Located]:
        return self._locate(uris, partial(self._files.locate, again=again), again)

    def locate_to_read(self, uris: Sequence[str], nbytes: int) -> list[Located]:
        return self._locate(uris, partial(self._files.locate_to_read, nbytes=nbytes), again=False)

    def _locate(
        self, uris: Sequence[str], locate_files: Callable[[list[str]], list[Located]], again: bool
    ) -> list[Located]:
        found: dict[str, Located] = {}
        native, virtual, by_array = {}, {}, defaultdict(list)
        for parts in filter(None, map(_CHUNK.fullmatch, uris)):
            by_array[parts[1]].append(parts[0])
        for chunks in by_array.values():
            try:
                places = list(map(self._find, chunks))
            except (DamacyError, AgentError) as error:
                found |= dict.fromkeys(chunks, error)
                continue
            for uri, (manifest, place) in zip(chunks, places, strict=True):
                try:
                    if place is None or place.kind == INLINE:
                        found[uri] = place and Extent.copied(uri, len(place.value), self.version)
                    elif place.kind == NATIVE:
                        native[uri] = self._file_of(place), place
                    else:
                        virtual[uri] = self._target_of(place.value), place, manifest
                except (DamacyError, AgentError) as error:
                    found[uri] = error
        files = locate_files([file for file, _ in native.values()])
        for (uri, (name, place)), file in zip(native.items(), files, strict=True):
            blob = file.blob if isinstance(file, Extent) else file or _collected(uri, name)
            found[uri] = _extent(uri, blob, place)
        found |= self._locate_virtual(virtual, again)
        others = [uri for uri in uris if uri not in found]
        found.update(zip(others, super().locate(others), strict=True))
        return list(map(found.__getitem__, uris))

    def read(self, uri: str, span: slice) -> tuple[Extent, bytes] | None:
        if not _CHUNK.fullmatch(uri):
            return super().read(uri, span)
        (extent,) = self.locate([uri])
        if isinstance(extent, Exception):
            raise extent
        if extent and (place := self._find(uri)[1]) and place.kind == INLINE:
            return extent, place.value[span]
        return extent and self._files.read_extent(extent, span)

    def copy(self, blob: Blob, spans: Sequence[Span]) -> list[memoryview]:
        place = self._find(copied_uri(blob))[1]
        assert place
        return parts_of(place.value, spans)

    def request_bytes(self, uri: str) -> int:
        return self._files.request_bytes(self._repository)

    def _find(self, uri: str) -> tuple[Manifest, ChunkPlace | None]:
        parts = _CHUNK.fullmatch(uri)
        assert parts
        (manifest,), _ = self._manifests.get_all([parts[1]], self._load)
        return manifest, manifest.find(tuple(map(int, parts[2].split("/")[1:])))

    def _load(self, arrays: list[str]) -> list[Manifest]:
        (uri,) = arrays
        content = self.run(uri, self.get(f"{uri}/zarr.json"))
        if content is None or is_group(document := parse_document(content)):
            manifest = Manifest(uri, ())
        else:
            metadata = parse_array(document)
            axes = zip(metadata.shape, metadata.file_shape, strict=True)
            manifest = Manifest(uri, tuple(-(-length // side) for length, side in axes))
            self.run(uri, self._fill(manifest, self.key_of(uri)))
        manifest.finish()
        return [manifest]

    async def _fill(self, manifest: Manifest, path: str) -> None:
        async for batch in self._store.array_chunk_iterator(f"/{path}", _LISTED_AT_ONCE):
            manifest.add(batch)

    def _file_of(self, place: ChunkPlace) -> str:
        name = place.value.decode()
        if not _CHUNK_FILE.fullmatch(name):
            raise DecodeError(f"{self.root} names a chunk's file {name!r}, which cannot be")
        return f"{self._repository}/chunks/{name}"

    def _find_target(self, url: bytes) -> str:
        """The library lists a location whether or not the user has authorized it."""
        uri = target_uri(url.decode())
        if not lies_under(uri, self._allowed):
            raise not_allowed(self.root, uri)
        if normalize(uri) != uri:
            raise DecodeError(f"{self.root} refers to {uri}, which has an empty name or '.' in it")
        return uri

    def _locate_virtual(
        self, chunks: dict[str, tuple[str, ChunkPlace, Manifest]], again: bool
    ) -> dict[str, Located]:
        """The library lists no checksums, but compares them in a read. So it reads a byte of each.

        That is after our lookup, whose version all our own reads are then held to.
        """
        blobs = self._targets.look_up((target for target, _, _ in chunks.values()), again)
        found: dict[str, Located] = {}
        unchecked = []
        for uri, (target, place, manifest) in chunks.items():
            try:
                if isinstance(blob := blobs[target], Blob):
                    self._targets.pin(blob)
                found[uri] = _extent(uri, blob, place)
            except TransferError as error:
                found[uri] = error
            if isinstance(found[uri], Extent) and place.length and not manifest.checked[place.row]:
                unchecked.append(uri)
        answers = self.run_each(lambda uri: self.get(uri, 0, 1), unchecked)
        for uri, answer in zip(unchecked, answers, strict=True):
            target, place, manifest = chunks[uri]
            if isinstance(answer, bytes):
                manifest.checked[place.row] = True
            else:
                found[uri] = answer or TransferError(f"Icechunk cannot read {uri} in {target}")
        return found


def _extent(uri: str, blob: Blob | Exception, place: ChunkPlace) -> Extent | Exception:
    return Extent.within(uri, blob, place.offset, place.length) if isinstance(blob, Blob) else blob


def _collected(uri: str, file: str) -> TransferError:
    return TransferError(
        f"cannot read {uri}: its file {file} does not exist. The copy of the repository is"
        " incomplete, or the snapshot has expired and was garbage-collected"
    )
