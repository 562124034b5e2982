"""Reads a bucket's ranges through NIXL, and hands back each one that is in any doubt.

NIXL gives no reason for a failure, so what is handed back is read by obstore, which does.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from damacy.agent import Blob
from damacy.agent.errors import NixlError, NixlStatus, Refusal
from damacy.agent.workers import ThreadRefused, start_thread
from damacy.plugins.objects.bucket import Bucket
from damacy.plugins.objects.connector import NixlAccess
from damacy.plugins.objects.delivery import ObjectRead
from damacy.plugins.objects.nixl_client import NixlObjectClient, NixlRequest

_log = logging.getLogger("damacy")

_CLIENT_REQUESTS = 25  # the connections of an AWS client, which NIXL has no parameter for
_MAX_BYTES_IN_FLIGHT = 256 << 20
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 2e-4, 2e-2
_POLLS_PER_REQUEST = 16
_FAILURES_BEFORE_A_REST = 16
_REST_S = 30.0
# A reply that is cut within the head escapes the check. A shorter one would match chunks' headers.
_HEAD_BYTES, _HEAD_ROW = 32, -1
_MAX_HEADS = 1 << 16


class NixlRoute:
    """A queue, and a thread that keeps `max_requests` of it in flight. NIXL has to be polled."""

    def __init__(
        self,
        bucket: Bucket,
        access: NixlAccess,
        max_requests: int,
        cpus: frozenset[int],
        hand_back: Callable[[Sequence[ObjectRead]], None],
    ) -> None:
        """Raises NixlError if the plugin does not start."""
        self.name = access.plugin
        self._bucket = bucket
        self._hand_back = hand_back
        self._max_requests = max_requests
        self._heads = _Heads() if access.may_miss_ignored_range else None
        self._clients = [NixlObjectClient(access, min(max_requests, _CLIENT_REQUESTS))]
        self._queue: deque[ObjectRead] = deque()
        self._woken = threading.Event()
        self._stopped = False
        self._awaited = self._awaited_bytes = self._given_up = 0  # of the requests in flight
        self._usual_s = 0.0  # that a request takes
        self._failures_in_a_row = 0
        self._rest_until = self._check_stalls_at = 0.0
        self.thread = start_thread(self.name.lower(), self._run, cpus)

    def put(self, reads: Sequence[ObjectRead]) -> None:
        self._queue.extend(reads)
        self._woken.set()

    def stop(self) -> None:
        """The thread goes on until NIXL has ended every request, and then frees the clients."""
        self._stopped = True
        self._woken.set()

    def _run(self) -> None:
        while not self._stopped:
            if self._queue:
                self._start_queued()
            if self._awaited:
                pause = self._usual_s / _POLLS_PER_REQUEST
                time.sleep(min(max(pause, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
            else:
                self._woken.wait()
                self._woken.clear()
            self._collect()
        self._queue.clear()
        self._close_clients(but=None)
        while self._clients:
            time.sleep(_LONGEST_PAUSE_S)
            self._collect()
            self._close_clients(but=None)

    def _start_queued(self) -> None:
        try:
            rests = time.monotonic() < self._rest_until or self._bucket.session.retry_after.holds
            if not rests and 2 * self._given_up <= self._max_requests:
                access = self._bucket.session.client().access.nixl
                if isinstance(access, NixlAccess):
                    self._close_clients(but=access)  # those with expired credentials
                    self._fill(access)
                    if self._awaited:
                        return
        except Exception as error:  # the ranges must end, whatever went wrong
            reason = error if isinstance(error, NixlError | ThreadRefused) else type(error).__name__
            self._rest("does not start a read", reason)
        self._hand_back([self._queue.popleft() for _ in range(len(self._queue))])

    def _fill(self, access: NixlAccess) -> None:
        clients = [client for client in self._clients if client.access == access]
        while self._queue and self._awaited_bytes < _MAX_BYTES_IN_FLIGHT:
            client = next((each for each in clients if len(each.requests) < each.width), None)
            if not client:
                spare = self._max_requests - sum(each.width for each in clients)
                if not spare:
                    return
                try:
                    clients.append(client := NixlObjectClient(access, min(spare, _CLIENT_REQUESTS)))
                except ThreadRefused:
                    if not clients:
                        raise
                    self._max_requests -= spare
                    return
                self._clients.append(client)
            read = (self._heads and self._heads.lacking(self._queue[0])) or self._queue[0]
            client.start(read)
            self._awaited += 1
            self._awaited_bytes += read.length
            if self._heads and read.row == _HEAD_ROW:
                self._heads.coming.add(read.blob)
            else:
                self._queue.popleft()

    def _collect(self) -> None:
        now, heads = time.monotonic(), self._heads
        for client in self._clients:
            for request, refusal in client.ended():
                if request.given_up:
                    self._given_up -= 1
                elif heads and request.read.offset and request.read.blob in heads.coming:
                    continue
                else:
                    self._usual_s += (now - request.started - self._usual_s) / 16
                    self._settle(request, refusal)
                client.release(request)
        if now > self._check_stalls_at:
            self._give_up_stalled(now)

    def _give_up_stalled(self, now: float) -> None:
        """Each keeps its buffer and its place in the client, until NIXL gives up too."""
        options = self._bucket.connector.options
        self._check_stalls_at = now + options.stall_timeout_s / 8
        for request in (each for client in self._clients for each in client.requests):
            if not request.given_up:
                request.note_progress(now)
                stalled = now > request.progress_at + options.stall_timeout_s
                if stalled or now > request.started + options.deadline_s:
                    request.given_up = True
                    self._given_up += 1
                    self._settle(request, Refusal(self.name, NixlStatus.IN_PROGRESS))

    def _settle(self, request: NixlRequest, refusal: Refusal | None) -> None:
        read, heads = request.read, self._heads
        self._awaited -= 1
        self._awaited_bytes -= read.length
        self._failures_in_a_row = self._failures_in_a_row + 1 if refusal else 0
        if refusal and self._failures_in_a_row >= _FAILURES_BEFORE_A_REST:
            self._rest("keeps failing", refusal.of(read.blob.uri))
        content = None if refusal else request.content()
        if heads and read.row == _HEAD_ROW:
            heads.learn(read.blob, content)
        elif content and not (heads and heads.may_hold_start(read, content)):
            read.delivery.deliver(read, content, self.name)
        else:
            self._hand_back([read._replace(refusal=refusal)])

    def _close_clients(self, but: NixlAccess | None) -> None:
        for client in [each for each in self._clients if not each.requests and each.access != but]:
            self._clients.remove(client)
            client.close()

    def _rest(self, what: str, reason: object) -> None:
        if time.monotonic() > self._rest_until and not self._stopped:
            _log.log(
                logging.DEBUG if self._rest_until else logging.WARNING,
                "NIXL's %s backend %s on %s; obstore reads in its place for a while (%s)",
                *(self.name, what, self._bucket.connector.url, reason),
            )
            self._rest_until = time.monotonic() + _REST_S


class _Heads:
    """The first bytes of objects, which is what a server sends that ignores Range.

    They may turn up anywhere in a range, since the client resumes a cut body with a new request.
    """

    def __init__(self) -> None:
        self.coming: set[Blob] = set()
        self._known: dict[Blob, bytes] = {}
        self._asked_for: ObjectRead | None = None

    def lacking(self, read: ObjectRead) -> ObjectRead | None:
        """What to read just before `read`, so that it can be checked."""
        blob = read.blob
        if not read.offset or blob in self._known or blob in self.coming or read is self._asked_for:
            return None
        self._asked_for = read
        return read._replace(row=_HEAD_ROW, offset=0, length=min(_HEAD_BYTES, blob.size))

    def learn(self, blob: Blob, head: memoryview | None) -> None:
        self.coming.remove(blob)
        if len(self._known) > _MAX_HEADS:
            self._known = {}
        if head:
            self._known[blob] = _sure_part(bytes(head))

    def may_hold_start(self, read: ObjectRead, content: memoryview) -> bool:
        body = bytes(content)
        head = self._known.get(read.blob) if read.offset else _sure_part(body[:_HEAD_BYTES])
        return head is None or _find_start(head, body, 0 if read.offset else 1) < len(body)


def _sure_part(head: bytes) -> bytes:
    """Up to where the object may have started again."""
    return head[: _find_start(head, head, 1)]


def _find_start(head: bytes, body: bytes, first: int) -> int:
    """Where `head` lies in `body`, perhaps cut short by its end; else the length of `body`."""
    if (found := body.find(head, first)) >= 0:
        return found
    at = body.find(head[0], max(first, len(body) - len(head)))
    while at >= 0 and not head.startswith(body[at:]):
        at = body.find(head[0], at + 1)
    return at if at >= 0 else len(body)
