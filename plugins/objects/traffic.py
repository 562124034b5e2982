"""The requests to one bucket that wait, and those that are in flight."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from damacy.agent import AgentClosed, AgentError, TransferError
from damacy.agent.errors import NixlStatus, Refusal
from damacy.agent.workers import ThreadRefused, Workers
from damacy.plugins.compiled import ObstoreCall
from damacy.plugins.objects.bucket import Bucket
from damacy.plugins.objects.bucket_client import FailedAttempt
from damacy.plugins.objects.clients import Clients
from damacy.plugins.objects.dispatcher import Dispatcher
from damacy.plugins.objects.faults import FaultKind, classify
from damacy.plugins.objects.flow import Flow
from damacy.plugins.objects.hedging import Hedging
from damacy.plugins.objects.job import ObjectJob
from damacy.plugins.objects.nixl_route import NixlRoute
from damacy.plugins.objects.requests import Lookups, ObjectLookup, ObjectRequest, RangeRead


class _Line:
    """Reads have one, and lookups another: so the next batch's do not queue behind chunks."""

    def __init__(self, workers: Workers) -> None:
        self.waiting = deque[Iterator[ObjectRequest]]()
        self.in_flight = self.bytes_in_flight = 0
        self.workers = workers


class Traffic:
    """Any thread may call `read`, `look_up` and `read_again`. The rest runs on the dispatcher's."""

    def __init__(
        self,
        bucket: Bucket,
        flow: Flow,
        dispatcher: Dispatcher,
        readers: Workers,
        lookers: Workers,
        max_bytes: int,
        on_tick: Callable[[], None],
    ) -> None:
        self.hedging = Hedging(bucket, flow)
        self.route: NixlRoute | None = None
        self._bucket = bucket
        self._flow = flow
        self._dispatcher = dispatcher
        self._reads, self._lookups = _Line(readers), _Line(lookers)
        self._max_bytes = max_bytes
        self._on_tick = on_tick
        self._in_flight: dict[ObjectRequest, tuple[Clients, int]] = {}  # oldest first; its bytes
        self._late_in_nixl: list[ObjectRequest] = []
        self._throttled_so_far = 0
        self._earned_for = 0.0  # requests of this round

    def post(self, step: Callable[[], object]) -> None:
        self._dispatcher.post(self, step)

    def read(self, job: ObjectJob, first_row: int = 0) -> None:
        reads = map(partial(RangeRead, job), range(first_row, len(job.ranges)))
        self.post(partial(self._reads.waiting.append, reads))

    def look_up(self, lookups: Lookups) -> None:
        self._bucket.session.client()  # which may block, to renew the credentials
        requests = map(partial(ObjectLookup, lookups), range(len(lookups.keys)))
        self.post(partial(self._lookups.waiting.append, requests))

    def read_again(self, job: ObjectJob, row: int, refusal: Refusal | None) -> None:
        """A row that NIXL has failed, or left in doubt. Its job is among the oldest."""
        read = RangeRead(job, row)
        read.refusal = refusal
        if refusal and refusal.status is not NixlStatus.IN_PROGRESS:  # it may have been a 503
            self._bucket.session.throttled += 1
        self.post(partial(self._reads.waiting.appendleft, iter([read])))

    def note_late(self, job: ObjectJob, row: int) -> None:
        """NIXL goes on with it."""
        if self.route and self.route.hides_throttling:
            self._bucket.session.throttled += 1
        self.post(partial(self._late_in_nixl.append, RangeRead(job, row)))

    def start_waiting(self, most: int) -> None:
        limit = 0 if self._bucket.session.retry_after.holds else min(self._flow.limit, most)
        for line in self._lookups, self._reads:
            while line.waiting and line.in_flight < limit:
                if line.bytes_in_flight >= self._max_bytes:
                    break
                if not (request := next(line.waiting[0], None)):
                    line.waiting.popleft()
                elif outage := request.outage:
                    request.fail(self._bucket, outage)
                elif not request.is_settled:
                    self._start(request)
        if self.route:
            self.route.allow(max(limit - self._reads.in_flight, 0))

    def tick(self, now: float) -> bool:
        flow, route, session = self._flow, self.route, self._bucket.session
        if route:
            flow.round = flow.round.plus(route.take_tally())
        self.hedging.earn(flow.round.requests - self._earned_for)
        throttled = session.throttled - self._throttled_so_far
        self._throttled_so_far += throttled
        waits = bool(self._reads.waiting or self._lookups.waiting or (route and route.waiting))
        in_flight = self._reads.in_flight + (route.in_flight if route else 0)
        is_near_limit = 2 * max(in_flight, self._lookups.in_flight) >= flow.limit
        flow.tick(now, throttled, has_backlog=waits and is_near_limit)
        self._earned_for = flow.round.requests
        self._hedge_late(now)
        self._on_tick()
        nixl_is_busy = bool(route and route.tick(flow.usual_s, self.hedging.patience))
        return bool(waits or self._in_flight or nixl_is_busy)

    def _hedge_late(self, now: float) -> None:
        patience = self.hedging.patience
        late = [each for each in self._late_in_nixl if each.may_be_hedged and not each.is_settled]
        self._late_in_nixl[:] = late  # in place: steps that append to it may be on their way
        lost = []
        for request in self._in_flight:
            age = now - request.sent_at
            if age < patience.latency_s:
                break
            if request.is_settled:
                lost.append(request)
            elif (
                request.may_be_hedged
                and not request.has_failed_once
                and age > patience.seconds(request.nbytes) * 2**request.earlier_hedges
            ):
                late.append(request)
        for request in lost:
            if request.call:
                request.call.cancel()
            else:  # its thread goes on, but it gives up its place
                self._forget(request)
        for request in late:
            if not self.hedging.spend(now):
                break
            request.may_be_hedged = False
            self._start(request.hedge())

    def _start(self, request: ObjectRequest) -> None:
        line, clients = self._line_of(request), self._bucket.session.latest_client
        line.in_flight += 1
        line.bytes_in_flight += request.nbytes
        self._in_flight[request] = clients, request.nbytes
        request.sent_at = time.monotonic()
        try:
            if client := clients.asynchronous:
                self._await(request.send(self._dispatcher.loop, client, self._bucket))
            else:
                self._insist(request, None)
        except AgentError as error:
            self._end(request, error)
        except BaseException as error:  # a panic in Rust is no Exception
            self._recover(request, error)

    def _await(self, call: ObstoreCall) -> None:
        call.request.call = call
        self._dispatcher.calls[call] = self._receive

    def _receive(self, call: ObstoreCall) -> None:
        request: ObjectRequest = call.request
        request.call = None
        if call.error:
            self._recover(request, call.error)
            return
        try:
            next_call = request.receive(self._dispatcher.loop, call)
        except BaseException as error:
            self._recover(request, error)
            return
        if next_call:
            self._await(next_call)
        else:
            self._bucket.session.has_answered = True
            self._end(request, None)

    def _recover(self, request: ObjectRequest, error: BaseException) -> None:
        """From a fault in its first attempt."""
        clients, _ = self._in_flight[request]
        fault = classify(error, clients.access.secrets)
        request.has_failed_once = True
        if request.is_settled:
            self._forget(request)
        elif fault.kind is FaultKind.ABSENT:
            self._end(request, fault)
        else:
            self._insist(request, FailedAttempt(clients, request.sent_at, fault))

    def _insist(self, request: ObjectRequest, failed: FailedAttempt | None) -> None:
        def run() -> None:
            problem = None
            try:
                request.insist(self._bucket, failed)
            except Exception as error:  # it must end, whatever went wrong
                problem = error
            except BaseException as panic:
                problem = TransferError(f"obstore failed with {type(panic).__name__}")
            self.post(partial(self._end, request, problem))

        try:
            self._line_of(request).workers.submit(run)
        except (AgentClosed, ThreadRefused) as error:
            self._end(request, error)

    def _end(self, request: ObjectRequest, problem: Exception | None) -> None:
        self._forget(request)
        if problem:
            request.fail(self._bucket, problem)
            if self.route and request.outage:
                self.route.hand_back_waiting()
            return
        if request.may_be_hedged and not request.has_failed_once:
            seconds = time.monotonic() - request.sent_at
            self._flow.round.count(request.nbytes, seconds)
            self._flow.note_duration(seconds)
            if self.route and isinstance(request, RangeRead) and request.refusal:
                self.route.note_needless_refusal(request.refusal)
        elif self.route and request.has_failed_once:
            self.route.note_shared_refusal()
        request.finish()

    def _forget(self, request: ObjectRequest) -> None:
        if sent := self._in_flight.pop(request, None):
            line = self._line_of(request)
            line.in_flight -= 1
            line.bytes_in_flight -= sent[1]

    def _line_of(self, request: ObjectRequest) -> _Line:
        return self._lookups if request.is_lookup else self._reads
