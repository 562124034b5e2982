"""How many requests run and how far ranges are merged, against models of stores. No clock runs."""

import heapq
import random

import pytest

from damacy.plugins.objects.flow import FIRST_REQUESTS, USUAL_GAP_BYTES, Flow, Tally

TICK_S = 0.01


class ModelStore:
    """A request takes a latency and a connection's time. A network carries them one by one."""

    def __init__(self, latency_s=0.03, bytes_per_s=90e6, network=1e12, refuses=lambda busy: False):
        self.latency_s, self.bytes_per_s, self.network = latency_s, bytes_per_s, network
        self.refuses = refuses
        self.now = self.network_free_at = 0.0
        self.running, self.backing_off = [], []
        self.refused = self.served = 0
        self.chance = random.Random(0)

    def run(self, flow, seconds, demand=10**9):
        """The reader wants `demand` requests in flight. Gives the limit at each tick."""
        limits = []
        flow.note_duration(0.7 * self.latency_s)  # of the metadata
        for _ in range(round(seconds / TICK_S)):
            refused = 0
            self.backing_off = [until for until in self.backing_off if until > self.now]
            for _ in range(min(flow.limit, demand) - len(self.running) - len(self.backing_off)):
                if self.refuses(len(self.running)):
                    refused += 1
                    self.backing_off.append(self.now + 0.04)
                else:
                    self.start(self.chance.randrange(50_000, 1_000_000))
            self.now += TICK_S
            while self.running and self.running[0][0] <= self.now:
                ends_at, started_at, nbytes = heapq.heappop(self.running)
                flow.round.count(nbytes, ends_at - started_at)
                self.served += 1
            self.refused += refused
            flow.tick(self.now, refused, has_backlog=demand > flow.limit)
            limits.append(flow.limit)
        return limits

    def start(self, nbytes):
        ready_at = self.now + self.latency_s * self.chance.uniform(0.7, 1.3)
        self.network_free_at = max(self.network_free_at, self.now) + nbytes / self.network
        ends_at = max(ready_at + nbytes / self.bytes_per_s, self.network_free_at)
        heapq.heappush(self.running, (ends_at, self.now, nbytes))


def test_limit_doubles_to_its_ceiling_while_the_store_keeps_up():
    limits = ModelStore().run(Flow(FIRST_REQUESTS, 512), 0.5)
    assert sorted(set(limits)) == [64, 128, 256, 512]
    assert limits == sorted(limits)


def test_limit_stays_when_nothing_waits_for_it():
    assert set(ModelStore().run(Flow(FIRST_REQUESTS, 512), 2, demand=40)) == {FIRST_REQUESTS}


def test_limit_fills_a_network_and_builds_no_long_queue():
    """125 requests fill it."""
    store = ModelStore(network=1.8e9)
    limits = store.run(Flow(FIRST_REQUESTS, 1024), 10)[200:]
    assert min(limits) > 125 and max(limits) < 500


def test_limit_falls_to_what_a_throttling_store_allows_and_grows_again():
    store, flow = ModelStore(refuses=lambda busy: busy >= 20), Flow(FIRST_REQUESTS, 512)
    store.run(flow, 1)
    store.refused = store.served = 0
    limits = store.run(flow, 10)
    assert 12 <= sum(limits) / len(limits) <= 21
    assert store.refused < 0.05 * store.served
    store.refuses = lambda busy: False
    assert store.run(flow, 2)[-1] == 512


def test_stray_refusals_keep_the_limit_high():
    chance = random.Random(0)
    store = ModelStore(refuses=lambda busy: chance.random() < 0.0005)
    assert min(store.run(Flow(FIRST_REQUESTS, 512), 5)[100:]) > 400


def test_store_that_has_become_slower_gets_its_requests_back():
    store, flow = ModelStore(), Flow(FIRST_REQUESTS, 512)
    store.run(flow, 1)
    store.latency_s = 0.2
    assert store.run(flow, 15)[-1] == 512


@pytest.mark.parametrize(("latency_s", "bytes_per_s"), [(0.03, 90e6), (0.1, 10e6), (0.005, 400e6)])
def test_latency_and_bandwidth_are_found(latency_s, bytes_per_s):
    flow = Flow(FIRST_REQUESTS, 512)
    ModelStore(latency_s, bytes_per_s).run(flow, 3)
    assert flow.speed.latency_s == pytest.approx(latency_s, rel=0.15)
    assert 1 / flow.speed.s_per_byte == pytest.approx(bytes_per_s, rel=0.3)


def test_requests_of_one_length_give_their_duration():
    tally = Tally()
    for _ in range(20):
        tally.count(8 << 20, 0.01)
    speed = tally.fit()
    assert speed.seconds(8 << 20) == pytest.approx(0.01)
    assert speed.latency_s > 0


@pytest.mark.parametrize(
    ("store", "most", "demand", "lowest", "highest"),
    [
        (ModelStore(), 32, 10**9, 0.6e6, 2.7e6),  # 30 ms at 90 MB/s are 2.7 MB
        (ModelStore(), 512, 40, USUAL_GAP_BYTES, USUAL_GAP_BYTES),
        (ModelStore(latency_s=0.02, bytes_per_s=2e6), 512, 40, 25e3, 60e3),
        (ModelStore(network=1e9), 512, 10**9, 16e3, USUAL_GAP_BYTES),
        (ModelStore(latency_s=0.001, network=10e6), 8, 10**9, 16e3, 60e3),
        (ModelStore(latency_s=0.2), 512, 40, 1e6, 2e6),
    ],
    ids=[
        "few requests allowed",
        "requests to spare",
        "slow connections",
        "full network",
        "few requests fill the network",
        "distant store",
    ],
)
def test_gap_follows_what_holds_the_rate_down(store, most, demand, lowest, highest):
    flow = Flow(FIRST_REQUESTS, most)
    store.run(flow, 15, demand)
    assert lowest <= flow.gap_bytes <= highest
