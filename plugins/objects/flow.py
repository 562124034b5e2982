"""Measures a bucket's speed, and sets from it how many requests run, and how large they are.

A request takes a latency plus a time for each byte; both are fitted to the requests that end.
The fastest fit is that of a store with no queue. Against it, each round of requests shows how much
the store, the network or this host has slowed down.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

FIRST_REQUESTS = 64
# Merging a gap of this size costs as much processor time as the request that it saves.
USUAL_GAP_BYTES = 256 << 10
_SMALLEST_GAP_BYTES, _LARGEST_GAP_BYTES = 16 << 10, 4 << 20
_GAP_STEP = 2**0.25  # a round
_GAP_SHARE_OF_LATENCY = 0.1  # that reading it may always take
_LONGEST_TURN_S = 4e-3  # a server takes 250 requests a second at least
_FEWEST_REQUESTS = 2
_FEWEST_IN_A_ROUND = 16  # fewer say more about chance than about the store
_HAS_SPARE_BANDWIDTH_BELOW, _KEEPS_UP_BELOW, _QUEUES_ABOVE = 1.25, 2.0, 4.0  # slowdowns
_ROUNDS_HELD = 3  # after the limit has fallen
_GROWTH_STEP = 1 / 16  # and one more such step in each further round, up to a doubling
# Until the lengths of requests differ by more than this, a connection is taken to be like S3's.
_TELLING_SPREAD_BYTES, _ASSUMED_BYTES_PER_S = 32 << 10, 90e6
_FASTEST_BYTES_PER_S = 5e9


class Speed(NamedTuple):
    """Of one request."""

    latency_s: float = 0.03
    s_per_byte: float = 1 / _ASSUMED_BYTES_PER_S

    def seconds(self, nbytes: float, requests: float = 1) -> float:
        return requests * self.latency_s + nbytes * self.s_per_byte


@dataclass(slots=True)
class Tally:
    """Sums over requests that succeeded, for a least-squares fit."""

    requests: float = 0
    seconds: float = 0
    nbytes: float = 0
    bytes_squared: float = 0
    byte_seconds: float = 0

    def count(self, nbytes: int, seconds: float) -> None:
        self.requests += 1
        self.seconds += seconds
        self.nbytes += nbytes
        self.bytes_squared += nbytes * nbytes
        self.byte_seconds += nbytes * seconds

    def plus(self, other: Tally, weight: float = 1) -> Tally:
        return Tally(
            self.requests + weight * other.requests,
            self.seconds + weight * other.seconds,
            self.nbytes + weight * other.nbytes,
            self.bytes_squared + weight * other.bytes_squared,
            self.byte_seconds + weight * other.byte_seconds,
        )

    def fit(self) -> Speed:
        length, seconds = self.nbytes / self.requests, self.seconds / self.requests
        variance = max(self.bytes_squared / self.requests - length**2, 0)
        covariance = self.byte_seconds / self.requests - length * seconds
        assumed = _TELLING_SPREAD_BYTES**2
        slope = (covariance + assumed / _ASSUMED_BYTES_PER_S) / (variance + assumed)
        slope = min(max(slope, 1 / _FASTEST_BYTES_PER_S), 0.99 * seconds / max(length, 1))
        return Speed(seconds - slope * length, slope)


class Flow:
    """For one thread; others may read its attributes. It has no clock of its own.

    Attributes:
        limit: The requests that may be in flight.
        speed: The present one.
        gap_bytes: So many unwanted bytes are worth reading, to save a request.
        round: The requests that have ended since the last adjustment.
        fastest_s: Of any request that Python has timed. Small ones precede all reads.
    """

    def __init__(self, first: int, most: int) -> None:
        self.limit = self._first = min(first, most)
        self.speed = self._unloaded = Speed()
        self.gap_bytes = USUAL_GAP_BYTES
        self.round = Tally()
        self.fastest_s = math.inf
        self.is_measured = False
        self._most = most
        self._earlier = Tally()  # each round counts half as much as the next
        self._mean_bytes = float(USUAL_GAP_BYTES)
        self._round_started_at: float | None = None
        self._throttled = self._ticks = self._ticks_with_backlog = 0  # in this round
        self._rounds_without_fall = _ROUNDS_HELD + round(1 / _GROWTH_STEP)
        self._was_throttled = False

    @property
    def usual_s(self) -> float:
        return self.speed.seconds(self._mean_bytes)

    @property
    def window_bytes(self) -> int:
        """What is in flight at the limit."""
        return int(self.limit * self._mean_bytes)

    def note_duration(self, seconds: float) -> None:
        """Any thread may call this."""
        if seconds < self.fastest_s:
            self.fastest_s = seconds

    def tick(self, now: float, throttled: int, has_backlog: bool) -> None:
        """`throttled` counts refusals since the last tick. A backlog waits for the limit."""
        self._throttled += throttled
        self._ticks += 1
        self._ticks_with_backlog += has_backlog
        if self._round_started_at is None:
            self._round_started_at = now
        if self.round.requests:
            recent = self.round.plus(self._earlier)
            self.speed, self._mean_bytes = recent.fit(), recent.nbytes / recent.requests
        ended = self.round.requests + self._throttled
        has_lasted = now - self._round_started_at > 2 * self.usual_s
        is_telling = self._throttled or ended >= _FEWEST_IN_A_ROUND
        if is_telling and (ended >= self.limit or has_lasted):
            self._end_round()
            self._round_started_at = now

    def _end_round(self) -> None:
        slowdown = self._slowdown() if self.round.requests >= _FEWEST_IN_A_ROUND else 1
        if self._throttled:
            # Twice the share that was refused: a stray 503 costs little, and a flood halves it.
            share = self._throttled / (self._throttled + self.round.requests)
            self._fall(max(1 - 2 * share, 0.5), min(_FEWEST_REQUESTS, self._most))
            self._was_throttled = True
        elif self._ticks_with_backlog and slowdown >= _KEEPS_UP_BELOW:
            self._fall(7 / 8, min(self._first, self.limit))
        elif self._ticks_with_backlog:
            self._grow()
        if self.is_measured:
            self._approach_gap(self._gap_worth_merging(slowdown))
        self._earlier, self.round = Tally().plus(self.round.plus(self._earlier), 0.5), Tally()
        self._throttled = self._ticks = self._ticks_with_backlog = 0

    def _slowdown(self) -> float:
        """At the first limit or below, whatever is measured counts as unloaded.

        So a store that has become slower for another reason does not hold the limit down for ever.
        """
        ended = self.round
        slowdown = ended.seconds / self._unloaded.seconds(ended.nbytes, ended.requests)
        if slowdown > 1 and self.limit > self._first and self.is_measured:
            return slowdown
        scale = ended.seconds / self.speed.seconds(ended.nbytes, ended.requests)
        self._unloaded = Speed(scale * self.speed.latency_s, scale * self.speed.s_per_byte)
        self.is_measured = True
        return 1

    def _fall(self, factor: float, lowest: int) -> None:
        self.limit = max(int(self.limit * factor), lowest)
        self._rounds_without_fall = 0

    def _grow(self) -> None:
        self._rounds_without_fall += 1
        if (steps := self._rounds_without_fall - _ROUNDS_HELD) > 0:
            more = max(int(self.limit * min(steps * _GROWTH_STEP, 1)), 1)
            self.limit = min(self.limit + more, self._most)
            self._was_throttled &= steps * _GROWTH_STEP < 1

    def _gap_worth_merging(self, slowdown: float) -> float:
        """At most what a connection moves in the time of a request: latency times bandwidth.

        A fit takes a queue for latency. So only the fastest request can justify a wider gap.
        """
        fastest_s = min(self.fastest_s, self._unloaded.latency_s)
        cannot_grow = self.limit == self._most or self._was_throttled
        always_waits = self._ticks_with_backlog == self._ticks
        worth: float = USUAL_GAP_BYTES
        if cannot_grow and always_waits and slowdown < _HAS_SPARE_BANDWIDTH_BELOW:
            # The number of requests may be all that holds the rate down.
            moving_s = max(self.usual_s - fastest_s, self._mean_bytes / _FASTEST_BYTES_PER_S, 1e-9)
            worth = max(worth, fastest_s * self._mean_bytes / moving_s)
        if self.speed.latency_s < _KEEPS_UP_BELOW * fastest_s:
            worth = max(worth, _GAP_SHARE_OF_LATENCY * fastest_s * _ASSUMED_BYTES_PER_S)
        if self.usual_s > _QUEUES_ABOVE * fastest_s:  # the network may be full
            worth = min(worth, _LONGEST_TURN_S * self.window_bytes / self.usual_s)
        return min(worth, self._unloaded.latency_s / self.speed.s_per_byte)

    def _approach_gap(self, worth: float) -> None:
        near = min(max(worth, self.gap_bytes / _GAP_STEP), self.gap_bytes * _GAP_STEP)
        self.gap_bytes = int(min(max(near, _SMALLEST_GAP_BYTES), _LARGEST_GAP_BYTES))
