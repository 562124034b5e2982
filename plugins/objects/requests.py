"""The requests that the dispatcher makes with obstore: reads of ranges, and lookups."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, Self

from damacy.agent import AgentClosed, TransferError
from damacy.agent.errors import Refusal
from damacy.plugins.compiled import ObstoreCall, ObstoreLoop, is_claimed, land_row
from damacy.plugins.objects.bucket import Bucket, Entry, change_since, of_length
from damacy.plugins.objects.bucket_client import FailedAttempt
from damacy.plugins.objects.clients import ObstoreClient
from damacy.plugins.objects.faults import RequestFault
from damacy.plugins.objects.job import ObjectJob


class ObjectRequest(ABC):
    """One attempt to get something from a bucket, or a series of them. A hedge is a copy.

    The first attempt takes no thread: `send`, and `receive` for each call that ends. After a fault,
    or where obstore cannot make it, `insist` runs on a thread, with retries. Then comes `finish` or
    `fail`. All but `insist` run on the dispatcher's thread.
    """

    is_lookup = False
    nbytes = 0
    call: ObstoreCall | None = None
    sent_at = 0.0
    earlier_hedges = 0  # for the same thing
    may_be_hedged = True
    has_failed_once = False

    @property
    @abstractmethod
    def is_settled(self) -> bool:
        """Whether this or another request has ended what it is for."""

    @property
    @abstractmethod
    def outage(self) -> Exception | None:
        """What a request beside it has failed with, if this one would too."""

    @abstractmethod
    def send(self, loop: ObstoreLoop, client: ObstoreClient, bucket: Bucket) -> ObstoreCall: ...

    @abstractmethod
    def receive(self, loop: ObstoreLoop, call: ObstoreCall) -> ObstoreCall | None:
        """Gives the next call, if there is one. Raises RequestFault."""

    @abstractmethod
    def insist(self, bucket: Bucket, failed: FailedAttempt | None) -> None:
        """Raises RequestFault."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def fail(self, bucket: Bucket, error: Exception) -> None: ...

    def hedge(self) -> Self:
        twin = copy.copy(self)
        twin.call, twin.earlier_hedges, twin.may_be_hedged = None, self.earlier_hedges + 1, True
        return twin


class RangeRead(ObjectRequest):
    """A row of a job, of the version that its blob names."""

    refusal: Refusal | None = None  # if NIXL has failed it
    _has_landed = False

    def __init__(self, job: ObjectJob, row: int) -> None:
        self.job = job
        self._row = row
        self._number, self._offset, self.nbytes, _ = job.ranges[row].tolist()
        self._blob = job.blobs[self._number]

    @property
    def is_settled(self) -> bool:
        return is_claimed(self.job.address, self._row)

    @property
    def outage(self) -> Exception | None:
        return self.job.outage

    def send(self, loop: ObstoreLoop, client: ObstoreClient, bucket: Bucket) -> ObstoreCall:
        self._awaits_body, self._bucket = False, bucket
        loop.expect(self)
        options = bucket.read_options(self._blob, self._offset, self.nbytes)
        return client.start_get(self.job.keys[self._number], options)

    def receive(self, loop: ObstoreLoop, call: ObstoreCall) -> ObstoreCall | None:
        if self._awaits_body:
            of_length(call.value, self.nbytes)
            self._has_landed = call.has_landed
            return None
        entry = self._bucket.entry_of(call.value.meta)
        if fault := change_since(self._blob, entry):
            raise fault
        self.job.note_version(self._number, entry[1])
        self._awaits_body = True
        loop.expect(self, self.job.address, self._row)
        return call.value.bytes_async()  # type: ignore[no-any-return]

    def insist(self, bucket: Bucket, failed: FailedAttempt | None) -> None:
        key = self.job.keys[self._number]
        version, content = bucket.read(key, self._blob, self._offset, self.nbytes, failed)
        self.job.note_version(self._number, version)
        self._has_landed = land_row(self.job.address, self._row, of_length(content, self.nbytes))

    def finish(self) -> None:
        if self._has_landed:
            self.job.end_landed_row(self.nbytes)

    def fail(self, bucket: Bucket, error: Exception) -> None:
        uri = self._blob.uri
        if self.is_settled:
            return
        if isinstance(error, RequestFault):
            failure = bucket.session.explain(uri, error)
            if error.is_outage:
                self.job.outage = failure
        elif self.job.outage and error is self.job.outage:
            failure = self.job.outage
        else:
            failure = TransferError(f"cannot read {uri}: {error!r}")
        self.job.fail(self._row, self.refusal.explained_by(failure) if self.refusal else failure)

    def hedge(self) -> Self:
        twin = super().hedge()
        twin._has_landed = False
        return twin


class Found(NamedTuple):
    entry: Entry
    content: Any = None  # a buffer with all of it, if it was read


class Lookups:
    """Some objects' sizes and versions. Those of up to `read_bytes` are read too."""

    def __init__(self, keys: Sequence[str], read_bytes: int = 0) -> None:
        self.keys = keys
        self.read_bytes = read_bytes
        self.outcome: Future[list[Found | RequestFault]] = Future()
        self.outage: RequestFault | None = None
        self.answers: dict[int, Found | RequestFault] = {}

    def answer(self, index: int, answer: Found | RequestFault) -> None:
        self.answers.setdefault(index, answer)
        if len(self.answers) == len(self.keys):
            with contextlib.suppress(InvalidStateError):
                self.outcome.set_result([self.answers[each] for each in range(len(self.keys))])

    def abort(self, error: Exception | None = None) -> None:
        with contextlib.suppress(InvalidStateError):
            self.outcome.set_exception(error or AgentClosed("the agent is closed"))


class ObjectLookup(ObjectRequest):
    is_lookup = True
    _found: Found

    def __init__(self, lookups: Lookups, index: int) -> None:
        self._lookups = lookups
        self._index = index
        self._key = lookups.keys[index]

    @property
    def is_settled(self) -> bool:
        return self._index in self._lookups.answers or self._lookups.outcome.done()

    @property
    def outage(self) -> Exception | None:
        return self._lookups.outage

    def send(self, loop: ObstoreLoop, client: ObstoreClient, bucket: Bucket) -> ObstoreCall:
        self._awaits_body, self._bucket = False, bucket
        loop.expect(self)
        if self._lookups.read_bytes:
            return client.start_get(self._key, {})
        return client.start_head(self._key)

    def receive(self, loop: ObstoreLoop, call: ObstoreCall) -> ObstoreCall | None:
        if self._awaits_body:
            self._found = Found(self._found.entry, of_length(call.value, self.nbytes))
            return None
        meta = call.value.meta if self._lookups.read_bytes else call.value
        self._found = Found(self._bucket.entry_of(meta))
        if not 0 < self._found.entry[0] <= self._lookups.read_bytes:
            return None
        self._awaits_body, self.nbytes = True, self._found.entry[0]
        loop.expect(self)
        return call.value.bytes_async()  # type: ignore[no-any-return]

    def insist(self, bucket: Bucket, failed: FailedAttempt | None) -> None:
        self._found, self.nbytes = Found(bucket.head(self._key, failed)), 0

    def finish(self) -> None:
        self._lookups.answer(self._index, self._found)

    def fail(self, bucket: Bucket, error: Exception) -> None:
        if self.is_settled:
            return
        if not isinstance(error, RequestFault):
            self._lookups.abort(error)
            return
        if error.is_outage:
            self._lookups.outage = error
        self._lookups.answer(self._index, error)
