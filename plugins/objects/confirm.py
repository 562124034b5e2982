"""Finds out, after NIXL has read from objects, whether they are still the same versions.

NIXL has no conditional read. A lookup that starts after a read has ended vouches for it, so the
jobs that are waiting share one round of lookups. Where even that takes many, as for the chunks of
a large unsharded array, obstore's conditional reads are cheaper, and take over.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence

from damacy.agent import AgentClosed, Blob, TransferError
from damacy.agent.workers import ThreadRefused, Workers
from damacy.plugins.objects.bucket import Bucket, Entry, change_since
from damacy.plugins.objects.faults import FaultKind, RequestFault
from damacy.plugins.objects.job import ObjectJob
from damacy.plugins.objects.sizes import Sizes

Answers = Mapping[str, Entry | RequestFault | None]

# The lookups that a read pays for. Those by obstore pay a little, so that NIXL is tried again.
_CREDIT_BY_NIXL, _CREDIT_BY_OBSTORE = 1 / 4, 1 / 128
_FIRST_CREDIT, _MOST_CREDIT = 64.0, 1024.0
# While NIXL reads on, a round waits for more jobs: the longer, the more the last one cost.
_WAIT_S_A_LOOKUP, _LONGEST_WAIT_S, _LOOK_PERIOD_S = 1e-3, 0.25, 5e-3


class Confirmer:
    def __init__(
        self, bucket: Bucket, sizes: Sizes, workers: Workers, is_reading: Callable[[], bool]
    ) -> None:
        self.usual_s = 0.0  # from a job's last read to its end
        self._bucket = bucket
        self._sizes = sizes
        self._workers = workers
        self._is_reading = is_reading
        self._waiting: list[ObjectJob] = []
        self._credit = _FIRST_CREDIT
        self._lookups_an_object: float | None = None  # of a job, in the last round
        self._next_round_at = 0.0
        self._lock = threading.Lock()

    def prepay(self, reads: int, objects: int) -> float | None:
        """None if these reads are not worth their lookups. Else the job's `prepaid_lookups`.

        Many jobs start before the first is confirmed, so each pays what it is likely to lack.
        """
        with self._lock:
            if self._credit < 0:
                self._credit += _CREDIT_BY_OBSTORE * reads
                return None
            if (lookups_an_object := self._lookups_an_object) is None:
                lookups_an_object = 0 if self._sizes.may_list else 1
            lacking = max(lookups_an_object * objects - _CREDIT_BY_NIXL * reads, 0)
            self._credit -= lacking
            return lacking

    def put(self, job: ObjectJob) -> None:
        """All its reads have ended."""
        with self._lock:
            self._waiting.append(job)
            if len(self._waiting) > 1:  # a round that has not begun will take it along
                return
        try:
            self._workers.submit(self._confirm_waiting)
        except AgentClosed:  # the backend has ended the jobs
            pass
        except ThreadRefused as error:
            for job in self._take_waiting():
                _revoke_all(job, error)
                job.end()

    def _take_waiting(self) -> list[ObjectJob]:
        with self._lock:
            jobs, self._waiting = self._waiting, []
        return jobs

    def _confirm_waiting(self) -> None:
        started = time.monotonic()
        while time.monotonic() < self._next_round_at and self._is_reading():
            time.sleep(_LOOK_PERIOD_S)
        jobs = self._take_waiting()
        try:
            found = self._look_up(jobs)
            for job in jobs:
                self._judge(job, found)
        except Exception as error:  # the jobs must end, whatever went wrong
            for job in jobs:
                _revoke_all(job, error)
        self.usual_s += (time.monotonic() - started - self.usual_s) / 4
        for job in jobs:
            job.end()

    def _look_up(self, jobs: Sequence[ObjectJob]) -> Answers:
        read = {(job.keys[each], job.blobs[each]) for job in jobs for each in job.unconfirmed}
        keys, started = list({key for key, _ in read}), time.monotonic()
        entries, cost = self._sizes.current(keys)
        found = dict(zip(keys, entries, strict=True))
        # Some servers spell a version one way in a listing, and another way for the object.
        if differing := list({key for key, blob in read if _has_changed(blob, found[key])}):
            found.update(zip(differing, self._sizes.one_by_one(differing), strict=True))
        earned = sum(_CREDIT_BY_NIXL * len(job.ranges) + job.prepaid_lookups for job in jobs)
        with self._lock:
            self._lookups_an_object = cost / sum(len(job.keys) for job in jobs)
            self._credit = min(self._credit + earned - cost - len(differing), _MOST_CREDIT)
        self._next_round_at = started + min(_WAIT_S_A_LOOKUP * cost, _LONGEST_WAIT_S)
        return found

    def _judge(self, job: ObjectJob, found: Answers) -> None:
        errors = {}
        for number in job.unconfirmed:
            blob, entry = job.blobs[number], found[job.keys[number]]
            if fault := _fault_of(blob, entry):
                errors[number] = self._bucket.session.explain(blob.uri, fault)
            elif isinstance(entry, tuple):
                job.note_version(number, entry[1])
        if errors:
            job.revoke(errors)


def _revoke_all(job: ObjectJob, error: Exception) -> None:
    uris = {number: job.blobs[number].uri for number in job.unconfirmed}
    job.revoke({each: TransferError(f"cannot read {uris[each]}: {error!r}") for each in uris})


def _has_changed(blob: Blob, found: Entry | RequestFault | None) -> bool:
    return not isinstance(found, RequestFault) and bool(_fault_of(blob, found))


def _fault_of(blob: Blob, found: Entry | RequestFault | None) -> RequestFault | None:
    if found is None:
        return RequestFault(FaultKind.ABSENT, "the server no longer has it")
    return found if isinstance(found, RequestFault) else change_since(blob, found)
