"""Ranks that are slower or faster than the others, or whose store is slow."""

import atexit
import threading
import time

import pytest
from loopback_http import RangeServer
from pipeline_helpers import MiB, volume, write
from ranks import (
    CHUNK,
    eventually,
    gated_server,
    join,
    leave,
    logged,
    on_all,
    push_without_taking,
    read,
    session,
)

import damacy

NODES = pytest.mark.parametrize("nodes", ["", "aa", "ab"], ids=["no etcd", "one node", "two nodes"])


@pytest.fixture
def pair(request, start_rank, name):
    """Two ranks that have joined, on these nodes. With "", on one node and without etcd."""

    def pair(nodes, each=({}, {}), **arguments):
        start = request.getfixturevalue("spawn") if nodes else start_rank
        count = str(2 // len(set(nodes or "a")))
        ranks = [start(NODE=node, LOCAL_WORLD_SIZE=count) for node in nodes or "aa"]
        for number, rank in enumerate(ranks):
            rank.start(join, name, number, 2, **arguments | each[number])
        for rank in ranks:
            rank.result()
        return ranks

    return pair


def cache_bytes():
    return session().cache.region.nbytes


@NODES
def test_slower_rank_joins_again_after_the_faster_has_gone(pair, name, array, nodes):
    fast, slow = pair(nodes, join_timeout_s=5)
    fast(leave)
    fast(join, name, 0, 2, join_timeout_s=5)
    fast(leave)
    slow(leave)
    slow(join, name, 1, 2, join_timeout_s=5)
    slow(read, *array)


@pytest.mark.parametrize("nodes", ["", "aa"], ids=["no etcd", "etcd"])
@pytest.mark.parametrize(("parts", "total"), [((1, 3), 4), ((5, 5), 10)], ids=["same", "larger"])
def test_first_rank_to_join_again_leaves_room_for_the_others(pair, name, nodes, parts, total):
    ranks = pair(nodes, [{"cache": MiB}, {"cache": 3 * MiB}], join_timeout_s=5)
    on_all(ranks, leave)
    for number, rank in enumerate(ranks):
        rank(join, name, number, 2, cache=parts[number] * MiB, join_timeout_s=5)
    assert on_all(ranks, cache_bytes) == [total * MiB] * 2
    assert not any(on_all(ranks, logged))


def test_rank_that_joins_again_still_waits_for_those_with_exports(pair, name, tmp_path):
    reader, exporter = pair("ab", [{}, {"exports": {"n": tmp_path}}], join_timeout_s=2)
    reader(leave)
    exporter(leave)
    eventually(lambda: exporter(has_left))
    with pytest.raises(damacy.InvalidArgument, match="missing: 1;"):
        reader(join, name, 0, 2, join_timeout_s=2)


def test_exporter_that_joins_again_serves_on_for_a_rank_that_is_not_back_yet(pair, name, array):
    exports = {"exports": {"n": array[0]}}
    reader, exporter = pair("ab", [{}, exports], join_timeout_s=5)
    reader(leave)
    exporter(leave)
    eventually(lambda: exporter(has_left))
    exporter(join, name, 1, 2, join_timeout_s=5, **exports)
    assert not exporter(others_are_done)
    exporter(leave)
    reader(join, name, 0, 2, join_timeout_s=5)
    reader(read, "node://n", array[1])
    reader(leave)
    eventually(lambda: exporter(has_left))


def others_are_done():
    return session().peers.membership.await_others_done(0)


def has_left():
    return not any(each.name.startswith("damacy-group") for each in threading.enumerate())


def run_exit_functions():
    """As the interpreter does at its exit, and multiprocessing does not."""
    atexit._run_exitfuncs()


@pytest.mark.parametrize("nodes", ["", "aa"], ids=["no etcd", "etcd"])
def test_rank_that_exits_amid_its_reads_leaves_their_room_to_the_others(pair, array, nodes):
    with gated_server(array[0]) as (server, asked, gate):
        first, second = pair(nodes)
        first(push_without_taking, server.url, array[1])
        assert asked.wait(60)
        first(run_exit_functions)
        first.kill()
        gate.set()
        second(read, server.url, array[1])
        assert second(read, server.url, array[1]).bytes_from_storage == 0
    assert not second(logged)


def shorten_patience(seconds):
    """But not the time for which a rank may be silent, which a busy machine could exceed."""
    type(session().settings).patience_s = seconds


@pytest.mark.parametrize("nodes", ["", "ab"], ids=["neighbour", "owner"])
def test_rank_whose_store_is_slow_is_waited_for(pair, tmp_path, nodes):
    """Its read takes twice the others' patience, in steps of a sixteenth."""
    values, asked = write(tmp_path, volume((64, 64 * 32)), CHUNK), []
    config = {"storage_options": {"max_requests": 1}, "max_gpu_memory_bytes": 256 * MiB}
    whole = [[(0, length) for length in values.shape]]

    def delay(request, reply):
        if request.method == "GET" and "/c/" in request.path and len(reply.body) > 1000:
            asked.append(request.path)
            time.sleep(2 / 16)

    with RangeServer(tmp_path, delay) as server:
        settings = {"config": config, "shape": values.shape, "data": server.url}
        filler, waiter = ranks = pair(nodes, [{}, {"cache": 0}], peer_timeout_s=2, **settings)
        on_all(ranks, shorten_patience, 2)
        if not nodes:
            filler.start(read, server.url, values, whole)
            eventually(lambda: asked)
        assert waiter(read, server.url, values, whole).bytes_from_storage == 0
    assert not waiter(logged)


def test_neighbour_whose_store_hangs_is_done_without(pair, array):
    with gated_server(array[0]) as (server, asked, gate):
        stuck, waiter = pair("", peer_timeout_s=2)
        waiter(shorten_patience, 0.5)
        stuck(push_without_taking, server.url, array[1])
        assert asked.wait(60)
        waiter(push_without_taking, server.url, array[1])
        eventually(lambda: "it completed no read in 0.5 s" in waiter(logged))
        gate.set()
