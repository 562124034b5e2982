"""The backend of every object store.

    ranges            NIXL's plugin, where the store has one and it can be used (nixl_route.py),
                      and then a lookup that confirms the objects' versions (confirm.py)
                      obstore, for all others and for each that NIXL fails (requests.py)
    sizes             listings, HEADs, or the read itself (sizes.py, early_reads.py)
    metadata          obstore, on the lookup threads

One thread makes obstore's requests (dispatcher.py). For each bucket (traffic.py) it keeps as many
in flight as the bucket's speed allows (flow.py), and hedges those that are late (hedging.py).
Retries, with backoff and renewed credentials, are in bucket_client.py. urllib3 stands in for
obstore where that cannot make a request (clients.py).
"""

from __future__ import annotations

import itertools
import os
import resource
import threading
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
from damacy.agent.at_exit import ExitTurn, call_at_exit, cancel_at_exit
from damacy.agent.backend import BLOB, Job, Ranges
from damacy.agent.fair_share import memory_share
from damacy.agent.uris import split_url
from damacy.agent.workers import Workers
from damacy.plugins.objects.connector import Access, Connector
from damacy.plugins.objects.dispatcher import Dispatcher
from damacy.plugins.objects.faults import FaultKind, RequestFault
from damacy.plugins.objects.flow import FIRST_REQUESTS, USUAL_GAP_BYTES
from damacy.plugins.objects.open_bucket import BucketResources, OpenBucket
from damacy.plugins.objects.options import BucketOptions, StorageOptions
from damacy.plugins.objects.sizes import Answer

_FILES_PER_REQUEST = 16  # NIXL's clients and obstore's each keep sockets, and so does the program
_MAX_NIXL_BUCKETS = 8  # each has threads and connections of its own
_PATIENCE_AT_CLOSE_S = 0.5
_CONFIRMING_ROUNDS = 4  # at once
# Requests fill buffers of their own. 8 MiB take 120 ms at 90 MB/s, so 100 Gbit/s need the most.
_FEWEST_BYTES_IN_FLIGHT, _MOST_BYTES_IN_FLIGHT, _MEMORY_SHARE = 64 << 20, 1536 << 20, 1 / 16


class ObjectStore(Backend):
    memory = frozenset({MemoryKind.HOST})
    request_bytes = USUAL_GAP_BYTES  # until it is measured
    max_requests: ClassVar[int] = 512

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._options = StorageOptions(settings.storage_options)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _FILES_PER_REQUEST
        chosen = self._options.get("max_requests")
        most = chosen or min(max(files, 4), self.max_requests)
        nixl_buckets = min(max(2 * files // most, 1), _MAX_NIXL_BUCKETS)
        nbytes = max(int(_MEMORY_SHARE * memory_share()), _FEWEST_BYTES_IN_FLIGHT)
        self._resources = BucketResources(
            first_requests=chosen or FIRST_REQUESTS,
            most_requests=most,
            most_bytes=min(nbytes, _MOST_BYTES_IN_FLIGHT),
            nixl_buckets=threading.Semaphore(nixl_buckets),
            cpus=settings.cpus,
            dispatcher=Dispatcher(most, settings.cpus, self.stop),
            readers=Workers("get", 2 * most, settings.cpus),  # with those that lost to a hedge
            lookers=Workers("lookup", most, settings.cpus),
            confirmers=Workers("confirm", _CONFIRMING_ROUNDS, settings.cpus),
            stopped=threading.Event(),
            on_measured=self._note_speed,
        )
        self.window_bytes = min(FIRST_REQUESTS, most) * USUAL_GAP_BYTES
        self._buckets: dict[str, OpenBucket] = {}
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @abstractmethod
    def connector(self, url: str, options: BucketOptions) -> Connector:
        """For the bucket at `url`. It must not block."""

    def split(self, uri: str) -> tuple[str, str]:
        """The URL of the bucket, and the key in it."""
        url = split_url(uri)
        return url.root, url.path

    def access(self, uri: str) -> Access:
        """The address and credentials of its bucket, for a library that makes its own requests."""
        return self._open(self.split(uri)[0]).bucket.session.client().access

    def register(self, region: Region) -> None:
        """Bytes are copied into it, as compiled/object_rows.py explains."""

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        return self._stat(uris, lambda opened, keys: opened.sizes.of(keys))

    def stat_again(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        return self._stat(uris, lambda opened, keys: opened.sizes.current(keys)[0])

    def stat_to_read(self, uris: Sequence[str], nbytes: int) -> list[Blob | TransferError | None]:
        return self._stat(uris, lambda opened, keys: opened.sizes_by_reading(keys, nbytes))

    def forget_listings(self) -> None:
        for opened in list(self._buckets.values()):
            opened.sizes.forget_listings()

    def _stat(
        self, uris: Sequence[str], ask: Callable[[OpenBucket, list[str]], list[Answer]]
    ) -> list[Blob | TransferError | None]:
        by_bucket: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for uri in uris:
            url, key = self.split(uri)
            by_bucket[url][uri] = key
        found: dict[str, Blob | TransferError | None] = {}
        for url, keys in by_bucket.items():
            opened = self._open(url)
            opened.check_for_redirect(next(iter(keys.values())))
            for uri, entry in zip(keys, ask(opened, list(keys.values())), strict=True):
                if isinstance(entry, RequestFault):
                    found[uri] = opened.bucket.session.explain(uri, entry)
                else:
                    found[uri] = entry and Blob(uri, *entry)
        return [found[uri] for uri in uris]

    def fetch(self, uri: str, span: slice) -> tuple[Blob, bytes] | None:
        url, key = self.split(uri)
        opened = self._open(url)
        try:
            entry, content = opened.fetch(key, span)
        except RequestFault as fault:
            if fault.kind is FaultKind.ABSENT:
                return None
            raise opened.bucket.session.explain(uri, fault) from None
        return Blob(uri, *entry), content

    def server_of(self, uri: str) -> str:
        url, _ = self.split(uri)
        config = self._open(url).bucket.session.client().access.config
        return str(config.get("endpoint") or config.get("base_url") or url)

    def children(self, uri: str, limit: int) -> list[str]:
        url, key = self.split(uri)
        bucket = self._open(url).bucket
        if not bucket.connector.has_listings:
            return []
        try:
            return self._resources.lookers.submit(bucket.folders, key, limit).result()[:limit]
        except RequestFault as fault:
            raise bucket.session.explain(uri, fault) from None

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        numbers = ranges[:, BLOB].tolist()
        places = {number: self.split(blobs[number].uri) for number in set(numbers)}
        some_key = dict(places.values())
        buckets = {url: self._open(url) for url in some_key}
        for url, opened in buckets.items():  # first, since it may raise, and no read may then run
            opened.check_for_redirect(some_key[url])
            opened.prepare_to_read()
        doubted, jobs = bytearray(len(blobs)), []
        for url, rows in _runs(numbers, places, len(buckets)):
            keys = {number: places[number][1] for number in set(numbers[rows])}
            job = buckets[url].read(blobs, keys, ranges[rows], region, doubted)
            jobs.append(
                Job(rows.start, job.outcome, job.mover, job.rerouted, doubted, self._progress)
            )
        return jobs

    def stop(self) -> None:
        resources = self._resources
        if os.getpid() != self._pid:  # a fork has no threads to stop, and locks may be held
            return
        with self._lock:
            resources.stopped.set()
        for opened in list(self._buckets.values()):
            opened.stop()
        for threads in resources.threads:
            threads.stop()

    def join(self, deadline: float) -> bool:
        """Always true: a request that is stuck writes to its own buffer, and ends by itself."""
        cancel_at_exit(self._end_at_exit)
        deadline = min(deadline, time.monotonic() + _PATIENCE_AT_CLOSE_S)
        for threads in self._resources.threads:
            threads.join(deadline)
        for opened in self._buckets.values():
            opened.join(deadline)
        self._buckets = {}
        return True

    def _note_speed(self, gap_bytes: int, window_bytes: int) -> None:
        """Of the bucket that was read last."""
        self.request_bytes, self.window_bytes = gap_bytes, window_bytes

    def _progress(self) -> list[int]:
        """Of all jobs, since one may be queued behind the others. Each request has a deadline."""
        return [opened.rows_pending() for opened in list(self._buckets.values())]

    def _end_at_exit(self) -> None:
        """The AWS library should have no clients at the exit, and obstore no calls to end."""
        self.stop()
        self.join(time.monotonic() + _PATIENCE_AT_CLOSE_S)

    def _open(self, url: str) -> OpenBucket:
        resources = self._resources
        resources.lookers.check_process()
        with self._lock:
            if resources.stopped.is_set():
                raise AgentClosed("the agent is closed")
            if url not in self._buckets:
                if url.endswith("://"):
                    raise BackendUnavailable(f"a URI that starts {url}/ names no bucket or server")
                connector = self.connector(url, self._options.of(url))
                if not self._buckets:
                    resources.dispatcher.start()
                    call_at_exit(self._end_at_exit, ExitTurn.BACKENDS)
                self._buckets[url] = OpenBucket(connector, resources)
            return self._buckets[url]


def _runs(
    numbers: list[int], places: dict[int, tuple[str, str]], n_buckets: int
) -> Iterator[tuple[str, slice]]:
    """The URL and the rows of each run of rows in one bucket. `numbers` has their blobs."""
    if n_buckets == 1:  # with no Python for each row
        yield places[numbers[0]][0], slice(0, len(numbers))
        return
    first = 0
    for url, run in itertools.groupby(numbers, lambda number: places[number][0]):
        stop = first + len(list(run))
        yield url, slice(first, stop)
        first = stop
