"""The ranges of one `submit` that lie in one bucket, from their start to their end."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from operator import attrgetter

import numpy as np

from damacy.agent import AgentClosed, Blob, Region, TransferError
from damacy.agent.arrays import ints
from damacy.agent.backend import BLOB, Failures, Ranges, Version
from damacy.agent.compiled import address_of
from damacy.plugins.compiled import claim_all_rows, claim_row, end_row, rows_past_end
from damacy.plugins.files.status import PathStrings
from damacy.plugins.objects.tables import HEAD_BYTES, OBJECT_READS

OBSTORE = "obstore"  # the mover that checks versions as it reads
_SIZE = attrgetter("size")
_numbers = itertools.count()


class ObjectJob:
    """Its rows end in compiled code (compiled/object_rows.py), on any thread.

    If NIXL has read any of them, `confirm` gets the job after the last, and must `end` it.
    """

    def __init__(
        self,
        blobs: Sequence[Blob],
        keys: Mapping[int, str],
        ranges: Ranges,
        region: Region,
        mover: str,
        doubted: bytearray,
        confirm: Callable[[ObjectJob], None],
    ) -> None:
        self.number = next(_numbers)
        self.blobs = blobs
        self.keys = keys  # by the number of each blob that it reads
        self.ranges = np.ascontiguousarray(ranges)
        self.mover = mover
        self.outcome: Future[Failures] = Future()
        self.rerouted = Counter[str]()  # bytes that obstore moved in NIXL's place
        self.outage: TransferError | None = None  # why the ranges that are left need no try
        self.prepaid_lookups = 0.0  # for confirm.py
        self._region: Region | None = region
        self._doubted = doubted
        self._confirm = confirm
        self._failures: Failures = {}
        self._claims = bytearray(8 * len(ranges))
        self._unconfirmed = bytearray(len(blobs))
        table = bytearray(OBJECT_READS.itemsize)
        self.address = address_of(table)
        self.fields = fields = np.frombuffer(table, OBJECT_READS)[0]
        fields["number"] = self.number
        fields["rows"] = fields["pending"] = len(ranges)
        fields["ranges"], fields["base"] = address_of(self.ranges), region.address
        fields["claims"] = address_of(self._claims)
        fields["unconfirmed"] = address_of(self._unconfirmed)

    def fail_rows_past_end(self) -> None:
        for row in rows_past_end(self.address, ints(map(_SIZE, self.blobs))):
            number, offset, length, _ = self.ranges[row].tolist()
            blob = self.blobs[number]
            text = f"it has {blob.size} bytes, but {offset} to {offset + length} are needed"
            self.fail(row, TransferError(f"cannot read {blob.uri}: {text}"))

    def prepare_for_nixl(self, heads: Mapping[int, bytes] | None) -> None:
        """`heads` has the first bytes of blobs, if a reply may ignore Range unnoticed."""
        self._key_strings = PathStrings([self.keys.get(n, "") for n in range(len(self.blobs))])
        self.fields["keys"] = address_of(self._key_strings.addresses)
        if heads is not None:
            self._heads = bytearray((1 + HEAD_BYTES) * len(self.blobs))
            for number, head in heads.items():
                start = (1 + HEAD_BYTES) * number
                self._heads[start : start + 1 + len(head)] = bytes([len(head)]) + head
            self.fields["heads"] = address_of(self._heads)

    @property
    def unconfirmed(self) -> list[int]:
        """The blobs that NIXL has read from."""
        return list(itertools.compress(itertools.count(), self._unconfirmed))

    def end_landed_row(self, length: int) -> None:
        """One that obstore has claimed and filled. Only the dispatcher's thread may call this."""
        if self.mover != OBSTORE:
            self.rerouted[OBSTORE] += length
        if end_row(self.address):
            self.note_last_row()

    def fail(self, row: int, error: TransferError) -> None:
        if claim_row(self.address, row):
            self._failures[row] = error
            if end_row(self.address):
                self.note_last_row()

    def note_last_row(self) -> None:
        if 1 in self._unconfirmed:
            self._confirm(self)
        else:
            self.end()

    def note_version(self, number: int, version: Version) -> None:
        """The one that the server gave for a blob with a read, or after it."""
        if self.blobs[number].may_have_changed(version):
            self._doubted[number] = 1

    def revoke(self, errors: Mapping[int, TransferError]) -> None:
        """What was read of these blobs may be of another version."""
        for row, number in enumerate(self.ranges[:, BLOB].tolist()):
            if number in errors:
                self._failures.setdefault(row, errors[number])

    def end(self) -> None:
        self._region = None  # a straggler may keep the job for long
        with contextlib.suppress(InvalidStateError):  # it was aborted
            self.outcome.set_result(self._failures)

    def abort(self) -> None:
        claim_all_rows(self.address)
        self._region = None
        with contextlib.suppress(InvalidStateError):  # it has ended
            self.outcome.set_exception(AgentClosed("the agent is closed"))
