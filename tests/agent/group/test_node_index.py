"""The index of a node's cache, as processes race in it and are killed at any instruction."""

import multiprocessing
import os
import random
import time

import numpy as np
import pytest

from damacy.agent import Agent
from damacy.agent.backend import Blob, Version
from damacy.agent.cache import CLAIMED, CLAIMED_BY_ANOTHER, HIT, MISS, SKIPPED
from damacy.agent.chunks.pieces import Blobs, Content
from damacy.agent.group.node.cache import (
    ABANDONED,
    CLAIM_ALL,
    CLAIM_NONE,
    DISCARDED,
    FILLED,
    NodeCache,
    NodeKeys,
)
from damacy.agent.group.node.meeting import SharedFiles, _new_file
from damacy.plugins import select_backend

BLOB = Blob("/a", 1 << 40, Version(1, 2, 3))
PIECE = 4096
NOBODY = np.zeros(0, np.int64)
# The forks run nothing that another thread may have locked.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def view():
    """Opens one life's view of a cache with room for so many pieces."""
    files = SharedFiles(*map(_new_file, SharedFiles._fields))

    def view(life, pieces=8):
        os.ftruncate(files.chunks, pieces * PIECE)
        return NodeCache(files, pieces * PIECE, life)

    yield view
    for descriptor in files:
        os.close(descriptor)


def keys_of(source):
    agent = Agent(select_backend)
    agent.server_of = lambda uri: ""
    return NodeKeys(agent).of(source)


def source_of(*blobs):
    return Blobs(blobs, list(map(Content, blobs)))


def look_up(cache, numbers, may_claim=CLAIM_ALL, passed_over=NOBODY, blob=BLOB):
    pieces = np.full((len(numbers), 4), PIECE)
    pieces[:, 0], pieces[:, 1] = 0, np.multiply(numbers, PIECE)
    return cache.look_up(keys_of(source_of(blob)), pieces, may_claim, passed_over)


def test_piece_is_a_hit_only_once_its_writer_says_that_it_is_whole(view):
    first, second = view(1), view(2)
    claimed = look_up(first, [0, 1, 2])
    assert claimed.state.tolist() == [CLAIMED] * 3
    assert look_up(second, [0, 3], CLAIM_NONE).state.tolist() == [CLAIMED_BY_ANOTHER, MISS]
    assert look_up(second, [0], passed_over=np.array([1])).state.tolist() == [MISS]
    second.release(claimed.entry, FILLED)  # which are not its own
    for row, state in enumerate([FILLED, ABANDONED, DISCARDED]):
        first.release(claimed.entry[row : row + 1], state)
    found = look_up(second, [0, 1, 2])
    assert found.state.tolist() == [HIT, CLAIMED, MISS]
    assert (found.address[:2] - second.region.address).tolist() == [0, PIECE]


def test_neighbours_in_a_blob_stay_neighbours_unless_another_piece_came_between(view):
    cache, keys, length = view(1), keys_of(source_of(BLOB)), PIECE + 1
    pieces = np.array([(0, number * length, length, length) for number in (0, 1, 2, 4, 2, 3)])
    starts = cache.look_up(keys, pieces, CLAIM_ALL, NOBODY).address - cache.region.address
    apart = 3 * PIECE + 64
    assert starts.tolist() == [0, length, 2 * length, apart, 2 * length, apart + PIECE + 64]


def test_cache_fills_to_its_last_byte_and_no_further(view):
    assert look_up(view(1), range(10)).state.tolist() == [CLAIMED] * 8 + [MISS] * 2


@pytest.mark.parametrize(
    "change",
    [{"uri": "/b"}, {"size": 1 << 41}]
    + [{"version": Version(*numbers)} for numbers in [(9, 2, 3), (1, 9, 3), (1, 2, 9)]],
)
def test_piece_of_another_file_or_version_is_another_piece(view, change):
    cache = view(1)
    cache.release(look_up(cache, [0]).entry, FILLED)
    assert look_up(cache, [0], CLAIM_NONE).state == HIT
    assert look_up(cache, [0], CLAIM_NONE, blob=BLOB._replace(**change)).state == MISS


def test_weak_version_is_never_kept(view):
    weak = BLOB._replace(version=Version(1, is_weak=True))
    assert look_up(view(1), [0], blob=weak).state == SKIPPED


def test_piece_of_a_programs_own_store_is_for_its_process_alone():
    blobs = source_of(BLOB, BLOB._replace(uri="store://a"))
    ours = keys_of(blobs)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply(keys_of, [blobs]) == ours).all(axis=1).tolist() == [True, False]


def words_of(cache):
    return cache.region.bytes(0, cache.region.nbytes).view(np.int64).reshape(-1, PIECE // 8)


def fill(cache, numbers, found, rows):
    for row in rows:
        words = words_of(cache)[(found.address[row] - cache.region.address) // PIECE]
        words[:256], words[256:] = numbers[row], numbers[row]
    cache.release(found.entry[rows], FILLED)


def fill_all(view, life, count, started):
    cache = view(life, 2 * count)
    started.release()
    for first in range(0, count, 50):
        numbers = range(first, first + 50)
        found = look_up(cache, numbers)
        fill(cache, numbers, found, np.flatnonzero(found.state == CLAIMED))


def test_writers_that_race_and_are_killed_leave_only_whole_pieces(view):
    count, rng, fork = 20_000, random.Random(0), multiprocessing.get_context("fork")
    started = fork.Semaphore(0)
    for first in range(1, 31, 3):
        writers = [
            fork.Process(target=fill_all, args=(view, life, count, started))
            for life in range(first, first + 3)
        ]
        for writer in writers:
            writer.start()
        for _ in writers:
            assert started.acquire(timeout=60)
        for writer in writers:
            time.sleep(rng.uniform(0, 0.004))
            writer.kill()
        for writer in writers:
            writer.join()

    cache, numbers = view(99, 2 * count), np.arange(count)
    found = look_up(cache, numbers)
    assert HIT in found.state
    awaited = np.flatnonzero(found.state == CLAIMED_BY_ANOTHER)
    for life in range(1, 31):
        fill(cache, numbers, found, awaited[cache.take_over(found.entry[awaited], life)])
    fill(cache, numbers, found, np.flatnonzero(found.state == CLAIMED))
    found = look_up(cache, numbers)
    hits = found.state == HIT
    assert count - hits.sum() <= 30  # a kill can cost one piece its place
    places = (found.address[hits] - cache.region.address) // PIECE
    assert (words_of(cache)[places] == numbers[hits, None]).all()
    assert places.max() < count + 30
