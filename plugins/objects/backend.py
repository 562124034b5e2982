"""The backend of every object store.

    metadata, sizes   obstore, on the lookup threads
    ranges            NIXL's plugin, where the store has one and it can be used (nixl_route.py),
                      and then a lookup that confirms the objects' versions (confirm.py)
                      obstore, for all others and for each that NIXL fails (bucket.py)

Retries, with backoff and renewed credentials, are in bucket_client.py. urllib3 stands in for
obstore where that cannot make a request (clients.py).
"""

from __future__ import annotations

import atexit
import itertools
import logging
import resource
import threading
import time
import weakref
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from damacy.agent import (
    AgentClosed,
    Backend,
    BackendUnavailable,
    Blob,
    MemoryKind,
    Region,
    Settings,
    TransferError,
)
from damacy.agent.backend import Job, Ranges
from damacy.agent.errors import NixlError
from damacy.agent.uris import split_url
from damacy.agent.workers import ThreadRefused, Workers, join_threads
from damacy.plugins.objects.bucket import Bucket, Entry
from damacy.plugins.objects.confirm import Confirmer
from damacy.plugins.objects.connector import Connector
from damacy.plugins.objects.delivery import OBSTORE, Delivery, ObjectRead
from damacy.plugins.objects.faults import FaultKind, RequestFault
from damacy.plugins.objects.nixl_route import NixlRoute
from damacy.plugins.objects.options import BucketOptions, StorageOptions
from damacy.plugins.objects.sizes import Sizes

_log = logging.getLogger("damacy")

_FILES_PER_REQUEST = 16  # NIXL's clients and obstore's each keep sockets, and so does the program
_MAX_NIXL_BUCKETS = 8  # each has threads and connections of its own
_PATIENCE_AT_CLOSE_S = 0.5
_CONFIRMING_ROUNDS = 4  # at once


@dataclass
class _Opened:
    bucket: Bucket
    sizes: Sizes
    confirmer: Confirmer
    route: NixlRoute | None = None
    route_chosen: bool = False
    choosing: threading.Lock = field(default_factory=threading.Lock)


class ObjectStore(Backend):
    memory = frozenset({MemoryKind.HOST})
    request_bytes = 256 << 10  # a request's share of 10 Gbit/s, with 128 of 30 ms in flight
    max_requests: ClassVar[int] = 128

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._options = StorageOptions(settings.storage_options)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _FILES_PER_REQUEST
        self._width = self._options.get("max_requests") or min(max(files, 4), self.max_requests)
        self._max_routes = min(max(2 * files // self._width, 1), _MAX_NIXL_BUCKETS)
        # Apart, so that the next batch's metadata does not queue behind this one's chunks.
        self._lookups = Workers("lookup", self._width, settings.cpus)
        self._readers = Workers("get", self._width, settings.cpus)
        self._confirmers = Workers("confirm", _CONFIRMING_ROUNDS, settings.cpus)
        self._opened: dict[str, _Opened] = {}
        self._routes: list[NixlRoute] = []
        self._deliveries = weakref.WeakSet[Delivery]()
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    @abstractmethod
    def connector(self, url: str, options: BucketOptions) -> Connector:
        """For the bucket at `url`. It must not block."""

    def split(self, uri: str) -> tuple[str, str]:
        """The URL of the bucket, and the key in it."""
        url = split_url(uri)
        return url.root, url.path

    def register(self, region: Region) -> None:
        """Bytes are copied into it, as delivery.py explains."""

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        return self._stat(uris, Sizes.of)

    def stat_again(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        return self._stat(uris, Sizes.current)

    def _stat(
        self,
        uris: Sequence[str],
        ask: Callable[[Sizes, list[str]], list[Entry | RequestFault | None]],
    ) -> list[Blob | TransferError | None]:
        by_bucket: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for uri in uris:
            url, key = self.split(uri)
            by_bucket[url][uri] = key
        found: dict[str, Blob | TransferError | None] = {}
        for url, keys in by_bucket.items():
            opened = self._open(url)
            for uri, entry in zip(keys, ask(opened.sizes, list(keys.values())), strict=True):
                if isinstance(entry, RequestFault):
                    found[uri] = opened.bucket.session.explain(uri, entry)
                else:
                    found[uri] = entry and Blob(uri, *entry)
        return [found[uri] for uri in uris]

    def fetch(self, uri: str, span: slice) -> tuple[Blob, bytes] | None:
        url, key = self.split(uri)
        bucket = self._open(url).bucket
        try:
            entry, content = self._lookups.submit(bucket.fetch, key, span).result()
        except RequestFault as fault:
            if fault.kind is FaultKind.ABSENT:
                return None
            raise bucket.session.explain(uri, fault) from None
        return Blob(uri, *entry), content

    def children(self, uri: str, limit: int) -> list[str]:
        url, key = self.split(uri)
        bucket = self._open(url).bucket
        if not bucket.connector.has_listings:
            return []
        try:
            return self._lookups.submit(bucket.folders, key, limit).result()[:limit]
        except RequestFault as fault:
            raise bucket.session.explain(uri, fault) from None

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        rows = ranges.tolist()
        places = {index: self.split(blobs[index].uri) for index in {row[0] for row in rows}}
        # First, since it may raise, and no read may then be under way.
        routes = {url: self._route(self._open(url)) for url in {url for url, _ in places.values()}}
        doubted = bytearray(len(blobs))
        jobs, first = [], 0
        for url, grouped in itertools.groupby(rows, lambda row: places[row[0]][0]):
            run, route, opened = list(grouped), routes[url], self._open(url)
            mover = route.name if route else OBSTORE
            delivery = Delivery(region, len(run), mover, doubted, opened.confirmer.put)
            with self._lock:
                self._check_open()
                self._deliveries.add(delivery)
            reads = []
            for row, (index, offset, length, target) in enumerate(run):
                key, blob = places[index][1], blobs[index]
                read = ObjectRead(delivery, row, key, index, blob, offset, length, target)
                if offset + length <= read.blob.size:
                    reads.append(read)
                else:
                    delivery.fail(read, _too_short(read))
            if route:
                route.put(reads)
            else:
                self._read_with_obstore(opened.bucket, reads)
            jobs.append(
                Job(first, delivery.outcome, mover, delivery.rerouted, doubted, self._progress)
            )
            first += len(run)
        return jobs

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            deliveries = list(self._deliveries)
        for delivery in deliveries:
            delivery.abort()
        for route in self._routes:
            route.stop()
        self._lookups.stop()
        self._readers.stop()
        self._confirmers.stop()

    def join(self, deadline: float) -> bool:
        """Always true: a request that is stuck writes to its own buffer, and ends by itself."""
        atexit.unregister(self._end_at_exit)
        deadline = min(deadline, time.monotonic() + _PATIENCE_AT_CLOSE_S)
        join_threads([route.thread for route in self._routes], deadline)
        self._lookups.join(deadline)
        self._readers.join(deadline)
        self._confirmers.join(deadline)
        self._routes, self._opened = [], {}
        return True

    def _progress(self) -> list[int]:
        """Of all jobs, since one may be queued behind the others. Each request has a deadline."""
        with self._lock:
            return [delivery.left for delivery in self._deliveries if not delivery.outcome.done()]

    def _end_at_exit(self) -> None:
        """The AWS library shuts down with the process, and should by then have no clients."""
        self.stop()
        self.join(time.monotonic() + _PATIENCE_AT_CLOSE_S)

    def _check_open(self) -> None:
        if self._stopped.is_set():
            raise AgentClosed("the agent is closed")

    def _open(self, url: str) -> _Opened:
        self._lookups.check_process()
        with self._lock:
            self._check_open()
            if url not in self._opened:
                if url.endswith("://"):
                    raise BackendUnavailable(f"a URI that starts {url}/ names no bucket or server")
                bucket = Bucket(self.connector(url, self._options.of(url)), self._stopped)
                sizes = Sizes(bucket, self._lookups)
                confirmer = Confirmer(bucket, sizes, self._confirmers)
                self._opened[url] = _Opened(bucket, sizes, confirmer)
            return self._opened[url]

    def _route(self, opened: _Opened) -> NixlRoute | None:
        with opened.choosing:
            connector = opened.bucket.connector
            if not opened.route_chosen and connector.options.nixl is not False:
                route = self._start_route(opened.bucket)
                if isinstance(route, NixlRoute):
                    opened.route = route
                elif connector.options.nixl:
                    raise BackendUnavailable(
                        f"storage_options has nixl=True for {connector.url}, but {route};"
                        " leave the option out to read with obstore"
                    )
                else:
                    _log.info("%s is read with obstore: %s", connector.url, route)
            opened.route_chosen = True
        return opened.route

    def _start_route(self, bucket: Bucket) -> NixlRoute | str:
        """Or else the reason why there is none."""
        access = bucket.session.client().access.nixl
        if isinstance(access, str):
            return access
        if len(self._routes) >= self._max_routes and not bucket.connector.options.nixl:
            return f"NIXL already serves {len(self._routes)} buckets"
        hand_back = partial(self._read_with_obstore, bucket)
        try:
            route = NixlRoute(bucket, access, self._width, self.settings.cpus, hand_back)
        except (NixlError, BackendUnavailable, ThreadRefused) as error:
            return f"NIXL's {access.plugin} plugin does not start ({error})"
        with self._lock:
            if not self._routes:
                atexit.register(self._end_at_exit)
            self._routes.append(route)
        if self._stopped.is_set():
            route.stop()
        return route

    def _read_with_obstore(self, bucket: Bucket, reads: Sequence[ObjectRead]) -> None:
        for read in reads:
            try:
                self._readers.submit(_read, bucket, read)
            except AgentClosed:  # `stop` has ended their jobs
                return
            except ThreadRefused:  # the job must end
                _read(bucket, read)


def _read(bucket: Bucket, read: ObjectRead) -> None:
    delivery, uri = read.delivery, read.blob.uri
    if delivery.outage:
        delivery.fail(read, delivery.outage)
        return
    try:
        version, content = bucket.read(read.key, read.blob, read.offset, read.length)
        delivery.note_version(read, version)
        delivery.deliver(read, content, OBSTORE)
    except RequestFault as fault:
        error = bucket.session.explain(uri, fault)
        if fault.is_outage:
            delivery.outage = error
        delivery.fail(read, error)
    except Exception as other:  # the job must end, whatever went wrong
        delivery.fail(read, TransferError(f"cannot read {uri}: {other!r}"))


def _too_short(read: ObjectRead) -> TransferError:
    return TransferError(
        f"cannot read {read.blob.uri}: it has {read.blob.size} bytes,"
        f" but {read.offset} to {read.offset + read.length} are needed"
    )
