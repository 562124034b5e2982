"""All that a backend keeps for one bucket, and the choice between NIXL and obstore for a job."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from damacy.agent import AgentClosed, BackendUnavailable, Blob, Region
from damacy.agent.backend import Failures, Ranges
from damacy.agent.errors import NixlError
from damacy.agent.workers import ThreadRefused, Workers, join_threads
from damacy.plugins.objects.bucket import Bucket, Entry
from damacy.plugins.objects.confirm import Confirmer
from damacy.plugins.objects.connector import Connector
from damacy.plugins.objects.dispatcher import Dispatcher
from damacy.plugins.objects.early_reads import EarlyReads
from damacy.plugins.objects.faults import RequestFault
from damacy.plugins.objects.flow import Flow
from damacy.plugins.objects.heads import Heads
from damacy.plugins.objects.job import OBSTORE, ObjectJob
from damacy.plugins.objects.nixl_route import NixlRoute
from damacy.plugins.objects.requests import Found, Lookups
from damacy.plugins.objects.sizes import Answer, Sizes
from damacy.plugins.objects.traffic import Traffic

_log = logging.getLogger("damacy")


class BucketResources(NamedTuple):
    """What the buckets of one backend have in common."""

    first_requests: int
    most_requests: int
    most_bytes: int  # in flight
    nixl_buckets: threading.Semaphore
    cpus: frozenset[int]
    dispatcher: Dispatcher
    readers: Workers  # for retries, and where obstore cannot make a request
    lookers: Workers  # the same for lookups; also for metadata and listings
    confirmers: Workers
    stopped: threading.Event
    on_measured: Callable[[int, int], None]  # gets `request_bytes` and `window_bytes`

    @property
    def threads(self) -> tuple[Dispatcher | Workers, ...]:
        return self.dispatcher, self.readers, self.lookers, self.confirmers


class OpenBucket:
    def __init__(self, connector: Connector, resources: BucketResources) -> None:
        self.bucket = bucket = Bucket(connector, resources.stopped)
        self.flow = Flow(resources.first_requests, resources.most_requests)
        self._resources = resources
        self._traffic = traffic = Traffic(
            bucket,
            self.flow,
            resources.dispatcher,
            resources.readers,
            resources.lookers,
            resources.most_bytes,
            self._report_speed,
        )
        self.sizes = Sizes(bucket, resources.lookers, traffic.hedging, self._look_up)
        self._confirmer = Confirmer(bucket, self.sizes, resources.confirmers, self._nixl_reads_on)
        self._early_reads = EarlyReads(resources.most_bytes // 2)
        self._heads = Heads(self._read_beside)
        self._unfinished = weakref.WeakSet[ObjectJob | Lookups]()
        self._lock = threading.Lock()
        self._choosing = threading.Lock()
        self._has_chosen = False

    def fetch(self, key: str, span: slice) -> tuple[Entry, bytes]:
        request, started = partial(self.bucket.fetch, key, span), time.monotonic()
        found = self._traffic.hedging.run(self._resources.lookers, [request])[0].result()
        self.flow.note_duration(time.monotonic() - started)
        return found

    def check_for_redirect(self, key: str) -> None:
        if self.bucket.is_due_for_redirect_check():
            check = partial(self.bucket.check_for_redirect, key)
            self._traffic.hedging.run(self._resources.lookers, [check])[0].result()

    def sizes_by_reading(self, keys: Sequence[str], nbytes: int) -> list[Answer]:
        """Objects of up to `nbytes` are read in place of a HEAD, unless NIXL must read them."""
        if self.bucket.connector.options.nixl:
            return self.sizes.of(keys)
        return self.sizes.of(keys, partial(self._early_reads.look_up, self._look_up, nbytes))

    def prepare_to_read(self) -> None:
        """Renews the credentials when that is due. The first call starts NIXL, if it can."""
        self.bucket.session.client()
        connector = self.bucket.connector
        with self._choosing:
            if not self._has_chosen and connector.options.nixl is not False:
                why_not = self._start_route()
                if why_not and connector.options.nixl:
                    raise BackendUnavailable(
                        f"storage_options has nixl=True for {connector.url}, but {why_not};"
                        " leave the option out to read with obstore"
                    )
                if why_not:
                    _log.info("%s is read with obstore: %s", connector.url, why_not)
            self._has_chosen = True

    def read(
        self,
        blobs: Sequence[Blob],
        keys: Mapping[int, str],
        ranges: Ranges,
        region: Region,
        doubted: bytearray,
    ) -> ObjectJob:
        route, prepaid = self._choose_route(len(ranges), len(keys))
        mover = route.name if route else OBSTORE
        job = ObjectJob(blobs, keys, ranges, region, mover, doubted, self._confirmer.put)
        job.prepaid_lookups = prepaid
        self._track(job)
        job.fail_rows_past_end()
        self._early_reads.serve(job)
        if job.outcome.done():
            return job
        if not route:
            self._traffic.read(job)
        elif route.may_miss_ignored_range:
            self._heads.find(job, partial(self._read_with_heads, route, job))
        else:
            job.prepare_for_nixl(None)
            self._traffic.post(partial(route.put, job))
        return job

    def rows_pending(self) -> int:
        with self._lock:
            jobs = [each for each in self._unfinished if isinstance(each, ObjectJob)]
        return sum(int(job.fields["pending"]) for job in jobs)

    def stop(self) -> None:
        with self._lock:
            unfinished = list(self._unfinished)
        for each in unfinished:
            each.abort()
        self._early_reads.clear()
        if route := self._traffic.route:
            route.stop()

    def join(self, deadline: float) -> None:
        if route := self._traffic.route:
            join_threads(route.threads.copy(), deadline)

    def _choose_route(self, reads: int, objects: int) -> tuple[NixlRoute | None, float]:
        """None for obstore. Also gives the job's `prepaid_lookups`."""
        route = self._traffic.route
        if not (route and route.is_usable):
            return None, 0
        if self.bucket.connector.options.nixl:
            return route, 0
        prepaid = self._confirmer.prepay(reads, objects)
        return (None, 0) if prepaid is None else (route, prepaid)

    def _read_with_heads(
        self, route: NixlRoute, job: ObjectJob, heads: Mapping[int, bytes] | None
    ) -> None:
        if heads is None:  # obstore says why
            self._traffic.read(job)
        else:
            job.prepare_for_nixl(heads)
            self._traffic.post(partial(route.put, job))

    def _read_beside(self, job: ObjectJob, ranges: Ranges, region: Region) -> Future[Failures]:
        doubted = bytearray(len(job.blobs))
        other = ObjectJob(job.blobs, job.keys, ranges, region, OBSTORE, doubted, ObjectJob.end)
        self._track(other)
        self._traffic.read(other)
        return other.outcome

    def _look_up(self, keys: Sequence[str], read_bytes: int = 0) -> list[Found | RequestFault]:
        lookups = Lookups(keys, read_bytes)
        self._track(lookups)
        self._traffic.look_up(lookups)
        return lookups.outcome.result()

    def _track(self, work: ObjectJob | Lookups) -> None:
        with self._lock:
            if self._resources.stopped.is_set():
                raise AgentClosed("the agent is closed")
            self._unfinished.add(work)

    def _start_route(self) -> str:
        """Gives the reason, if there is none."""
        resources, access = self._resources, self.bucket.session.client().access.nixl
        if isinstance(access, str):
            return access
        if not (resources.nixl_buckets.acquire(False) or self.bucket.connector.options.nixl):
            return "NIXL already serves as many buckets as it may"
        limits = resources.most_requests, resources.most_bytes, resources.cpus
        try:
            self._traffic.route = route = NixlRoute(self.bucket, access, *limits, self._traffic)
        except (NixlError, BackendUnavailable, ThreadRefused) as error:
            resources.nixl_buckets.release()
            return f"NIXL's {access.plugin} plugin does not start ({error})"
        if resources.stopped.is_set():
            route.stop()
        return ""

    def _nixl_reads_on(self) -> bool:
        route = self._traffic.route
        return bool(route and (route.waiting or route.in_flight))

    def _report_speed(self) -> None:
        """A job's bytes also wait for the lookup after them, so more must be asked for."""
        flow = self.flow
        in_flight = min(flow.window_bytes, self._resources.most_bytes)
        window_bytes = int(in_flight * (1 + min(self._confirmer.usual_s / flow.usual_s, 4)))
        self._resources.on_measured(flow.gap_bytes, window_bytes)
