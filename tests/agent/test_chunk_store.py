"""The chunk store on its own, over files."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from damacy.agent import Agent, AgentClosed, Settings
from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.agent.chunks.memory_cache import MemoryCache
from damacy.agent.chunks.pieces import (
    PART_ADDRESS,
    PIECE_LENGTH,
    PIECE_OFFSET,
    Blobs,
    CacheUse,
    Pieces,
)
from damacy.agent.chunks.ring import Ring
from damacy.agent.chunks.store import ChunkStore
from damacy.agent.chunks.tiers import Tier
from damacy.agent.memory import allocate_host, host_bytes
from damacy.agent.transfer import Transfer
from damacy.plugins import select_backend

KiB, MiB = 1 << 10, 1 << 20
CONTENTS = np.random.default_rng(0).integers(0, 256, (3, MiB), np.uint8)


@pytest.fixture
def agent():
    with Agent(select_backend, Settings(max_read_bytes=100 * KiB)) as agent:
        yield agent


@pytest.fixture
def blobs(agent, tmp_path):
    paths = [tmp_path / str(number) for number in range(len(CONTENTS))]
    for path, content in zip(paths, CONTENTS, strict=True):
        content.tofile(path)
    while agent.stat(paths[-1]).version.is_weak:
        time.sleep(0.01)
    return [agent.stat(path) for path in paths]


def pieces_of(blobs, listed, max_gap=0, use=CacheUse.FILL):
    """From rows of (blob, offset, length, the spans of it that are wanted)."""
    table, parts = [], []
    for blob, offset, length, spans in listed:
        table.append([blob, offset, length, length, len(parts), len(spans), 0, max_gap])
        parts += [[offset + start, stop - start, 0, 0, 0] for start, stop in spans]
    return Pieces(Blobs(blobs, blobs), np.array(table), np.array(parts).reshape(-1, 5), use)


def whole(blob, offset, length):
    return blob, offset, length, [(0, length)]


def open_store(agent, nbytes=MiB, **settings):
    return ChunkStore(agent, allocate_host(nbytes), allocate_host, nbytes, **settings)


def fetch_and_check(store, pieces):
    """Returns what each `acquire` gave."""
    runs, first = [], 0
    while first < len(pieces.table):
        runs.append(run := store.acquire(pieces, first))
        for _, transfer in run.transfers:
            transfer.wait()
        for blob, _, _, _, start, count, *_ in pieces.table[first : run.rows.stop].tolist():
            for offset, length, address, *_ in pieces.parts[start : start + count].tolist():
                assert (host_bytes(address, length) == CONTENTS[blob, offset:][:length]).all()
        run.release()
        first = run.rows.stop
    store.confirm(runs, range(first))
    return runs


def requests(runs):
    return sum(transfer.requests for run in runs for _, transfer in run.transfers)


class Watching(Tier):
    """Copies the rows of blob 0 itself."""

    def __init__(self):
        self.asked, self.kept, self.discarded, self.regions = [], [], [], []

    def read(self, reads, below):
        self.asked += reads.table[:, [BLOB, OFFSET, PIECE_OFFSET, PIECE_LENGTH]].tolist()
        is_mine = reads.table[:, BLOB] == 0
        for offset, length, target in reads.table[is_mine][:, [OFFSET, LENGTH, TARGET]]:
            reads.region.bytes(target, target + length)[:] = CONTENTS[0, offset:][:length]
        others = np.flatnonzero(~is_mine)
        if not len(others):
            return Transfer([], 0, None)
        transfer = below(reads.take(others))
        return transfer.then(lambda failed: {int(others[row]): failed[row] for row in failed})

    def register(self, region):
        self.regions.append(region)

    def keep(self, reads):
        self.kept += reads.table[:, [BLOB, OFFSET]].tolist()

    def discard(self, reads):
        self.discarded += reads.table[:, [BLOB, OFFSET, LENGTH]].tolist()


@pytest.mark.parametrize("cache_bytes", [0, 300 * KiB])
@pytest.mark.parametrize("tiers", [0, 2])
def test_random_parts_lie_at_their_addresses(agent, blobs, cache_bytes, tiers):
    rng = np.random.default_rng(1)
    memory = MemoryCache(agent.register(allocate_host(cache_bytes))) if cache_bytes else None
    store = open_store(agent, 256 * KiB, memory=memory, tiers=[Watching() for _ in range(tiers)])
    edges = np.unique(rng.integers(0, MiB, 60)).tolist()
    cached = 0
    for _ in range(20):
        listed = []
        for number in sorted(rng.choice(3 * 50, 30, replace=False).tolist()):
            start, stop = edges[number % 50 : number % 50 + 2]
            spans = np.sort(rng.integers(0, stop - start + 1, (rng.integers(4), 2))).tolist()
            listed.append((number // 50, start, stop - start, spans))  # unordered, or empty
        runs = fetch_and_check(store, pieces_of(blobs, listed, int(rng.choice([0, 500, MiB]))))
        cached += sum(run.cached_bytes for run in runs)
    assert bool(cached) == bool(cache_bytes)


@pytest.mark.parametrize(("max_gap", "expected"), [(0, 3), (99, 3), (100, 2)])
def test_neighbours_share_a_request_across_a_small_gap(agent, blobs, max_gap, expected):
    listed = [whole(0, 0, 10), whole(0, 10, 10), whole(0, 120, 10), whole(1, 130, 10)]
    runs = fetch_and_check(open_store(agent), pieces_of(blobs, listed, max_gap))
    assert requests(runs) == expected


def test_cold_neighbours_enter_the_cache_in_one_request(agent, blobs):
    store = open_store(agent, memory=MemoryCache(agent.register(allocate_host(MiB))))
    pieces = pieces_of(blobs, [(0, 5001 * n, 5001, [(7, 9)]) for n in range(10)])
    assert requests(fetch_and_check(store, pieces)) == 1
    assert requests(fetch_and_check(store, pieces)) == 0


def test_tiers_are_asked_in_turn_for_what_the_one_before_lacks(agent, blobs):
    first, second = Watching(), Watching()
    store = open_store(agent, tiers=[first, second])
    fetch_and_check(store, pieces_of(blobs, [(0, 100, 50, [(5, 9)]), (1, 200, 70, [(1, 2)])]))
    assert first.asked == [[0, 105, 100, 50], [1, 201, 200, 70]]
    assert second.asked == first.asked[1:]
    assert first.kept == second.kept == [[0, 105], [1, 201]]
    assert [region.nbytes for region in first.regions] == [MiB]


def test_request_past_the_caches_meets_no_tier(agent, blobs):
    tier, memory = Watching(), MemoryCache(agent.register(allocate_host(MiB)))
    store = open_store(agent, memory=memory, tiers=[tier])
    listed = [whole(1, 0, 5000)]
    fetch_and_check(store, pieces_of(blobs, listed))
    tier.asked, tier.kept = [], []
    assert requests(fetch_and_check(store, pieces_of(blobs, listed, use=CacheUse.NONE))) == 1
    assert tier.asked == tier.kept == []


@pytest.mark.parametrize("fault", ["weak", "touched", "replaced"])
def test_tiers_keep_only_what_is_sure_to_be_of_its_version(agent, blobs, fault):
    version = blobs[2].version
    changes = {"weak": {"is_weak": True}, "touched": {"touched": 1}, "replaced": {"tag": 1}}
    blobs[2] = blobs[2]._replace(version=version._replace(**changes[fault]))
    tier = Watching()
    listed = [whole(2, 0, 10), whole(2, 10, 10)]
    store = open_store(agent, tiers=[tier])
    fetch_and_check(store, pieces_of(blobs, [whole(1, 0, 10)]))
    ((_, transfer),) = store.acquire(pieces_of(blobs, listed)).transfers
    assert list(transfer.failures()) == ([0, 1] if fault == "replaced" else [])  # of one request
    assert tier.kept == [[1, 0]]


def test_damaged_piece_leaves_every_tier(agent, blobs):
    tier, memory = Watching(), MemoryCache(agent.register(allocate_host(MiB)))
    store = open_store(agent, memory=memory, tiers=[tier])
    pieces = pieces_of(blobs, [(1, 0, 5000, [(3, 4)]), (1, 9000, 6000, [(3, 4)])])
    fetch_and_check(store, pieces)
    store.reject(pieces, store.acquire(pieces), [1])
    assert tier.discarded == [[1, 9000, 6000]]
    assert store.acquire(pieces).held.is_hit.tolist() == [1, 0]


def test_damaged_piece_takes_those_of_its_file_along_the_first_time_only(agent, blobs):
    store = open_store(agent, tiers=[tier := Watching()])
    pieces = pieces_of(blobs, [whole(1, 0, 10), whole(1, 10, 10), whole(2, 0, 10)])
    for expected in [[1, 0, 10], [1, 10, 10]], [[1, 10, 10]]:
        tier.discarded = []
        store.reject(pieces, *fetch_and_check(store, pieces), [1])
        assert tier.discarded == expected


def test_bytes_stay_while_they_are_held(agent, blobs):
    store = open_store(agent)
    pieces = pieces_of(blobs, [whole(0, 0, 1000)])
    run = store.acquire(pieces)
    run.transfers[0][1].wait()
    held, let_go = int(pieces.parts[0, PART_ADDRESS]), run.loan.hold()
    run.release()
    fetch_and_check(store, pieces_of(blobs, [whole(1, n * KiB, KiB) for n in range(1024)]))
    assert (host_bytes(held, 1000) == CONTENTS[0, :1000]).all()
    let_go()
    fetch_and_check(store, pieces)
    assert pieces.parts[0, PART_ADDRESS] == held


def lease_until_it_waits(ring, nbytes):
    """Returns the leases."""
    waits, leases = threading.Event(), []
    wait = ring._changed.wait
    ring._changed.wait = lambda: (waits.set(), wait())
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(lambda: [leases.append(ring.lease(nbytes)) for _ in range(10_000)])
        assert waits.wait(60)
        ring.close()
        assert isinstance(job.exception(), AgentClosed)
    return leases


@pytest.mark.parametrize(("wanted", "most", "size"), [(0, 99, 8), (64, 99, 64), (999, 40, 40)])
def test_full_ring_grows_to_what_is_wanted_within_its_bound(wanted, most, size):
    ring = Ring(allocate_host(8 * MiB), allocate_host, most * MiB)
    ring.wanted_bytes = wanted * MiB
    ring.lease(8 * MiB).release()
    assert ring.nbytes == 8 * MiB
    assert len(lease_until_it_waits(ring, MiB)) == size
    assert ring.nbytes == size * MiB


def test_piece_longer_than_the_bound_gets_a_block():
    ring = Ring(allocate_host(MiB), allocate_host, MiB)
    assert len(lease_until_it_waits(ring, 4 * MiB)) == 1


def test_ring_makes_do_when_memory_is_refused():
    def refuse(nbytes):
        raise MemoryError

    ring = Ring(allocate_host(4 * MiB), refuse, 1 << 30)
    ring.wanted_bytes = 1 << 30
    assert len(lease_until_it_waits(ring, MiB)) == 4
