"""A group's cache keeps neither damaged bytes nor those of another version."""

from pathlib import Path

import numpy as np
import pytest
from changing import TILE, TILES, keep_times, write_moved
from loopback_http import RangeServer, damage_one_long_reply
from pipeline_helpers import camera, write
from ranks import CHUNK, PATIENT, eventually, here, leave, on_all, read, session

import damacy
from damacy.agent.group.node.cache import DISCARDED


def test_owner_does_not_serve_a_new_shard_for_an_old_index(form, tmp_path):
    old = write_moved(tmp_path, 0)
    keep_times(tmp_path)
    first, second = form(2, shape=TILE, data=tmp_path)
    first(read, tmp_path, old, TILES[1:3])
    new = write_moved(tmp_path, 1)
    keep_times(tmp_path)
    second(read, tmp_path, new, TILES)
    with pytest.raises(damacy.StorageError, match="changed while in use"):
        first(read, tmp_path, old, TILES[3:11])


def test_exported_shard_is_not_read_with_an_old_index(form, tmp_path):
    old = write_moved(tmp_path / "a", 0)
    keep_times(tmp_path)
    ranks = form(2, [{"exports": {"n": tmp_path}}, {}], shape=TILE)
    on_all(ranks, read, "node://n/a", old, TILES)
    (tmp_path / "a/c/0/0").chmod(0o644)
    on_all(ranks, read, "node://n/a", old, TILES)
    write_moved(tmp_path / "a", 1)
    keep_times(tmp_path)
    for rank in reversed(ranks):
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            rank(read, "node://n/a", old, TILES[1:])


def open_loader(name, rank, uri):
    here.loader = damacy.Loader(
        [damacy.Sample(uri, box) for box in TILES],
        16,
        rank=0,
        world_size=1,
        device="cpu",
        output="numpy",
        group=damacy.RankGroup(name, rank, 2, data=uri, **PATIENT),
        host_cache_bytes=(1 << 20) * (rank == 0),
    )
    session()  # a loader joins at its first batch


def total():
    return sum(float(batch["image"].sum()) for batch in here.loader)


@pytest.mark.parametrize("finder", [0, 1], ids=["owner", "peer"])
def test_chunk_that_was_damaged_on_its_way_leaves_the_cache(spawn, name, tmp_path, finder):
    write(tmp_path / "a", np.ones((32, 32), "uint16"), TILE)
    harmed = []

    def alter(request, reply):
        if request.method == "GET" and request.path.endswith("c/0/0") and not harmed:
            harmed.append(request)
            return reply._replace(body=bytes(len(reply.body)))
        return None

    with RangeServer(tmp_path, alter) as server:
        ranks = [spawn().start(open_loader, name, rank, f"{server.url}/a") for rank in range(2)]
        for rank in ranks:
            rank.result()
        with pytest.raises(damacy.DecodeError):
            ranks[finder](total)
        assert [ranks[finder](total), ranks[1 - finder](total)] == [1024, 1024]


@pytest.mark.parametrize("nodes", ["aa", "ab"], ids=["one node", "two nodes"])
def test_reply_that_was_damaged_on_its_way_fails_one_batch_only(form, tmp_path, nodes):
    values = write(tmp_path, camera((64, 512)), CHUNK, shards=(64, 512))
    with RangeServer(tmp_path, damage_one_long_reply(20_000)) as server:
        variables = [{"NODE": node} for node in nodes]
        finder, other = form(2, [{"cache": 0}, {}], variables, data=server.url)
        with pytest.raises(damacy.DecodeError):
            finder(read, server.url, values)
        eventually(lambda: other(has_discarded))  # a peer's word takes a moment
        other(read, server.url, values)


def has_discarded():
    return DISCARDED in session().cache.await_writers(np.arange(8), 0)


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_shard_whose_version_hides_its_change_is_told_apart_by_its_index(form, tmp_path, nodes):
    """As behind a web server that makes its ETags of the size and the time."""

    def same_version(request, reply):
        return reply._replace(headers=reply.headers | {"etag": '"same"'})

    old = write_moved(tmp_path, 0)
    keep_times(tmp_path)
    with RangeServer(tmp_path, same_version) as server:
        first, second = form(2, variables=[{"NODE": n} for n in nodes], shape=TILE, data=server.url)
        first(read, server.url, old, TILES)
        new = write_moved(tmp_path, 1)
        keep_times(tmp_path)
        second(read, server.url, new, TILES)
        assert first(read, server.url, old, TILES).bytes_from_storage == 0


def test_owner_serves_a_second_job_from_its_disk_cache(form, array, tmp_path):
    uri, values = array
    chunk_reads = []

    def note(request, reply):
        if request.method == "GET" and len(reply.body) > 1000:
            chunk_reads.append(request)

    with RangeServer(Path(uri), note) as server:
        for _ in "first job", "second":
            chunk_reads.clear()
            each = [{"cache": 0}, {"config": {"disk_cache": tmp_path}}]
            reader, owner = form(2, each, data=server.url)
            assert reader(read, server.url, values).bytes_from_storage == 0
            on_all([reader, owner], leave)
    assert not chunk_reads
