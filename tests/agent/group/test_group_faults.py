"""A peer is an optimisation: whatever happens to it or to etcd, the batches stay the same."""

import os
import shutil
import signal
import threading
import time

import namespaces
import psutil
import pytest
from namespaces import ip
from pipeline_helpers import volume, write
from ranks import (
    CHUNK,
    eventually,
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
from damacy.agent.group import pull
from damacy.agent.group.settings import PeerError

HASTY = {"peer_timeout_s": 0.5}
TRANSPORTS = pytest.mark.parametrize("variables", [{}, {"UCX_TLS": "tcp,self"}], ids=["shm", "tcp"])


def is_served(rank, array):
    stats = rank(read, *array)
    return stats.bytes_from_peers and not stats.bytes_from_storage


def before_next_read(action, *arguments):
    """Between a peer's answer, which gives addresses, and the read of those."""
    spans_of = pull.spans_of

    def once(*tables):
        pull.spans_of = spans_of
        action(*arguments)
        return spans_of(*tables)

    pull.spans_of = once


@TRANSPORTS
def test_a_killed_rank_is_done_without_until_it_restarts(form, spawn, name, array, variables):
    survivor, victim = form(2, variables=variables, data=array[0], **HASTY)
    eventually(lambda: is_served(survivor, array))
    survivor(before_next_read, os.kill, victim.pid, signal.SIGKILL)
    assert survivor(read, *array).bytes_from_storage
    eventually(lambda: f"doing without rank 1 (process {victim.pid} on" in survivor(logged))

    successor = spawn(**variables)  # its entry has a minute left
    successor(join, name, 1, 2, data=array[0], **HASTY)
    eventually(lambda: survivor(members).get(1) == successor.pid)
    eventually(lambda: is_served(survivor, array) and is_served(successor, array))


def connects_within(seconds):
    link, tried = peers().exchange._link, []
    connect, link.connect = link.connect, lambda *peer: tried.append(peer) or connect(*peer)
    time.sleep(seconds)
    return len(tried)


def test_a_dead_peer_costs_no_sockets(form, array):
    survivor, victim = form(2, variables={"UCX_TLS": "tcp,self"}, data=array[0], **HASTY)
    eventually(lambda: is_served(survivor, array))
    before = psutil.Process(survivor.pid).num_fds()
    victim.kill()
    assert survivor(read, *array).bytes_from_storage
    assert survivor(connects_within, 2) == 0
    eventually(lambda: psutil.Process(survivor.pid).num_fds() < before)


def test_a_dead_peer_whose_entry_stays_is_tried_ever_more_rarely(form, array):
    survivor, victim = form(2, [{"lease_s": 1}, {}], data=array[0], peer_timeout_s=0.02)
    victim.kill()
    survivor(read, *array)
    assert 1 <= survivor(connects_within, 4) <= 9


def break_next_send():
    link = peers().exchange._link

    def broken(peer, message):
        del link.send
        raise PeerError("the connection was reset")

    link.send = broken


def test_a_live_peer_is_taken_back_after_its_connection_broke(form, array):
    reader, _ = form(2, [{"lease_s": 2}, {}], data=array[0], **HASTY)
    eventually(lambda: is_served(reader, array))
    reader(break_next_send)
    assert reader(read, *array).bytes_from_storage
    eventually(lambda: is_served(reader, array))


def test_a_dead_rank_expires_and_the_others_take_its_chunks(form, etcd, name, array):
    *survivors, victim = form(3, [{}, {}, {"lease_s": 1}], data=array[0])
    survivors[0](read, *array)
    victim.kill()
    eventually(lambda: all(len(each) == 2 for each in on_all(survivors, members)))
    assert f":{name}::2" not in etcd.ctl("get", "--prefix", "--keys-only", "/nixl/agents/")
    survivors[0](read, *array)
    assert is_served(survivors[1], array)


@TRANSPORTS
def test_a_frozen_rank_is_done_without_until_it_thaws(form, array, variables):
    reader, sleeper = form(2, variables=variables, data=array[0], **HASTY)
    eventually(lambda: is_served(reader, array))
    with sleeper.frozen():
        assert reader(read, *array).bytes_from_peers == 0
        assert "it was silent for 0.5 s" in reader(logged)
    eventually(lambda: is_served(reader, array))


def reads_in_flight():
    return len(peers().exchange._reads)


def test_a_read_that_lands_late_harms_no_batch(form, array, tmp_path):
    """Over TCP, a read needs its peer to run."""
    variables = {"UCX_TLS": "tcp,self", "NIXL_UCX_WARNING_TIMEOUT": "200"}
    reader, sleeper = form(2, variables=variables, data=array[0], **HASTY)
    other = tmp_path, write(tmp_path, volume((512, 512), seed=1), CHUNK)
    eventually(lambda: is_served(reader, array))
    reader(before_next_read, stop, sleeper.pid)
    assert reader(read, *array).bytes_from_storage
    assert reader(reads_in_flight)
    assert "NIXL's UCX backend is stuck in NIXL_IN_PROG" in reader(logged)
    reader.start(read, *other, tiles((512, 512)) * 8)
    os.kill(sleeper.pid, signal.SIGCONT)
    reader.result()
    eventually(lambda: not reader(reads_in_flight) and is_served(reader, array))


def stop(pid):
    psutil.Process(pid).suspend()
    eventually(
        lambda: all(
            psutil.Process(t.id).status() == "stopped" for t in psutil.Process(pid).threads()
        )
    )


def test_closing_does_not_wait_for_a_frozen_peer(form, array):
    reader, sleeper = form(2, variables={"UCX_TLS": "tcp,self"}, data=array[0], **HASTY)
    eventually(lambda: is_served(reader, array))
    reader(before_next_read, stop, sleeper.pid)
    reader(read, *array)
    reader(leave)
    assert "left the group while a peer is stuck" in reader(logged)


def rewrite_cache_after_each_answer():
    from damacy.agent.group import serving

    places_of, region = serving.places_of, peers().owned.filler.cache.region

    def rewriting(wanted, addresses):
        places = places_of(wanted, addresses)
        for address in addresses[::2]:
            region.bytes(0, region.nbytes)[address - region.address + 100] ^= 1
        return places

    serving.places_of = rewriting


def test_bytes_rewritten_in_mid_transfer_are_refused(form, tmp_path):
    values = write(
        tmp_path,
        volume((256, 256)),
        CHUNK,
        [{"name": "bytes", "configuration": {"endian": "little"}}],
    )
    reader, owner = form(2, [{"cache": 0}, {}], data=tmp_path)
    owner(rewrite_cache_after_each_answer)
    stats = reader(read, tmp_path, values)
    assert stats.bytes_from_storage == stats.bytes_from_peers == values.nbytes // 2


def stall_storage():
    peers().owned.hold = lambda *arguments: threading.Event().wait()


def test_an_owner_whose_storage_hangs_is_done_without(form, array):
    reader, owner = form(2, [{"cache": 0}, {}], data=array[0], peer_timeout_s=0.2)
    owner(stall_storage)
    assert reader(read, *array).bytes_from_peers == 0
    assert "doing without rank 1" in reader(logged)


def test_a_rank_that_finishes_first_holds_nobody_up(form, spawn, name, array):
    first, second, third = form(3, data=array[0])
    second(read, *array)
    first(leave)
    eventually(lambda: len(second(members)) == 2)
    second(read, *array)
    third(leave)
    third(join, name, 2, 3, data=array[0])  # and need not wait for the one that has gone
    eventually(lambda: is_served(third, array))


def test_a_rank_that_wakes_to_find_its_place_taken_gets_an_error(form, spawn, name, array):
    (sleeper,) = form(1)
    with sleeper.frozen():
        spawn()(join, name, 0, 1, **HASTY)
    with pytest.raises(damacy.InvalidArgument, match="has taken the place of this process"):
        eventually(lambda: not sleeper(read, *array))


@pytest.mark.parametrize("loses_data", [False, True])
def test_a_group_outlasts_an_etcd_outage(form, own_etcd, spawn, name, array, loses_data):
    etcd = own_etcd()
    settings = {"endpoints": etcd.url, "data": array[0], "lease_s": 1}
    first, second = form(2, **settings)
    etcd.kill()
    eventually(lambda: "keeping the members as they are" in first(logged))
    first(read, *array)
    assert is_served(second, array)

    if loses_data:
        shutil.rmtree(etcd.folder / "etcd")
    etcd.start()
    eventually(lambda: etcd.ctl("get", "--prefix", "--keys-only", "/").count("/layout") == 2)
    second(leave)
    third = spawn()
    third(join, name, 1, 2, **settings)
    eventually(lambda: first(members).get(1) == third.pid and is_served(first, array))


def test_closing_does_not_wait_for_a_frozen_etcd(form, own_etcd, array):
    etcd = own_etcd()
    ranks = form(2, endpoints=etcd.url)
    stop(etcd.process.pid)
    assert all(stats.bytes_from_peers for stats in on_all(ranks, read, *array))
    on_all(ranks, leave)


@namespaces.NEEDS_ROOT
def test_ranks_share_over_tcp_and_outlast_a_cut_link(spawn, name, array, tmp_path):
    near, far = ranks = [spawn(**namespaces.VARIABLES) for _ in range(2)]
    etcd = namespaces.connect(near, far, tmp_path)
    try:
        for number, rank in enumerate(ranks):
            rank.start(join, name, number, 2, data=array[0], **HASTY)
        for rank in ranks:
            rank.result()
        for _ in "before the two have ever talked", "after":
            # Packets vanish, as behind a broken switch.
            near(ip, "neighbour replace 10.77.0.2 lladdr 02:00:00:00:00:01 dev wire")
            for stats in on_all(ranks, read, *array):
                assert stats.bytes_from_storage > stats.bytes_from_peers == 0
            near(ip, "neighbour delete 10.77.0.2 dev wire")
            eventually(lambda: is_served(near, array) and is_served(far, array))
    finally:
        os.kill(etcd, signal.SIGKILL)
