"""The ranks' caches act as one."""

import gc
import multiprocessing
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
from benchmarks.latency import distant
from benchmarks.s3_server import PUBLIC_BUCKET
from format_helpers import LITTLE
from pipeline_helpers import MiB, blosc, check_crops, random_boxes, volume, write
from ranks import (
    CHUNK,
    PATIENT,
    eventually,
    here,
    join,
    leave,
    logged,
    on_all,
    peers,
    read,
    tiles,
)

import damacy


def stored_bytes(path):
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())


def test_four_ranks_read_the_store_about_once(form, s3_server, tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**12, (2048, 2048), np.uint16)
    values = write(tmp_path / "group", noise, (128, 128), shards=(1024, 1024))
    store, total = s3_server.store(PUBLIC_BUCKET), stored_bytes(tmp_path)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        store.put(str(file.relative_to(tmp_path)), file.read_bytes())

    with distant(s3_server.port, 0, 1024) as traffic:  # it counts headers and metadata too
        options = {
            "endpoint_url": f"http://127.0.0.1:{traffic.port}",
            "access_key_id": s3_server.access_key,
            "secret_access_key": s3_server.secret_key,
            "max_requests": 8,
        }
        ranks = form(4, cache=total // 3, shape=(128, 128), config={"storage_options": options})
        for epoch in range(3):
            boxes = np.random.default_rng(epoch).permutation(tiles(values.shape, 128)).tolist()
            for number, rank in enumerate(ranks):
                rank.start(read, f"s3://{PUBLIC_BUCKET}/group", values, boxes[number::4])
            stats = [rank.result() for rank in ranks]
        on_all(ranks, leave)
    print(f"the store sent {traffic.reply_bytes / total:.3f} times the data")
    assert total <= traffic.reply_bytes <= 1.15 * total
    for each in stats:
        assert each.bytes_from_storage == 0
        assert 0 < each.bytes_from_cache < each.bytes_from_peers == each.bytes_by_backend["UCX"]
    chunk_bytes = sum(each.bytes_from_cache + each.bytes_from_peers for each in stats)
    assert 0.99 * total < chunk_bytes < total


def count_storage_reads():
    from damacy.agent import Agent

    gather, here.read_bytes = Agent.gather, []

    def counting(self, blobs, ranges, region):
        here.read_bytes.append(int(np.asarray(ranges)[:, 2].sum()))
        return gather(self, blobs, ranges, region)

    Agent.gather = counting


def storage_bytes():
    return sum(here.read_bytes)


def test_a_chunk_that_all_want_at_once_is_read_once(form, array):
    ranks = form(3)
    on_all(ranks, count_storage_reads)
    stats, *_ = on_all(ranks, read, *array)
    once = stats.bytes_from_storage + stats.bytes_from_cache + stats.bytes_from_peers
    assert sum(on_all(ranks, storage_bytes)) == once


def test_the_headers_of_blosc_chunks_come_from_their_owners_too(form, tmp_path):
    values = write(tmp_path, volume((1024, 512)), (256, 256), [LITTLE, blosc(blocksize=4096)])
    boxes = [[(y, y + 4), (x, x + 64)] for y in range(0, 1024, 256) for x in (0, 256)]
    first, second = form(2, shape=(4, 64), data=tmp_path)
    first(read, tmp_path, values, boxes)
    on_all([first, second], count_storage_reads)
    assert second(read, tmp_path, values, boxes).chunk_layout_misses == 8
    assert on_all([first, second], storage_bytes) == [0, 0]


def test_every_kind_of_chunk_is_shared(form, tmp_path):
    """Whole chunks, blosc blocks, rows of raw chunks, and absent chunks."""
    # Owners follow from the path, so it takes dozens of chunks for each rank to own some for sure.
    ranks, values = form(2, shape=(20, 100), data=tmp_path), volume((700, 800))
    boxes = random_boxes(np.random.default_rng(0), values.shape, 96, (20, 100))
    kinds = [
        {"codecs": [LITTLE]},
        {"codecs": [LITTLE, blosc(blocksize=4096)], "shards": (256, 256)},
        {"codecs": [LITTLE, {"name": "gzip", "configuration": {"level": 1}}, {"name": "crc32c"}]},
        {"box": np.s_[:520, 100:], "fill_value": 7},
    ]
    for number, kind in enumerate(kinds):
        uri = str(tmp_path / f"{number} ü #?%.zarr"[: 1 if number else None])
        held = write(uri, values, (128, 128), **kind)
        assert ranks[0](read, uri, held, boxes).bytes_from_peers
        assert ranks[1](read, uri, held, boxes).bytes_from_cache


def test_a_chunk_longer_than_a_request_comes_from_its_owner(form, tmp_path):
    values = write(tmp_path, volume((2200, 2048)), (2200, 2048), [LITTLE])
    config = {"max_gpu_memory_bytes": 400 * MiB}
    ranks = form(
        2, [{"cache": 0}, {"cache": 16 * MiB}], shape=(2200, 2048), data=tmp_path, config=config
    )
    stats = ranks[0](read, tmp_path, values, [[(0, 2200), (0, 2048)]])
    assert stats.bytes_from_peers == values.nbytes


def test_what_no_cache_has_room_for_comes_from_storage(form, array):
    ranks = form(2, cache=16 * 4096, data=array[0])  # a chunk takes at least 4096 bytes
    ranks[0](read, *array)
    stats = ranks[1](read, *array)
    cached = stats.bytes_from_cache + stats.bytes_from_peers
    assert 0.4 < cached / (cached + stats.bytes_from_storage) < 0.6


def test_an_array_that_the_owner_has_not_declared_comes_from_storage(form, array):
    ranks = form(2, peer_timeout_s=1)
    assert ranks[0](read, *array).bytes_from_peers == 0
    ranks[1](read, *array)
    assert ranks[0](read, *array).bytes_from_storage == 0


def test_a_cached_version_is_not_served_for_a_newer_one(form, tmp_path):
    old, new = volume((256, 256)), volume((256, 256), seed=1)
    write(tmp_path, old, CHUNK, [LITTLE])
    ranks = form(2, data=tmp_path)
    ranks[0](read, tmp_path, old)
    write(tmp_path, new, CHUNK, [LITTLE])  # files of the same sizes
    assert ranks[1](read, tmp_path, new).bytes_from_peers


def test_ranks_that_disagree_on_metadata_get_an_error(form, tmp_path):
    values = write(tmp_path, volume((256, 256)), CHUNK)
    ranks = form(2, data=tmp_path)
    ranks[0](read, tmp_path, values)
    document = tmp_path / "zarr.json"
    document.write_text(document.read_text().replace("little", "big"))
    with pytest.raises(damacy.InvalidArgument, match=f"rank 1 .* rank 0 .* metadata of {tmp_path}"):
        ranks[1](read, tmp_path, values)


def errors_of_passes(name, uri, count):
    group = damacy.RankGroup(name, 1, 2, **PATIENT, data=uri)
    settings = {"device": "cpu", "output": "numpy", "max_gpu_memory_bytes": 32 * MiB}
    crops, errors = damacy.RandomCrops(uri, (4, 64), n=2), []
    with damacy.Loader(crops, 1, group=group, pop_timeout_s=20, **settings) as loader:
        for _ in range(count):
            with pytest.raises(damacy.DamacyError) as caught:
                list(loader)
            errors.append(str(caught.value))
    return errors


def test_a_disagreement_on_blosc_chunks_fails_each_pass(form, name, tmp_path):
    """It is met while a batch is planned, with one of a few buffers for headers in hand."""
    values = write(tmp_path, volume((256, 256)), (256, 256), [LITTLE, blosc(blocksize=4096)])
    owner, other = form(2, [{}, {"cache": 0}], shape=(4, 64), data=tmp_path)
    owner(read, tmp_path, values, [[(0, 4), (0, 64)]])
    document = tmp_path / "zarr.json"
    document.write_text(document.read_text().replace("little", "big"))
    for error in other(errors_of_passes, name, tmp_path, 6):
        assert "disagree on the metadata" in error


def read_beside(name, options, uri, values):
    """With a second pipeline, while the first holds the group's cache."""
    first = here.pipeline
    join(name, 0, 1, config={"storage_options": options})
    with first, here.pipeline:
        read(uri, values)


def test_a_second_pipeline_reaches_its_store_by_its_own_options(form, name, s3_server, tmp_path):
    values = write(tmp_path / "beside", volume((128, 128)), CHUNK)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        s3_server.store(PUBLIC_BUCKET).put(str(file.relative_to(tmp_path)), file.read_bytes())
    options = {"anonymous": True, "endpoint_url": f"http://127.0.0.1:{s3_server.port}"}
    with distant(s3_server.port, 0, 1024) as traffic:
        of_first = options | {"endpoint_url": f"http://127.0.0.1:{traffic.port}"}
        (rank,) = form(1, config={"storage_options": of_first})
        rank(read_beside, name, options, f"s3://{PUBLIC_BUCKET}/beside", values)
    assert traffic.reply_bytes == 0
    assert "read without the group" in rank(logged)


@pytest.mark.parametrize("content", [b"not zstd at all", b""])
def test_a_damaged_chunk_is_named(form, tmp_path, content):
    values = write(tmp_path, volume((64, 64)), CHUNK)
    (tmp_path / "c/0/0").write_bytes(content)
    ranks = form(2, [{"cache": 0}, {}], data=tmp_path)
    with pytest.raises(damacy.DecodeError, match=r"chunk .*c/0/0"):
        ranks[0](read, tmp_path, values)


def train(name, uri, values):
    """Two loaders, with nothing but the name given."""
    settings = {"device": "cpu", "output": "numpy", "max_gpu_memory_bytes": 32 * MiB}
    settings |= {"group": damacy.RankGroup(name, **PATIENT), "host_cache_bytes": MiB}
    fields = {"image": damacy.Field(dtype="uint16")}
    here.loaders = [
        damacy.Loader(sampler, 4, fields=fields, **settings)
        for sampler in (damacy.Tiles(uri, CHUNK), damacy.RandomCrops(uri, (50, 70), n=40))
    ]
    seen = []
    for loader in here.loaders * 2:
        for batch in loader:
            for (y, x), crop in zip(batch.origin, batch["image"], strict=True):
                assert np.array_equal(crop, values[y : y + len(crop), x : x + crop.shape[1]])
            seen += batch.index.tolist() if loader is here.loaders[0] else []
    return set(seen), [loader.stats() for loader in here.loaders]


def test_loaders_take_their_rank_from_the_launcher_and_share_one_cache(spawn, name, array):
    ranks = [spawn(RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
    (first, stats), (second, _) = on_all(ranks, train, name, *array)
    assert sorted([*first, *second]) == list(range(64))
    assert all(each.bytes_from_peers and each.bytes_from_cache for each in stats)
    with pytest.raises(damacy.InvalidArgument, match=r"already in the group .* or another name"):
        ranks[0](join, name, 0, 2, cache=2 * MiB)


def keep_busy():
    def spin():
        while True:
            sum(range(1000))

    threading.Thread(target=spin, daemon=True).start()


def test_an_owner_that_is_busy_in_python_still_serves(form, array):
    ranks = form(2, [{"cache": 0}, {}], data=array[0], peer_timeout_s=2)
    ranks[1](keep_busy)
    assert ranks[0](read, *array).bytes_from_storage == 0


def fork_and_close():
    child = multiprocessing.get_context("fork").Process(target=close_all)
    child.start()
    child.join()
    return child.exitcode


def close_all():
    from damacy.plugins.cluster import handles

    here.pipeline.close()
    handles._end_at_exit()
    assert not handles.open_handles()


def test_a_fork_leaves_the_group_alone(form, array):
    ranks = form(2, data=array[0])
    assert ranks[0](fork_and_close) == 0
    assert ranks[1](read, *array).bytes_from_peers


def remains():
    gc.collect()
    threads = [each.name for each in threading.enumerate() if each.name.startswith("damacy-")]
    return threads, psutil.Process().net_connections("tcp"), bool(here.cache())


def watch_cache():
    here.cache = weakref.ref(peers().owned.filler.cache.region)


def drop():
    here.pipeline = None


@pytest.mark.parametrize("end", [leave, drop])
def test_leaving_ends_threads_connections_memory_and_keys(form, etcd, name, array, end):
    ranks = form(2)
    on_all(ranks, read, *array)
    on_all(ranks, watch_cache)
    on_all(ranks, end)
    eventually(lambda: ranks[0](remains) == ([], [], False), 20)
    assert f":{name}:" not in etcd.ctl("get", "--prefix", "--keys-only", "/nixl/agents/")
    assert not ranks[0](logged)


def read_alone(uri, values):
    from pipeline_helpers import CPU, pipeline_for

    here.pipeline = pipeline_for(CPU, CHUNK, 8, dtype="uint16", host_cache_bytes=MiB)
    return read(uri, values), read(uri, values), psutil.Process().net_connections("tcp")


def test_without_a_group_nothing_talks_to_etcd(spawn, array):
    first, second, connections = spawn()(read_alone, *array)
    assert not connections
    assert first.bytes_from_storage == second.bytes_from_cache > 0
    assert first.bytes_from_cache == second.bytes_from_storage == second.bytes_from_peers == 0


def test_each_device_takes_chunks_from_a_peer(spawn, name, array, device):
    """This process is one of the two ranks."""
    peer = spawn().start(join, name, 1, 2, data=array[0])
    group = damacy.RankGroup(name, 0, 2, **PATIENT)
    check_crops(
        device, *array, tiles(array[1].shape) * 2, batch=16, group=group, gpu_cache_bytes=MiB // 4
    )
    peer.result()
    assert peer(read, *array).bytes_from_storage == 0  # it has kept them all


def idle_share():
    started, used = time.monotonic(), time.process_time()
    time.sleep(3)
    return (time.process_time() - used) / (time.monotonic() - started)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_share_their_chunks(form, array):
    ranks = form(2, gpu=True, lease_s=10, peer_timeout_s=2, data=array[0])
    on_all(ranks, read, *array)
    for stats in on_all(ranks, read, *array):
        assert stats.bytes_from_peers > stats.bytes_from_storage == 0
    shares = on_all(ranks, idle_share)
    print(f"\nidle ranks use {shares} of a core; the last read {stats.bytes_by_backend}")
    assert max(shares) < 0.05
