"""The first bytes of objects, which is what a server sends that ignores Range.

NIXL's Azure client does not notice that. So compiled/object_polling.py looks for them in replies.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future

import numpy as np

from damacy.agent import Blob, Region
from damacy.agent.backend import Failures, Ranges
from damacy.plugins.objects.job import ObjectJob
from damacy.plugins.objects.tables import HEAD_BYTES

_MAX_KNOWN = 1 << 16
# Reads these ranges of a job's blobs into a region, with obstore.
ReadBeside = Callable[[ObjectJob, Ranges, Region], Future[Failures]]


class Heads:
    def __init__(self, read_beside: ReadBeside) -> None:
        self._read_beside = read_beside
        self._known: dict[Blob, bytes] = {}

    def find(self, job: ObjectJob, then: Callable[[Mapping[int, bytes] | None], None]) -> None:
        """Gives `then` those that the job's replies are checked for, or None if one fails.

        A range that starts at 0 brings its own.
        """
        if len(self._known) > _MAX_KNOWN:
            self._known = {}
        known, blobs = self._known, job.blobs
        needed = {number for number, offset in job.ranges[:, :2].tolist() if offset}
        lacking = [number for number in needed if blobs[number] not in known]
        ranges = [
            (number, 0, min(blobs[number].size, HEAD_BYTES), HEAD_BYTES * row)
            for row, number in enumerate(lacking)
        ]
        content = bytearray(HEAD_BYTES * len(lacking))

        def keep(outcome: Future[Failures] | None) -> None:
            if outcome and (outcome.exception() or outcome.result()):
                then(None)
                return
            for number, _, length, at in ranges:
                known[blobs[number]] = bytes(content[at : at + length])
            then({number: known[blobs[number]] for number in needed})

        if ranges:
            table = np.array(ranges, np.int64)
            self._read_beside(job, table, Region.of(content)).add_done_callback(keep)
        else:
            keep(None)
