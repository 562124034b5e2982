"""Across nodes, it is a node that owns chunks, whatever becomes of its ranks."""

import os
import signal
import threading

import namespaces
import numpy as np
import pytest
from pipeline_helpers import random_boxes
from ranks import (
    CHUNK,
    eventually,
    here,
    join,
    leave,
    logged,
    members,
    on_all,
    peers,
    read,
    tiles,
)

import damacy

NODES = [{"NODE": node} for node in "aabb"]


def talks_to():
    return {peer.member.rank for peer in peers().exchange._peers.values() if peer.connected}


def landing_pool_is_untouched():
    region = peers().exchange._landing.pool.region
    return not region.bytes(0, 1 << 20).any()


def test_rank_asks_one_rank_of_each_other_node_and_its_bytes_land_in_place(form, array):
    ranks = form(4, variables=NODES, data=array[0])
    ranks[0](read, *array)
    near, far = (ranks[number](read, *array) for number in (1, 3))
    assert near.bytes_from_storage == far.bytes_from_storage == 0
    assert (near.bytes_from_cache, near.bytes_from_peers) == (
        far.bytes_from_peers,
        far.bytes_from_cache,
    )
    assert min(near.bytes_from_cache, near.bytes_from_peers) > 0
    assert on_all(ranks, talks_to) == [{2}, {3}, {0}, {1}]
    assert all(on_all(ranks, landing_pool_is_untouched))


def test_node_that_returns_waits_for_its_ranks_before_it_sizes_its_cache(form, spawn, name):
    ranks = form(3, variables=NODES[1:])
    on_all(ranks[1:], leave)
    first, second = (spawn(NODE="b", LOCAL_WORLD_SIZE="2") for _ in range(2))
    first.start(join, name, 1, 3, cache=1 << 20)
    eventually(lambda: ranks[0](has_heard_of, first.pid))
    second(join, name, 2, 3, cache=1 << 20)
    first.result()
    eventually(lambda: ranks[0](shares) == [[0, 4 << 20], [1, 2 << 20]])


def has_heard_of(pid):
    return pid in [member.pid for member in list(peers().membership._roster.members.values())]


def shares():
    return peers().view().shares.tolist()


def keep_reading(uri, values, seed):
    """On a thread, until `stop_reading`."""
    here.rounds, here.errors, here.is_reading = 0, [], True

    def run():
        rng = np.random.default_rng(seed)
        try:
            while here.is_reading:
                read(uri, values, random_boxes(rng, values.shape, 64, CHUNK))
                here.rounds += 1
        except BaseException as error:
            here.errors.append(repr(error))

    here.reader = threading.Thread(target=run, daemon=True)
    here.reader.start()


def reads_on():
    """Returns once it has checked two more rounds of batches."""
    goal = here.rounds + 2
    eventually(lambda: here.errors or here.rounds >= goal)
    assert not here.errors


def stop_reading():
    here.is_reading = False
    here.reader.join()
    assert not here.errors


@pytest.mark.parametrize("variables", [{}, {"UCX_TLS": "tcp,self"}], ids=["shm", "tcp"])
def test_ranks_that_end_while_others_read_cause_no_warning(form, array, variables):
    ranks = form(3, variables=variables, data=array[0], peer_timeout_s=1)
    for seed, rank in enumerate(ranks):
        rank(keep_reading, *array, seed)
    for number, rank in enumerate(ranks):
        on_all(ranks[number:], reads_on)
        rank(stop_reading)
        rank(leave)
    assert on_all(ranks, logged) == [""] * 3


def stall_owned_chunks():
    here.asked = threading.Event()
    peers().owned.hold = lambda *arguments: here.asked.set() or threading.Event().wait()


def is_asked():
    return here.asked.wait(60)


def push(uri, values):
    here.pipeline.push(damacy.Sample(uri, box) for box in tiles(values.shape))


def test_closing_does_not_wait_for_an_owners_answer(form, array):
    reader, owner = form(2, data=array[0])
    owner(stall_owned_chunks)
    reader(push, *array)
    assert owner(is_asked)
    reader(leave)
    assert not reader(logged)


def read_with_a_second_pipeline(name, uri, values):
    """Returns the regions that the link has registered: before, meanwhile and afterwards."""
    first, regions = here.pipeline, peers().exchange._link._regions
    before = len(regions)
    join(name, 0, 2, data=uri)
    with here.pipeline:
        read(uri, values)
        meanwhile = len(regions)
    here.pipeline = first
    eventually(lambda: len(regions) < meanwhile)
    return before, meanwhile, len(regions)


def test_link_lets_go_of_the_ring_of_a_pipeline_that_has_closed(form, name, array):
    reader, _ = form(2, data=array[0])
    assert reader(read_with_a_second_pipeline, name, *array) == (2, 3, 2)


@namespaces.NEEDS_ROOT
def test_two_nodes_give_right_batches_while_a_rank_and_then_a_node_are_killed(
    spawn, name, array, tmp_path
):
    ranks = [spawn(**namespaces.VARIABLES) for _ in range(4)]
    etcd = namespaces.connect(ranks[0], ranks[2], tmp_path)
    try:
        for first, second in ranks[:2], ranks[2:]:
            assert second(namespaces.isolate, first.pid)
        for number, rank in enumerate(ranks):
            rank.start(join, name, number, 4, data=array[0], peer_timeout_s=1, lease_s=3)
        for rank in ranks:
            rank.result()
        before = ranks[0](shares)
        assert before == [[0, 8 << 20], [2, 8 << 20]]

        def kill_amid_reads(victim, survivors, *before_that):
            for seed, rank in enumerate([victim, *survivors]):
                rank(keep_reading, *array, seed)
            on_all(survivors, reads_on)
            survivors[0](namespaces.ip, *before_that)
            victim.kill()
            on_all(survivors, reads_on)
            eventually(lambda: all(len(rank(members)) == len(survivors) for rank in survivors))
            on_all(survivors, stop_reading)

        kill_amid_reads(ranks[2], [ranks[0], ranks[1], ranks[3]])
        eventually(lambda: ranks[0](read, *array).bytes_from_storage == 0)
        stats = ranks[0](read, *array)  # the node has kept its chunks, and its other rank serves
        assert stats.bytes_from_peers > 0
        assert ranks[0](shares) == before

        # As in a loss of power, no connection is closed: packets just vanish.
        unplug = "neighbour replace 10.77.0.2 lladdr 02:00:00:00:00:01 dev wire"
        kill_amid_reads(ranks[3], ranks[:2], unplug)
        eventually(lambda: all(each == before[:1] for each in on_all(ranks[:2], shares)))
        ranks[0](read, *array)
        stats = ranks[1](read, *array)
        assert stats.bytes_from_cache > stats.bytes_from_storage == stats.bytes_from_peers == 0
    finally:
        os.kill(etcd, signal.SIGKILL)
