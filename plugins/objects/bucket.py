"""A bucket, container or web server, and each request to it that NIXL does not make."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any, TypeVar

from damacy.agent.backend import SAME_SECOND_S, Blob, Version
from damacy.plugins.compiled import ObstoreCall
from damacy.plugins.objects.bucket_client import BucketClient, FailedAttempt
from damacy.plugins.objects.clients import Via
from damacy.plugins.objects.connector import Connector
from damacy.plugins.objects.content_encoding import compressions, decoded
from damacy.plugins.objects.faults import ENDLESS_LISTING, FaultKind, RequestFault, classify
from damacy.plugins.objects.obstore_runtime import wait_for_call
from damacy.plugins.objects.s3_folders import Page, list_folders, read_page

PAGE_KEYS = 1000  # of a listing
_REDIRECT_CHECKS = 8  # the first keys may be of metadata, and only chunks be redirected
Entry = tuple[int, Version]  # with the size
Body = TypeVar("Body", bound=Sized)


class Bucket:
    """Each method blocks, and raises a Fault when retries do not help."""

    def __init__(self, connector: Connector, stopped: threading.Event) -> None:
        self.connector = connector
        self.session = BucketClient(connector, stopped)
        self._stopped = stopped
        self._redirect_checks = 0

    def is_due_for_redirect_check(self) -> bool:
        """Ask before obstore or NIXL is given keys. It is true for the first few times."""
        access = self.session.client().access
        is_due = access.may_leak_token and access.store and self._redirect_checks < _REDIRECT_CHECKS
        self._redirect_checks += bool(is_due)
        return bool(is_due)

    def check_for_redirect(self, key: str) -> None:
        with contextlib.suppress(RequestFault):  # the request that follows will report it
            self._get(key, {"range": (0, 1)})

    def head(self, key: str, failed: FailedAttempt | None = None) -> Entry:
        """Its ABSENT may also mean that the bucket is, since a reply to HEAD has no body."""
        try:
            return self.entry_of(self.session.request(lambda store: store.head(key), failed=failed))
        except RequestFault as fault:
            if fault.kind not in (FaultKind.REFUSED, FaultKind.NEEDS_URLLIB3):
                raise
        return self.fetch_start(key, 1)[0]  # some servers know no HEAD, or give it no size

    def fetch(self, key: str, span: slice) -> tuple[Entry, bytes]:
        """`content[span]`, in one request where the server allows."""
        start, stop = span.start or 0, span.stop
        if start == 0 and stop is not None and stop > 0:
            return self.fetch_start(key, stop)
        is_suffix = start < 0 and stop is None and self.connector.has_suffix_ranges
        if is_suffix or 0 < start < (stop or 0):
            try:
                wanted = {"suffix": -start} if is_suffix else (start, stop)
                entry, content = self._get(key, {"range": wanted})
                return entry, bytes(content)
            except (
                RequestFault
            ) as fault:  # the object is empty, or the server knows only bounded ranges
                if fault.kind not in (
                    FaultKind.BAD_RANGE,
                    FaultKind.RANGE_IGNORED,
                    FaultKind.REFUSED,
                ):
                    raise
        try:
            entry = self.head(key)
        except RequestFault as fault:
            if fault.kind is not FaultKind.ABSENT:
                raise
            entry = self.fetch_start(key, 1)[0]  # to learn what is absent
        start, stop, _ = span.indices(entry[0])
        if start >= stop:
            return entry, b""
        return entry, bytes(self.read(key, Blob(key, *entry), start, stop - start)[1])

    def fetch_start(self, key: str, nbytes: int) -> tuple[Entry, bytes]:
        """Asking for more than it holds marks a document, whose Content-Encoding is undone.

        That of a chunk stays, since uploaders also use it as a label for the array's own codec.
        """

        def send(store: Any) -> tuple[Entry, bytes]:
            try:
                reply = store.get(key, options={"range": (0, nbytes)})
            except Exception as error:
                # An empty object has no ranges, and the start can be had without them.
                if classify(error, ()).kind not in (FaultKind.BAD_RANGE, FaultKind.RANGE_IGNORED):
                    raise
                reply = store.get(key, options={})
            entry, encoding = (
                self.entry_of(reply.meta),
                reply.attributes.get("Content-Encoding", ""),
            )
            if 0 < entry[0] < nbytes and compressions(encoding):
                return entry, decoded(bytes(reply.bytes()), encoding, nbytes)
            if reply.range[1] <= nbytes:
                return entry, bytes(self._received(reply)[1])
            return entry, of_length(next(reply.stream(nbytes), b"")[:nbytes], nbytes)

        needs_urllib3 = self.connector.documents_need_urllib3
        via = Via.URLLIB3_IF_ABLE if needs_urllib3 else Via.OBSTORE_IF_ABLE
        return self.session.request(send, via)

    def read(
        self, key: str, blob: Blob, offset: int, length: int, failed: FailedAttempt | None = None
    ) -> tuple[Version, memoryview]:
        """A range of the version that `blob` describes, as far as its size and ETag tell."""
        entry, content = self._get(key, self.read_options(blob, offset, length), failed)
        if fault := change_since(blob, entry):
            raise fault
        return entry[1], content

    def read_options(self, blob: Blob, offset: int, length: int) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if length < blob.size:
            options["range"] = offset, offset + length
        # Web servers have all sorts of ETags, which may not match themselves. Theirs are only
        # compared with that of the reply.
        if blob.version.tag and self.connector.has_if_match:
            options["if_match"] = f'"{blob.version.tag}"'
        return options

    def listing(self, prefix: str, pages: int) -> tuple[dict[str, Entry], bool]:
        """The first objects under a folder, and whether the server ended the listing itself."""

        options = self.connector.options
        page_s = min(
            2 * options.stall_timeout_s, options.deadline_s
        )  # so that a stall shows as one

        def send(store: Any) -> tuple[dict[str, Entry], bool]:
            next_page, entries = store.pages(prefix, PAGE_KEYS), {}
            try:
                with contextlib.suppress(StopAsyncIteration):
                    for _ in range(pages):
                        page = self._list_within(page_s, next_page)
                        entries.update({each["path"]: self.entry_of(each) for each in page})
            except Exception as error:
                if classify(error, ()).is_throttling:
                    self._learn_wait(prefix)
                raise
            return entries, len(entries) < pages * PAGE_KEYS

        return self.session.request(send, Via.OBSTORE_ONLY)

    def folders(self, prefix: str, limit: int) -> list[str]:
        """All their names, or at least `limit`."""
        deadline_s = self.connector.options.deadline_s
        if self.connector.has_s3_listings and self.session.client().urllib3:
            return list_folders(self._page_of_folders, prefix, limit, deadline_s)
        found = self.session.request(
            lambda store: self._list_within(deadline_s, partial(store.start_folders, prefix)),
            Via.OBSTORE_ONLY,
        )
        return sorted(each.rpartition("/")[2] for each in found["common_prefixes"])

    def entry_of(self, meta: Mapping[str, Any]) -> Entry:
        """Some listings leave out the quotes of an ETag.

        Last-Modified is no tag: mirrors differ in it, and some servers give the request's time.
        """
        tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
        if tag and self.connector.has_exact_etags:
            return meta["size"], Version(tag)
        written = int(meta["last_modified"].timestamp())  # 0 if the server does not say
        is_recent = time.time() - written < SAME_SECOND_S
        if tag:
            return meta["size"], Version(tag, is_weak=is_recent)
        return meta["size"], Version(0, written, is_weak=is_recent or not written)

    def _received(self, reply: Any) -> tuple[Entry, memoryview]:
        start, stop = reply.range
        return self.entry_of(reply.meta), of_length(memoryview(reply.bytes()), stop - start)

    def _list_within(self, seconds: float, start: Callable[[], ObstoreCall]) -> Any:
        """obstore follows empty pages for as long as the server sends them."""
        try:
            return wait_for_call(start, seconds, self._stopped)
        except TimeoutError:
            raise RequestFault(FaultKind.REFUSED, ENDLESS_LISTING) from None

    def _learn_wait(self, prefix: str) -> None:
        """Raises the refusal of a listing again, with the Retry-After that obstore hides."""
        if self.connector.has_s3_listings and (store := self.session.client().urllib3):
            read_page(store, {"list-type": "2", "max-keys": "1", "prefix": prefix})

    def _page_of_folders(self, query: Mapping[str, str]) -> Page:
        return self.session.request(lambda store: read_page(store, query), Via.URLLIB3_IF_ABLE)

    def _get(
        self, key: str, options: Any, failed: FailedAttempt | None = None
    ) -> tuple[Entry, memoryview]:
        return self.session.request(
            lambda store: self._received(store.get(key, options=options)), failed=failed
        )


def change_since(blob: Blob, entry: Entry) -> RequestFault | None:
    if blob.has_changed(*entry):
        return RequestFault(FaultKind.CHANGED, "the server now gives it another size or ETag")
    return None


def of_length(content: Body, nbytes: int) -> Body:
    """obstore holds a body to its Content-Length, but not to its Content-Range."""
    if len(content) != nbytes:
        raise RequestFault(
            FaultKind.TRANSIENT, f"the server sent {len(content)} bytes in place of {nbytes}"
        )
    return content
