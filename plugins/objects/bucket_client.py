"""Makes requests to one bucket, with retries and current credentials."""

from __future__ import annotations

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from damacy.agent import AgentClosed, BackendUnavailable, TransferError
from damacy.agent.errors import AccessDenied, BlobChanged, StoreDown
from damacy.plugins.objects.clients import Clients, Via
from damacy.plugins.objects.connector import Access, Connector
from damacy.plugins.objects.faults import FaultKind, RequestFault, classify, scrubbed
from damacy.plugins.objects.retry_after import RetryAfter, too_long

Result = TypeVar("Result")

_log = logging.getLogger("damacy")

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.05, 5.0
_RENEWAL_PERIOD_S = 30.0  # providers hand out the next token minutes before the last one expires
_RECONSIDER_PERIOD_S = 1.0
_RENEWALS_PER_REQUEST = 2
# A cache may ignore Range now and then, and a connection may fail. If that is all that ever
# happens, the cause is the set-up, and waiting for the deadline would only hide it.
_ATTEMPTS_IF_LIKELY_PERMANENT = 5
_REDIRECTS_TOKEN = "its endpoint redirects to another server, which must not get the session token"
_AT_ONCE = contextlib.nullcontext()
_CHANGED = "finish writing before reading starts"
_FIXES = {
    FaultKind.ABSENT: f"it was removed while in use; {_CHANGED}",
    FaultKind.NO_BUCKET: (
        "check the name of the bucket or container, the endpoint, and the credentials"
    ),
    FaultKind.WRONG_REGION: "set region or endpoint_url in storage_options",
    FaultKind.CHANGED: f"it changed while in use; {_CHANGED}",
    FaultKind.BAD_RANGE: f"it changed while in use; {_CHANGED}",
    FaultKind.RANGE_IGNORED: "serve the data with one that supports byte ranges",
    FaultKind.UNREACHABLE: "check the address of the server, and the network",
    FaultKind.TRANSIENT: (
        "check the server, or raise deadline_s or stall_timeout_s in storage_options"
    ),
    FaultKind.NEEDS_URLLIB3: "if it is stored with a Content-Encoding, upload it again without one",
}
_ERRORS = {
    FaultKind.DENIED: AccessDenied,
    FaultKind.CHANGED: BlobChanged,
    FaultKind.BAD_RANGE: BlobChanged,
    FaultKind.UNREACHABLE: StoreDown,
    FaultKind.TRANSIENT: StoreDown,
}


class FailedAttempt(NamedTuple):
    """A request's first, which was made elsewhere."""

    client: Clients
    started_at: float
    fault: RequestFault


class BucketClient:
    def __init__(self, connector: Connector, stopped: threading.Event) -> None:
        self._connector = connector
        self._stopped = stopped
        self.retry_after = RetryAfter(stopped)
        self._random = random.Random()  # not the program's, which its seed governs
        self._renewing = threading.Lock()
        self._client: Clients | None = None
        self._renew_at = self._reconsider_at = 0.0
        self._redirects_token = False
        self.has_answered = False
        self.throttled = 0  # requests whose first attempt was answered with 503 or 429

    @property
    def latest_client(self) -> Clients:
        """Of the last call of `client`. This never blocks."""
        assert self._client
        return self._client

    def client(self) -> Clients:
        """While one thread renews the credentials, the others go on with the old ones."""
        if not self._client:
            with self._renewing:
                return self._client or self._renew()
        if time.monotonic() > self._renew_at and self._renewing.acquire(blocking=False):
            try:
                self._renew()
            except BackendUnavailable as error:
                _log.warning("%s; going on with the present credentials", error)
            finally:
                self._renewing.release()
        return self._client

    def request(
        self,
        send: Callable[[Any], Result],
        via: Via = Via.OBSTORE_IF_ABLE,
        failed: FailedAttempt | None = None,
    ) -> Result:
        """`send(store)`, repeated while that may help. Raises the last Fault."""
        options, renewals = self._connector.options, 0
        started = failed.started_at if failed else time.monotonic()
        kinds: list[FaultKind] = []
        was_throttled = False
        attempt = 0
        while True:
            attempt += 1
            if failed and attempt == 1:
                client, _, fault = failed
            else:
                client = self.client()
                try:
                    with self.retry_after.retrying() if was_throttled else _AT_ONCE:
                        return self._attempt(send, client, via, started + options.deadline_s)
                except RequestFault as error:
                    fault = error
            self.has_answered |= bool(fault.status)
            self.throttled += attempt == 1 and fault.asks_for_fewer
            may_switch = via is Via.OBSTORE_IF_ABLE and client.urllib3
            if may_switch and (fault.kind is FaultKind.NEEDS_URLLIB3 or fault.is_throttling):
                via = Via.URLLIB3_IF_ABLE
                if fault.kind is FaultKind.NEEDS_URLLIB3:
                    continue
            was_throttled = fault.is_throttling and via is Via.URLLIB3_IF_ABLE
            # The reply to a HEAD has no body to say that a 400 means an expired token.
            if fault.kind in (FaultKind.DENIED, FaultKind.WRONG_REGION) or fault.status == 400:
                renewals += 1
                if renewals <= _RENEWALS_PER_REQUEST and self._reconsider(client, fault):
                    continue
            kinds.append(fault.kind)
            if not self._may_pass(fault.kind, kinds.count(fault.kind)):
                raise fault
            spent = time.monotonic() - started
            if fault.retry_after_s > max(options.deadline_s - spent, 0):
                raise too_long(fault.retry_after_s)
            if spent >= options.deadline_s or len(kinds) - 1 == options.retries:
                text = f"{fault} (attempt {attempt}, after {spent:.1f} s)"
                raise RequestFault(fault.kind, text, fault.status)
            _log.debug("%s: %s; trying again", self._connector.url, fault)
            longest = min(_FIRST_BACKOFF_S * 2 ** min(attempt - 1, 16), _LONGEST_BACKOFF_S)
            self._stopped.wait(
                min(longest * self._random.uniform(0.5, 1), options.deadline_s - spent)
            )

    def explain(self, uri: str, fault: RequestFault) -> TransferError:
        fix = (
            self._connector.fix_for_denial
            if fault.kind is FaultKind.DENIED
            else _FIXES.get(fault.kind)
        )
        error_type = _ERRORS.get(fault.kind, TransferError)
        error = error_type(f"cannot read {uri}: {fault}{f'; {fix}' if fix else ''}")
        error.is_outage = fault.is_outage
        return error

    def _attempt(
        self, send: Callable[[Any], Result], client: Clients, via: Via, deadline: float
    ) -> Result:
        self.retry_after.wait(deadline)
        if self._stopped.is_set():
            raise AgentClosed("the agent is closed")
        store = client.store(via)
        try:
            result = send(store)
        except AgentClosed:
            raise
        except Exception as error:
            fault = classify(error, client.access.secrets)
        else:
            self.has_answered = True
            return result
        finally:
            self._heed_redirects(client)
        # A longer wait fails this request. It may be meant for this key alone.
        if fault.is_outage and fault.retry_after_s < self._connector.options.deadline_s:
            self.retry_after.hold(fault.retry_after_s)
        raise fault

    def _heed_redirects(self, client: Clients) -> None:
        """Neither obstore nor NIXL can be told not to follow one, so urllib3 takes over."""
        if client.access.may_leak_token and client.urllib3 and client.urllib3.was_sent_elsewhere:
            with self._renewing:
                if not self._redirects_token:
                    self._redirects_token = True
                    self._use(self.latest_client.access)
                    _log.warning("%s is read slowly: %s", self._connector.url, _REDIRECTS_TOKEN)

    def _may_pass(self, kind: FaultKind, times: int) -> bool:
        if kind is FaultKind.RANGE_IGNORED or (
            kind is FaultKind.UNREACHABLE and not self.has_answered
        ):
            return times < _ATTEMPTS_IF_LIKELY_PERMANENT
        return kind in (FaultKind.TRANSIENT, FaultKind.UNREACHABLE)

    def _reconsider(self, refused: Clients, fault: RequestFault) -> bool:
        """Whether there now is another way in."""
        wrong_region = fault.kind is FaultKind.WRONG_REGION
        with self._renewing:
            if self._client is refused and (wrong_region or time.monotonic() > self._reconsider_at):
                self._connector.reconsider(wrong_region)
                with contextlib.suppress(BackendUnavailable):  # the refusal is what to report
                    self._renew()
                self._reconsider_at = time.monotonic() + _RECONSIDER_PERIOD_S
            return self._client is not refused

    def _renew(self) -> Clients:
        self._renew_at = time.monotonic() + _RENEWAL_PERIOD_S
        access = self._connector.access()
        if not all(map(str.isprintable, access.secrets)):  # obstore would panic
            raise BackendUnavailable(
                f"a credential for {self._connector.url} has a line break or control character in"
                " it; copy it again, as one line"
            )
        return self._use(access)

    def _use(self, access: Access) -> Clients:
        if self._redirects_token:
            access = replace(access, store=None, nixl=_REDIRECTS_TOKEN)
        if not self._client or access != self._client.access:
            try:
                self._client = Clients(access, self._connector.options)
            except Exception as error:
                problem = scrubbed(str(error), access.secrets)
                raise BackendUnavailable(f"cannot open {self._connector.url}: {problem}") from None
        return self._client
