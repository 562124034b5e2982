"""The memory that reads of peers fill: a part of the reader's ring, or else of a pool.

A read cannot be called off. So its memory is kept until it has ended, however long ago it was
given up.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from damacy.agent.group.link import MAX_READS, Link
from damacy.agent.group.messages import MAX_WANTED_BYTES
from damacy.agent.group.settings import PeerError
from damacy.agent.memory import Lease, Pool, Region, allocate_host

_POOL_BYTES = 16 * MAX_WANTED_BYTES


class InPlace(NamedTuple):
    """Memory of the reader. `hold` keeps it from other use, until its result is called."""

    region: Region
    hold: Callable[[], Callable[[], None]]


class LandingPlace(NamedTuple):
    lease: Lease | None  # of the pool; None in place
    let_go: Callable[[], None]


class Landing:
    """For the link's thread."""

    def __init__(self, link: Link) -> None:
        self.pool = Pool(allocate_host(_POOL_BYTES), MAX_READS)
        self._link = link
        self._reads = Counter[Region]()  # in flight, for each region that the link has registered
        self._closed = weakref.WeakSet[Region]()

    def take(self, nbytes: int, in_place: InPlace | None) -> LandingPlace | None:
        """None while the pool has no room. Raises PeerError if the reader has closed."""
        if not in_place:
            lease = self.pool.try_lease(nbytes)
            return LandingPlace(lease, lease.release) if lease else None
        region = in_place.region
        if region in self._closed:
            raise PeerError("its reader has closed")
        if region not in self._reads:
            self._link.register(region)
        self._reads[region] += 1
        return LandingPlace(None, partial(self._let_go, region, in_place.hold()))

    def forget(self, regions: Iterable[Region]) -> None:
        """Their reader has closed. Each is kept until its reads have ended."""
        for region in regions:
            self._closed.add(region)
            if self._reads.get(region) == 0:
                del self._reads[region]
                self._link.deregister(region)

    def _let_go(self, region: Region, release: Callable[[], None]) -> None:
        release()
        self._reads[region] -= 1
        if region in self._closed:
            self.forget([region])
