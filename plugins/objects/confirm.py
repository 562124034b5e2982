"""Finds out, after NIXL has read from objects, whether they are still the same versions.

NIXL has no conditional read. A lookup that starts after a read has ended vouches for it, so the
deliveries that are waiting share one round of lookups.
"""

from __future__ import annotations

import threading

from damacy.agent import AgentClosed, TransferError
from damacy.agent.workers import ThreadRefused, Workers
from damacy.plugins.objects.bucket import Bucket, Entry, change_since
from damacy.plugins.objects.delivery import Delivery, ObjectRead
from damacy.plugins.objects.faults import FaultKind, RequestFault
from damacy.plugins.objects.sizes import Sizes


class Confirmer:
    def __init__(self, bucket: Bucket, sizes: Sizes, workers: Workers) -> None:
        self._bucket = bucket
        self._sizes = sizes
        self._workers = workers
        self._waiting: list[Delivery] = []
        self._lock = threading.Lock()

    def put(self, delivery: Delivery) -> None:
        """All its reads have ended."""
        with self._lock:
            self._waiting.append(delivery)
            if len(self._waiting) > 1:  # a round that has not begun will take it along
                return
        try:
            self._workers.submit(self._confirm_waiting)
        except AgentClosed:  # the backend has ended the deliveries
            pass
        except ThreadRefused:  # the jobs must end
            self._confirm_waiting()

    def _confirm_waiting(self) -> None:
        with self._lock:
            deliveries, self._waiting = self._waiting, []
        reads = [read for delivery in deliveries for read in delivery.unconfirmed]
        try:
            found = self._look_up(reads)
            for read in reads:
                entry = found[read.key]
                if fault := _fault_of(read, entry):
                    read.delivery.revoke(read, self._bucket.session.explain(read.blob.uri, fault))
                elif isinstance(entry, tuple):
                    read.delivery.note_version(read, entry[1])
        except Exception as error:  # the jobs must end, whatever went wrong
            for read in reads:
                read.delivery.revoke(read, TransferError(f"cannot read {read.blob.uri}: {error!r}"))
        for delivery in deliveries:
            delivery.end()

    def _look_up(self, reads: list[ObjectRead]) -> dict[str, Entry | RequestFault | None]:
        keys = list({read.key for read in reads})
        found = dict(zip(keys, self._sizes.current(keys), strict=True))
        # Some servers spell a version one way in a listing, and another way for the object.
        if differing := list({read.key for read in reads if _has_changed(read, found[read.key])}):
            found.update(zip(differing, self._sizes.one_by_one(differing), strict=True))
        return found


def _has_changed(read: ObjectRead, found: Entry | RequestFault | None) -> bool:
    return not isinstance(found, RequestFault) and bool(_fault_of(read, found))


def _fault_of(read: ObjectRead, found: Entry | RequestFault | None) -> RequestFault | None:
    if found is None:
        return RequestFault(FaultKind.ABSENT, "the server no longer has it")
    return found if isinstance(found, RequestFault) else change_since(read.blob, found)
