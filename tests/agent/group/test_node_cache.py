"""The ranks of one node share one cache, with no etcd and nothing between them but memory."""

import contextlib
import ctypes
import gc
import json
import os
import re
import signal
import socket
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from changing import TILE, TILES, keep_times, write_moved
from cli_support import call_damacy, error_of
from format_helpers import LITTLE
from loopback_http import RangeServer
from pipeline_helpers import MiB, blosc, check_crops, pipeline_for, random_boxes, volume, write
from ranks import (
    CHUNK,
    PATIENT,
    eventually,
    gated_server,
    here,
    join,
    leave,
    logged,
    on_all,
    push_without_taking,
    read,
    tiles,
)

import damacy
from damacy.agent.group.node import filling, meeting
from damacy.agent.group.settings import GroupSettings

HASTY = {"peer_timeout_s": 0.5}
AS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
NOBODY = 65534
HALF = 32 * 4096  # of the room that the 64 chunks of `array` take


@pytest.fixture
def local(start_rank):
    """Starts a process on a node of up to four ranks."""
    return lambda **variables: start_rank(NODE="", LOCAL_WORLD_SIZE="4", **variables)


@pytest.fixture
def node(local, name):
    def node(count, each=None, **arguments):
        ranks = [local() for _ in range(count)]
        for number, rank in enumerate(ranks):
            rank.start(join, name, number, count, **arguments | (each[number] if each else {}))
        for rank in ranks:
            rank.result()
        return ranks

    return node


def shared_files(pid):
    """Those that the process maps or has open."""
    links = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(descriptor))
    text = Path(f"/proc/{pid}/maps").read_text() + " ".join(links)
    return set(re.findall(r"memfd:damacy-(\w+)", text))


def has_meeting_place(name):
    address = meeting.address_of(GroupSettings(name=name, rank=0, world_size=1))
    return address[1:] in Path("/proc/net/unix").read_text(errors="replace")


def test_what_one_rank_has_read_all_take_from_memory_without_ucx(node, array):
    first, *others = ranks = node(3, [{}, {}, {"cache": 0}])
    total = first(read, *array).bytes_from_storage
    for stats in on_all(others, read, *array):
        assert (stats.bytes_from_cache, stats.host_cache_hits) == (total, 64)
        assert stats.bytes_from_storage == stats.bytes_from_peers == stats.reads_issued == 0
    for rank in ranks:
        assert "libplugin_UCX" not in Path(f"/proc/{rank.pid}/maps").read_text()
        assert not psutil.Process(rank.pid).net_connections("inet")


def test_cache_is_as_large_as_all_parts_together(node, array):
    ranks = node(2, [{"cache": HALF}, {"cache": 0}])
    ranks[1](read, *array)
    assert ranks[0](read, *array).host_cache_hits == 32
    on_all(ranks, leave)
    ranks = node(2, cache=HALF)
    ranks[1](read, *array)
    assert ranks[0](read, *array).bytes_from_storage == 0


def test_cold_epoch_of_random_crops_reads_the_store_about_once(node, tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**12, (1024, 1024), np.uint16)
    codecs = [LITTLE, blosc(blocksize=4096)]
    values = write(tmp_path, noise, (128, 128), codecs, shards=(512, 512))
    stored = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    sent = []

    def count(request, reply):
        sent.append(len(reply.body) * (request.method == "GET"))

    with RangeServer(tmp_path, count) as server:
        ranks = node(4, cache=stored // 3, shape=(40, 200))
        for seed, rank in enumerate(ranks):
            boxes = random_boxes(np.random.default_rng(seed), values.shape, 128, (40, 200))
            rank.start(read, server.url, values, boxes)
        for rank in ranks:
            rank.result()
    assert 0.9 * stored < sum(sent) < 1.05 * stored


def test_each_device_takes_chunks_from_the_node(local, name, array, device, monkeypatch):
    """This process is one of the two ranks, with two pipelines that pin the same memory."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    other = local().start(join, name, 1, 2)
    group = damacy.RankGroup(name, 0, 2, **PATIENT)
    boxes = tiles(array[1].shape)
    with pipeline_for(device, CHUNK, 8, group=group):
        other.result()
        other(read, *array, boxes[:32])
        check_crops(device, *array, boxes * 2, batch=16, group=group)
    assert other(read, *array).bytes_from_storage == 0


def test_bytes_of_another_rank_are_used_only_with_the_index_of_their_version(node, tmp_path):
    old = write_moved(tmp_path, 0)
    keep_times(tmp_path)
    first, second = node(2, shape=TILE)
    first(read, tmp_path, old, TILES[1:3])
    new = write_moved(tmp_path, 1)
    keep_times(tmp_path)
    assert second(read, tmp_path, new, TILES).bytes_from_cache == 0
    with pytest.raises(damacy.StorageError, match="changed while in use"):
        first(read, tmp_path, old, TILES[3:11])


def publish_only_after_a_discard():
    """As when the thread that publishes a read is the last to get a core."""
    publish, discard, discarded = (
        filling.Filler._publish,
        filling.NodeCache.discard,
        threading.Event(),
    )
    filling.Filler._publish = lambda *arguments: discarded.wait(10) and publish(*arguments)
    filling.NodeCache.discard = lambda *arguments: discard(*arguments) or discarded.set()


@pytest.mark.parametrize("is_published_late", [False, True])
def test_chunk_that_was_damaged_on_its_way_leaves_the_cache(node, tmp_path, is_published_late):
    values, harmed = write(tmp_path, volume((128, 128)), CHUNK), []

    def alter(request, reply):
        if request.method == "GET" and request.path.endswith("c/0/0") and not harmed:
            harmed.append(request)
            return reply._replace(body=bytes(len(reply.body)))
        return None

    with RangeServer(tmp_path, alter) as server:
        first, second = node(2)
        if is_published_late:
            first(publish_only_after_a_discard)
        with pytest.raises(damacy.DecodeError):
            first(read, server.url, values)
        assert second(read, server.url, values).host_cache_hits == 3


def stop_halfway_through_writing():
    """Its next claims hold wrong bytes, and it freezes before it has said anything of them."""
    fill = filling.Filler.fill

    def once(self, lookup, rows):
        filling.Filler.fill = fill
        for address in lookup.found.address[rows].tolist():
            ctypes.memset(address, 0xAB, 1000)
        os.kill(os.getpid(), signal.SIGSTOP)
        return fill(self, lookup, rows)

    filling.Filler.fill = once


def note_waits():
    wait, here.waits = filling.Filler.wait, threading.Event()
    filling.Filler.wait = lambda *arguments: here.waits.set() or wait(*arguments)


def kill_once_it_is_awaited(pid):
    note_waits()
    threading.Thread(target=lambda: here.waits.wait() and os.kill(pid, signal.SIGKILL)).start()


def stuck_writer(rank, array):
    rank(stop_halfway_through_writing)
    rank.start(read, *array)
    eventually(lambda: psutil.Process(rank.pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.parametrize("victim", [0, 1])
def test_killed_writer_leaves_no_half_chunk_and_no_waiting_rank(node, local, name, array, victim):
    ranks = node(2, cache=HALF)  # with no room to spare
    writer, survivor = ranks[victim], ranks[1 - victim]
    stuck_writer(writer, array)
    survivor(kill_once_it_is_awaited, writer.pid)
    survivor(read, *array)
    assert not survivor(logged)  # it did not wait for a timeout

    successor = local()
    successor(join, name, victim, 2, cache=HALF)
    assert successor(read, *array).bytes_from_storage == 0


def test_frozen_writer_is_done_without_until_it_thaws(node, array):
    sleeper, reader = node(2, **HASTY)
    stuck_writer(sleeper, array)
    reader(read, *array)
    assert reader(read, *array).bytes_from_storage
    warning = f"doing without rank 0 (process {sleeper.pid}): it was silent for 0.5 s"
    assert reader(logged) == warning
    os.kill(sleeper.pid, signal.SIGCONT)
    sleeper.result()
    assert reader(read, *array).bytes_from_storage == 0


def test_rank_whose_loop_stands_still_holds_up_nobody(node, array):
    idle, busy = node(2)
    idle(push_without_taking, *array)
    busy(read, *array)
    assert not busy(logged)


def test_rank_that_closes_amid_its_reads_leaves_their_room_to_the_others(node, array):
    with gated_server(array[0]) as (server, asked, gate):
        first, second = node(2, cache=HALF)
        first(push_without_taking, server.url, array[1])
        assert asked.wait(60)
        first(leave)
        gate.set()
        second(read, server.url, array[1])
        assert second(read, server.url, array[1]).bytes_from_storage == 0
    assert not first(logged) + second(logged)


def fork_a_worker():
    """As a data loader's, which may outlive its rank."""
    if not (pid := os.fork()):
        time.sleep(120)
        os._exit(0)
    return pid


def test_killed_ranks_leave_no_memory_behind_even_in_their_forks(node, name, array):
    before = set(os.listdir("/dev/shm"))
    ranks = node(2)
    on_all(ranks, read, *array)
    assert shared_files(ranks[0].pid) == {"ranks", "entries", "chunks"}
    assert has_meeting_place(name)
    worker = ranks[0](fork_a_worker)
    try:
        for rank in ranks:
            os.kill(rank.pid, signal.SIGKILL)
        eventually(lambda: not shared_files(worker) and not has_meeting_place(name))
    finally:
        os.kill(worker, signal.SIGKILL)
    assert not [each for each in set(os.listdir("/dev/shm")) - before if "damacy" in each]


def threads():
    gc.collect()
    return [each.name for each in threading.enumerate() if each.name.startswith("damacy-")]


def drop():
    here.pipeline = None


@pytest.mark.parametrize("end", [leave, drop])
def test_leaving_ends_threads_and_memory_without_a_warning(node, name, array, end):
    ranks = node(2)
    on_all(ranks, read, *array)
    for rank in ranks:
        rank(end)
        eventually(lambda rank=rank: not rank(threads) and not shared_files(rank.pid), 20)
        assert not rank(logged)
    assert not has_meeting_place(name)


def shrink_dev_shm():
    if ctypes.CDLL(None).unshare(0x20000):  # CLONE_NEWNS
        return False
    return not os.system("mount --make-rprivate / && mount -t tmpfs -o size=64k shm /dev/shm")


@AS_ROOT
def test_cache_is_larger_than_dev_shm(local, name, array):
    ranks = [local(), local()]
    if not all(on_all(ranks, shrink_dev_shm)):
        pytest.skip("this root may not mount")
    for each in [rank.start(join, name, number, 2) for number, rank in enumerate(ranks)]:
        each.result()
    ranks[0](read, *array)
    assert ranks[1](read, *array).bytes_from_cache > 2 * 64 << 10


def ask_as_another_user(address, pid):
    os.setuid(NOBODY)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        return socket.recv_fds(connection, 1024, 8)[:2], os.access(f"/proc/{pid}/fd", os.R_OK)


def listen_as_another_user(address):
    os.setuid(NOBODY)
    here.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    here.listener.bind(address)
    here.listener.listen()


@AS_ROOT
def test_another_user_is_neither_given_the_memory_nor_taken_for_a_rank(node, local, name):
    address = meeting.address_of(GroupSettings(name=name, rank=0, world_size=1))
    (rank,) = node(1)
    assert local()(ask_as_another_user, address, rank.pid) == ((b"", []), False)
    rank(leave)
    local()(listen_as_another_user, address)
    with pytest.raises(damacy.InvalidArgument, match=f"user {NOBODY} holds its place"):
        rank(join, name, 0, 1)


def test_join_names_missing_doubled_and_disagreeing_ranks(local, name):
    waiting, other = local().start(join, name, 2, 4), local()
    eventually(lambda: "of 4 ranks" in call_damacy("group", name).stdout)
    with pytest.raises(damacy.InvalidArgument, match="missing: 1, 3; check that they run on this"):
        other(join, name, 0, 4, join_timeout_s=0.1)
    with pytest.raises(damacy.InvalidArgument, match=rf"rank 2 \(process {waiting.pid}\) is run"):
        other(join, name, 2, 4, peer_timeout_s=0.1)
    with pytest.raises(damacy.InvalidArgument, match="have world_size=4, but rank 0 has 3"):
        other(join, name, 0, 3)


def test_group_that_may_span_nodes_or_has_exports_asks_for_etcd(local, start_rank, name, tmp_path):
    for rank in local(), start_rank():
        with pytest.raises(damacy.InvalidArgument, match=r"needs etcd.* LOCAL_WORLD_SIZE=5"):
            rank(join, name, 0, 5)
    with pytest.raises(damacy.InvalidArgument, match="with exports needs etcd"):
        local()(join, name, 0, 1, exports={"n": tmp_path})


def test_cache_larger_than_memory_is_refused_by_name(local, name):
    with pytest.raises(damacy.OutOfMemory, match="lower host_cache_bytes"):
        local()(join, name, 0, 1, cache=1 << 50)
    assert not has_meeting_place(name)


def test_rank_that_returns_with_a_larger_part_is_told_that_it_gets_none(node, name):
    ranks = node(2, cache=MiB)
    ranks[0](leave)
    ranks[0](join, name, 0, 2, cache=2 * MiB)
    assert f"keeps the {2 * MiB} bytes" in ranks[0](logged)


def test_command_lists_each_job_of_a_group_on_this_node(node, name):
    jobs = [node(2, job=job) for job in ("1", "2\x1b")]
    listed = json.loads(call_damacy("group", name, "--json").stdout)["members"]
    assert [each["pid"] for each in listed] == [rank.pid for ranks in jobs for rank in ranks]
    assert f"{name}, job 2\\x1b: 2 of 2 ranks" in call_damacy("group", name).stdout
    assert "no rank is in the group" in error_of(call_damacy("group", f"{name}x"))
