"""Reads a bucket's ranges through NIXL, and hands back each one that is in any doubt.

Each client has a thread, which runs compiled/object_polling.py. NIXL gives no reason for a
failure, so what is handed back is read by obstore, which does.
"""

from __future__ import annotations

import ctypes
import logging
import random
import threading
import time
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from damacy.agent.errors import NixlError, Refusal
from damacy.agent.workers import ThreadRefused, start_thread
from damacy.plugins.compiled import ObjectPoller, ObjectQueue
from damacy.plugins.objects.bucket import Bucket
from damacy.plugins.objects.connector import NixlAccess
from damacy.plugins.objects.flow import Speed, Tally
from damacy.plugins.objects.job import ObjectJob
from damacy.plugins.objects.nixl_client import NixlObjectClient
from damacy.plugins.objects.tables import CLIENT_REQUESTS, RowEvent

_log = logging.getLogger("damacy")

_FAILURES_BEFORE_A_REST = 16
_REST_S = 30.0
_seeds = random.Random()  # not the program's, which its seed governs


class Fallback(Protocol):
    """Takes the rows that NIXL does not end."""

    def read(self, job: ObjectJob, first_row: int) -> None: ...

    def read_again(self, job: ObjectJob, row: int, refusal: Refusal | None) -> None: ...

    def note_late(self, job: ObjectJob, row: int) -> None: ...


@dataclass(eq=False)
class _ClientThread:
    access: NixlAccess
    width: int
    poller: ObjectPoller | None = None  # once its client has started
    is_retired: bool = False

    def retire(self) -> None:
        self.is_retired = True
        if self.poller:
            self.poller.retire()


class NixlRoute:
    """For the dispatcher's thread, but for `is_usable` and `stop`."""

    def __init__(
        self,
        bucket: Bucket,
        access: NixlAccess,
        most_requests: int,
        max_bytes: int,
        cpus: frozenset[int],
        fallback: Fallback,
    ) -> None:
        """Raises NixlError if the plugin does not start."""
        self.name = access.plugin
        self.may_miss_ignored_range = access.may_miss_ignored_range
        self.hides_throttling = access.hides_throttling
        self.threads: list[threading.Thread] = []
        self._bucket = bucket
        self._fallback = fallback
        self._most_requests = most_requests
        self._cpus = cpus
        options = bucket.connector.options
        self._queue = ObjectQueue(max_bytes, options.stall_timeout_s, options.deadline_s)
        self._jobs: dict[int, ObjectJob] = {}  # keeps the memory that the clients point into
        self._clients: list[_ClientThread] = []
        self._allowed = 0
        self._failures_in_a_row = self._successes_at_last_refusal = 0
        self._rest_until = 0.0
        self._stopped = False
        width = min(most_requests, CLIENT_REQUESTS)
        client = NixlObjectClient(access, width)
        try:
            self._add_client(access, width, client)
        except ThreadRefused:
            client.close()
            raise

    @property
    def waiting(self) -> int:
        return self._queue.waiting

    @property
    def in_flight(self) -> int:
        return self._queue.in_flight

    @property
    def is_usable(self) -> bool:
        is_clogged = 2 * self._queue.given_up > self._most_requests
        can_sign_in = isinstance(self._bucket.session.latest_client.access.nixl, NixlAccess)
        return can_sign_in and not is_clogged and time.monotonic() >= self._rest_until

    def put(self, job: ObjectJob) -> None:
        self._jobs[job.number] = job
        self._retire_outdated_clients()
        self._queue.put(job.address)

    def allow(self, requests: int) -> None:
        self._allowed = requests
        self._queue.allow(requests)

    def take_tally(self) -> Tally:
        return Tally(*self._queue.take_sums())

    def tick(self, usual_s: float, patience: Speed) -> bool:
        """False once it has no work left."""
        queue = self._queue
        queue.usual_s, (queue.slow_s, queue.slow_s_per_byte) = usual_s, patience
        self._retire_outdated_clients()
        if queue.waiting and self.is_usable:
            self._add_needed_clients()
        elif queue.waiting:
            self.hand_back_waiting()
        for job in list(self._jobs.values()):
            if not job.fields["holders"] and job.outcome.done():
                del self._jobs[job.number]
        return bool(self._jobs)

    def hand_back_waiting(self) -> None:
        for number, first_row in self._queue.take_back():
            self._fallback.read(self._jobs[number], first_row)

    def note_needless_refusal(self, refusal: Refusal) -> None:
        """obstore has read at once what NIXL did not."""
        if self._queue.successes != self._successes_at_last_refusal:
            return  # NIXL has read since, so the store was only busy for a moment
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _FAILURES_BEFORE_A_REST:
            self._rest("keeps failing", refusal.of(self._bucket.connector.url))

    def note_shared_refusal(self) -> None:
        """The store has refused obstore too, so it is busy and NIXL is not at fault."""
        self._failures_in_a_row = 0

    def stop(self) -> None:
        """Each thread goes on until NIXL has ended its requests, and then frees its client."""
        self._stopped = True
        for client in self._clients.copy():
            client.retire()

    def _retire_outdated_clients(self) -> None:
        """Those with expired credentials."""
        access = self._bucket.session.latest_client.access.nixl
        for client in self._clients:
            if client.access is not access and client.access != access:
                client.retire()
        self._clients = [client for client in self._clients if not client.is_retired]

    def _add_needed_clients(self) -> None:
        queue, access = self._queue, self._bucket.session.latest_client.access.nixl
        needed = min(self._allowed, queue.in_flight + queue.waiting) + queue.given_up
        places = sum(client.width for client in self._clients)
        while isinstance(access, NixlAccess) and places < min(needed, self._most_requests):
            width = min(self._most_requests - places, CLIENT_REQUESTS)
            try:
                self._add_client(access, width)
            except ThreadRefused as error:
                self._do_without(error)
                return
            places += width

    def _add_client(
        self, access: NixlAccess, width: int, client: NixlObjectClient | None = None
    ) -> None:
        state = _ClientThread(access, width)
        run = partial(self._serve, state, client)
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        self.threads.append(start_thread(self.name.lower(), run, self._cpus))
        self._clients.append(state)
        if self._stopped:
            state.retire()

    def _serve(self, state: _ClientThread, client: NixlObjectClient | None) -> None:
        try:
            client = client or NixlObjectClient(state.access, state.width)
        except Exception as error:  # the ranges must end, whatever went wrong
            self._do_without(error)
            state.retire()
            return
        state.poller = ObjectPoller(
            self._queue, client.handles, state.width, _seeds.getrandbits(32)
        )
        if state.is_retired:
            state.poller.retire()
        # Not even the interpreter's exit may free what NIXL can still write to.
        kept = ctypes.py_object((self, state, client))
        ctypes.pythonapi.Py_IncRef(kept)
        while reports := state.poller.serve():
            for number, row, event, status in reports:
                if job := self._jobs.get(number):
                    self._pass_on(job, row, event, client.refusal(status))
        client.close()
        self._queue.free_idle_buffers()
        ctypes.pythonapi.Py_DecRef(kept)

    def _pass_on(self, job: ObjectJob, row: int, event: int, refusal: Refusal) -> None:
        if event == RowEvent.WAS_LAST:
            job.note_last_row()
        elif event == RowEvent.SLOW:
            self._fallback.note_late(job, row)
        elif event == RowEvent.REFUSED:
            if self._queue.successes != self._successes_at_last_refusal:
                self._failures_in_a_row, self._successes_at_last_refusal = 0, self._queue.successes
            self._fallback.read_again(job, row, refusal)
        else:
            self._fallback.read_again(job, row, None)

    def _do_without(self, error: Exception) -> None:
        """A client has not started. At a limit on threads, those that run are enough."""
        running = sum(each.width for each in self._clients if each.poller and not each.is_retired)
        if isinstance(error, ThreadRefused) and running:
            self._most_requests = running
        else:
            is_safe = isinstance(error, NixlError | ThreadRefused)
            self._rest("does not start a read", error if is_safe else type(error).__name__)

    def _rest(self, what: str, reason: object) -> None:
        if time.monotonic() > self._rest_until and not self._stopped:
            _log.log(
                logging.DEBUG if self._rest_until else logging.WARNING,
                "NIXL's %s backend %s on %s; obstore reads in its place for a while (%s)",
                *(self.name, what, self._bucket.connector.url, reason),
            )
            self._rest_until = time.monotonic() + _REST_S
            self._failures_in_a_row = 0
