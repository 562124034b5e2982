"""The disk cache, through pipelines that read from servers on loopback."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
from changing import TILE, TILES, gives, write_in_place, write_moved
from cli_support import call_damacy, environment, error_of
from format_helpers import LITTLE, ZSTD
from loopback_http import PASSING_FAULTS, RangeServer, damage_one_long_reply
from pipeline_helpers import (
    CPU,
    MiB,
    blosc,
    camera,
    crops_of,
    drain,
    eventually,
    pipeline_for,
    random_boxes,
    run_script,
    write,
)

import damacy
from damacy.agent import BackendUnavailable
from damacy.plugins.disk import folder as disk_folder
from damacy.plugins.disk import space
from damacy.plugins.disk.results import KeptResults

SHAPE, CHUNK = (1024, 1024), (64, 128)  # 2 MiB, in chunks of 16 KiB
GRID = [[(y, y + 64), (x, x + 128)] for y in range(0, 1024, 64) for x in range(0, 1024, 128)]


@pytest.fixture
def server(tmp_path):
    with RangeServer(tmp_path / "served") as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def serve(server, name="a", seed=0, codecs=(LITTLE,), chunk=CHUNK, shards=(256, 1024)):
    values = write(server.folder / name, camera(SHAPE, seed), chunk, codecs, shards)
    return f"{server.url}/{name}", values


def job(cache, uri, values, boxes=GRID, device=CPU, **fields):
    """Checks the voxels, and returns the stats."""
    shape = [stop - start for start, stop in boxes[0]]
    fields |= {"dtype": "uint16", "drop_last": False, "disk_cache": cache}
    with pipeline_for(device, shape, 8, **fields) as pipeline:
        pipeline.push(damacy.Sample(uri, box) for box in boxes)
        assert np.array_equal(drain(device, pipeline), crops_of(values, boxes))
        return pipeline.stats()


def files_in(cache, pattern="*"):
    return sorted(path for path in cache.rglob(pattern) if path.is_file())


def size_of(cache):
    return sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in files_in(cache))


def test_second_job_reads_no_chunk_from_the_store(remote, tmp_path, cache):
    values = write(tmp_path / "a", camera((128, 256)), CHUNK, [LITTLE, ZSTD], (64, 256))
    uri, boxes = remote.upload(tmp_path / "a", "a"), [GRID[0], GRID[1], GRID[8], GRID[9]]
    first = job(cache, uri, values, boxes, storage_options=remote.options)
    second = job(cache, uri, values, boxes, storage_options=remote.options)
    assert (first.bytes_from_disk, second.bytes_from_storage) == (0, 0)
    assert second.bytes_from_disk == first.bytes_from_storage > 0


def test_only_right_bytes_are_kept_whatever_the_store_does(remote, tmp_path, cache):
    """Raw chunks, in which nothing else would notice."""
    values = write(tmp_path / "a", camera((256, 1024)), CHUNK, [LITTLE])
    uri, faults = remote.upload(tmp_path / "a", "a"), list(PASSING_FAULTS)

    def choose(request):
        is_chunk = request.method == "GET" and "/c/" in request.path
        is_first = sum(each[:2] == request[:2] for each in remote.proxy.requests) == 1
        return faults.pop() if is_chunk and is_first and faults else None

    remote.proxy.choose, remote.proxy.stall_s = choose, 0.6
    options = remote.options | {"stall_timeout_s": 0.5}
    job(cache, uri, values, GRID[:32], storage_options=options)
    assert not faults
    assert job(cache, uri, values, GRID[:32], storage_options=options).bytes_from_storage == 0


@pytest.mark.parametrize("memory", [{}, {"host_cache_bytes": MiB}], ids=str)
@pytest.mark.parametrize("shards", [None, SHAPE], ids=str)
@pytest.mark.parametrize(
    ("codecs", "chunk"),
    [([LITTLE], SHAPE), ([LITTLE, blosc(blocksize=1 << 16)], SHAPE), ([LITTLE, ZSTD], CHUNK)],
    ids=["raw", "blosc", "zstd"],
)
def test_other_crops_are_served_from_what_tiles_left(server, cache, codecs, chunk, shards, memory):
    uri, values = serve(server, codecs=codecs, chunk=chunk, shards=shards)
    rng = np.random.default_rng(0)
    job(cache, uri, values, random_boxes(rng, SHAPE, 6, (9, 1024)), **memory)
    job(cache, uri, values, [[(y, y + 64), (0, 1024)] for y in range(0, 1024, 64)], **memory)
    stats = job(cache, uri, values, random_boxes(rng, SHAPE, 24, (13, 300)), **memory)
    stored = sum(path.stat().st_size for path in files_in(server.folder))
    assert stats.bytes_from_storage == 0 < stats.bytes_from_disk
    assert size_of(cache) < 1.02 * stored + 16384  # so nothing is there twice


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_of_a_remote_archive_are_kept_by_its_version(server, cache, tmp_path, method):
    server.folder.mkdir()
    for version in 0, 1:
        values = write_in_place(tmp_path / "a", version, shards=None)
        with zipfile.ZipFile(server.folder / "a.zip", "w", method) as archive:
            for path in files_in(tmp_path / "a"):
                archive.write(path, path.relative_to(tmp_path / "a"))
        assert job(cache, f"{server.url}/a.zip", values, TILES).bytes_from_disk == 0
        assert job(cache, f"{server.url}/a.zip", values, TILES).bytes_from_storage == 0
    before = size_of(cache)
    job(cache, str(server.folder / "a.zip"), values, TILES)
    assert size_of(cache) == before


def test_every_device_reads_from_it(device, server, cache):
    uri, values = serve(server, codecs=[LITTLE, ZSTD])
    job(cache, uri, values, GRID[:8])
    assert job(cache, uri, values, GRID[:8], device).bytes_from_storage == 0


def test_warm_cache_gives_only_the_blocks_that_crops_need(server, cache):
    codecs = [LITTLE, blosc(blocksize=1 << 14)]
    uri, values = serve(server, codecs=codecs, chunk=(128, 1024), shards=None)
    boxes = random_boxes(np.random.default_rng(0), SHAPE, 3, (4, 1024))
    job(cache, uri, values, [[(y, y + 128), (0, 1024)] for y in range(0, 1024, 128)])
    with pipeline_for(CPU, (4, 1024), dtype="uint16", disk_cache=cache) as pipeline:
        for box in boxes:
            pipeline.stats_reset()
            pipeline.push([damacy.Sample(uri, box)])
            assert np.array_equal(drain(CPU, pipeline), crops_of(values, [box]))
        assert 0 < pipeline.stats().bytes_from_disk < (server.folder / "a/c/0/0").stat().st_size / 2


def test_only_the_ranges_that_were_read_are_kept(server, cache):
    uri, values = serve(server, chunk=SHAPE, shards=None)
    read = job(cache, uri, values, [[(100, 110), (0, 1024)]]).bytes_from_storage
    assert sum(path.stat().st_size for path in files_in(cache)) < 1.01 * read < 32 << 10


def test_gaps_that_the_store_sent_between_ranges_are_not_fetched_again(server, cache):
    values = write(server.folder / "a", camera((16, 16, 1024)), (8, 16, 1024), [LITTLE])
    uri, rest = f"{server.url}/a", [[(z, z + 7), (4, 16), (0, 1024)] for z in (0, 8)]
    read = job(cache, uri, values, [[(0, 16), (0, 4), (0, 1024)]]).bytes_from_storage
    assert job(cache, uri, values, rest).bytes_from_storage == 0
    assert sum(path.stat().st_size for path in files_in(cache)) < 1.01 * read


def test_files_that_are_named_by_a_path_are_not_copied(tmp_path, cache):
    values = write(tmp_path / "a", camera(SHAPE), CHUNK)
    assert job(cache, str(tmp_path / "a"), values).bytes_from_disk == 0
    assert not files_in(cache, "*.data")


@pytest.mark.parametrize(
    ("writer", "versions"),
    [(write_in_place, "etag"), (write_in_place, "none"), (write_moved, "one time")],
)
def test_rewritten_object_is_never_stale(server, cache, writer, versions):
    def alter(request, reply):
        if versions != "etag":
            reply.headers.pop("etag", None)
        if versions == "none":
            reply.headers.pop("last-modified", None)

    server.alter = alter
    for version in 0, 1, 0:
        job(cache, f"{server.url}/a", writer(server.folder / "a", version), TILES)


def test_file_that_is_rewritten_within_the_second_of_its_etag_is_never_stale(server, cache):
    written = int(time.time()) + 600  # so that its second does not end during the test

    def as_nginx(request, reply):
        reply.headers["etag"] = f'"{written:x}-80"'
        reply.headers["last-modified"] = formatdate(written, usegmt=True)

    server.alter = as_nginx
    for shards in None, (32, 32):
        for version in 0, 1:
            values = write_in_place(server.folder / str(bool(shards)), version, shards)
            job(cache, f"{server.url}/{bool(shards)}", values, TILES)


def test_listing_of_an_earlier_round_does_not_vouch_for_cached_chunks(open_store, tmp_path, cache):
    place = open_store("s3-obstore")
    options = {"storage_options": place.options, "dtype": "uint16", "disk_cache": cache}
    old = write_in_place(tmp_path / "a", 0, shards=None)
    uri = place.upload(tmp_path / "a", "a")
    job(cache, uri, old, TILES, storage_options=place.options)
    with pipeline_for(CPU, TILE, 8, **options) as pipeline:
        place.proxy.requests.clear()
        assert gives(CPU, pipeline, uri, old, TILES[::2])
        assert any("list-type" in request.path for request in place.proxy.requests)
        new = write_in_place(tmp_path / "a", 1, shards=None)
        place.upload(tmp_path / "a", "a")
        assert gives(CPU, pipeline, uri, new, TILES[1::2])


def test_same_uri_and_etag_on_another_endpoint_is_another_object(tmp_path, cache):
    def alter(request, reply):
        reply.headers["etag"] = '"1"'

    for version in 0, 1:
        values = write_in_place(tmp_path / f"{version}/bucket/a", version)
        with RangeServer(tmp_path / str(version), alter) as server:
            keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "nixl": False}
            options = {"endpoint_url": server.url, **keys}
            job(cache, "s3://bucket/a", values, TILES, storage_options=options)


def flip_bytes(path, rng):
    content = np.fromfile(path, np.uint8)
    content[rng.integers(len(content), size=5)] ^= rng.integers(1, 256, 5, np.uint8)
    content.tofile(path)


DAMAGES = {
    "flipped": flip_bytes,
    "cut": lambda path, rng: os.truncate(path, rng.integers(path.stat().st_size)),
    "zeroed": lambda path, rng: path.write_bytes(bytes(path.stat().st_size)),
    "noise": lambda path, rng: path.write_bytes(rng.bytes(path.stat().st_size)),
    "removed": lambda path, rng: path.unlink(),
    "rolled": lambda path, rng: np.roll(np.fromfile(path, np.uint8), 16384 + 32).tofile(path),
}


@pytest.mark.parametrize("pattern", ["*.data", "*.index", "lock"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_cache_gives_right_voxels_and_heals(server, cache, damage, pattern):
    uri, values = serve(server)
    job(cache, uri, values)
    rng = np.random.default_rng(0)
    for path in files_in(cache, pattern):
        DAMAGES[damage](path, rng)
    job(cache, uri, values, random_boxes(rng, SHAPE, 16, (30, 128)))
    for _ in range(2):  # the first may only fill the gaps around a damaged record
        job(cache, uri, values)
    assert job(cache, uri, values).bytes_from_storage == 0


def test_damage_in_a_read_of_several_blocks_costs_none_of_them(server, cache):
    uri, values = serve(server, codecs=[LITTLE, blosc(blocksize=1 << 14)], chunk=SHAPE, shards=None)
    rng = np.random.default_rng(0)
    job(cache, uri, values, [[(y, y + 256), (0, 1024)] for y in range(0, 1024, 256)])
    for _ in range(3):
        flip_bytes(*files_in(cache, "*.data"), rng)
        job(cache, uri, values, random_boxes(rng, SHAPE, 8, (200, 1024)))


def test_chunk_that_was_damaged_on_its_way_does_not_stay(server, cache):
    uri, values = serve(server, codecs=[LITTLE, ZSTD], shards=None)
    server.alter = lambda request, reply: (
        reply._replace(body=bytes(len(reply.body))) if request.path.endswith("c/0/0") else None
    )
    with pytest.raises(damacy.DecodeError):
        job(cache, uri, values)
    server.alter = lambda request, reply: None
    job(cache, uri, values)
    assert job(cache, uri, values).bytes_from_storage == 0


def test_reply_that_was_damaged_on_its_way_fails_one_job_only(server, cache):
    uri, values = serve(server, codecs=[LITTLE, ZSTD])
    server.alter = damage_one_long_reply(50_000)
    with pytest.raises(damacy.DecodeError):
        job(cache, uri, values, GRID[:8])
    job(cache, uri, values, GRID[:8])
    assert job(cache, uri, values, GRID[:8]).bytes_from_storage == 0


def test_data_set_that_is_too_large_keeps_the_part_that_fits(server, cache):
    uri, values = serve(server)
    size = 3 * MiB // 4
    for number in range(3):
        stats = job(cache, uri, values, GRID, disk_cache_bytes=size)
        assert size_of(cache) <= size
        assert stats.bytes_from_disk > 0.6 * size or not number


def test_new_data_set_displaces_an_old_one(server, cache):
    for seed in range(3):
        uri, values = serve(server, str(seed), seed)
        job(cache, uri, values, disk_cache_bytes=3 * MiB)
        assert job(cache, uri, values, disk_cache_bytes=3 * MiB).bytes_from_storage == 0
        assert size_of(cache) <= 3 * MiB


@pytest.mark.parametrize("is_warm", [False, True], ids=["it wrote them", "it read them"])
def test_new_job_displaces_nothing_that_a_running_job_uses(server, cache, is_warm):
    (uri, values), other = serve(server), serve(server, "other", 1)
    settings = {"dtype": "uint16", "disk_cache": cache, "disk_cache_bytes": 3 * MiB}
    if is_warm:
        job(cache, uri, values, disk_cache_bytes=3 * MiB)
    with pipeline_for(CPU, CHUNK, 8, **settings) as running:
        assert gives(CPU, running, uri, values, GRID)
        eventually(
            lambda: not running._reader._engine._parts.store._chain._tiers[0]._writer._waiting
        )
        time.sleep(0.02)  # a tick of the files' clock
        job(cache, *other, disk_cache_bytes=3 * MiB)
        running.stats_reset()
        assert gives(CPU, running, uri, values, GRID)
        assert running.stats().bytes_from_storage == 0


def test_job_that_misses_for_long_displaces_what_an_idle_job_has_used(server, cache, monkeypatch):
    monkeypatch.setattr(space, "_MISSED_SIZES", 1)
    (old, old_values), (new, values) = serve(server, "old"), serve(server, "new", 1)
    settings = {"dtype": "uint16", "disk_cache": cache, "disk_cache_bytes": MiB}
    with pipeline_for(CPU, CHUNK, 8, **settings) as idle:
        assert gives(CPU, idle, old, old_values, GRID)
        with pipeline_for(CPU, CHUNK, 8, **settings) as busy:
            for _ in range(32):
                assert gives(CPU, busy, new, values, GRID[:32])
                time.sleep(0.01)  # a tick of the files' clock
        assert job(cache, new, values, GRID[:32], disk_cache_bytes=MiB).bytes_from_storage == 0


def test_job_that_moves_on_to_other_data_makes_room_in_the_end(server, cache, monkeypatch):
    monkeypatch.setattr(space, "_MISSED_SIZES", 1)
    (old, _), (new, values) = serve(server, "old"), serve(server, "new", 1)
    settings = {"dtype": "uint16", "disk_cache": cache, "disk_cache_bytes": MiB}
    with pipeline_for(CPU, CHUNK, 8, **settings) as pipeline:
        for uri, boxes in [(old, GRID)] + [(new, GRID[:32])] * 32:
            pipeline.push(damacy.Sample(uri, box) for box in boxes)
            drain(CPU, pipeline)
            time.sleep(0.01)  # a tick of the files' clock
    assert job(cache, new, values, GRID[:32], disk_cache_bytes=MiB).bytes_from_storage == 0


def test_smaller_size_shrinks_the_cache(server, cache):
    uri, values = serve(server)
    job(cache, uri, values, disk_cache_bytes=4 * MiB)
    job(cache, uri, values, GRID[:1], disk_cache_bytes=MiB)
    assert MiB // 2 < size_of(cache) <= MiB


def test_number_of_ranges_is_bounded(server, cache, monkeypatch):
    monkeypatch.setattr(space, "MAX_RECORDS", 64)
    job(cache, *serve(server))
    assert 32 < sum(path.stat().st_size for path in files_in(cache, "*.index")) // 40 <= 64


READER = """
import sys, damacy, numpy as np
uri, cache, expected, size, seed, n = sys.argv[1:]
values, crops = np.load(expected), damacy.RandomCrops(uri, (50, 128), int(n), seed=int(seed))
settings = {"disk_cache": cache, "disk_cache_bytes": int(size), "device": "cpu", "output": "numpy"}
for batch in damacy.Loader(crops, 4, fields={"image": damacy.Field(dtype="u16")}, **settings):
    for crop, (y, x) in zip(batch["image"], batch.origin):
        assert np.array_equal(crop, values[y : y + 50, x : x + 128])
    print(flush=True)
"""


def test_ranks_share_the_cache_while_one_is_killed_and_it_is_cleared(server, cache, tmp_path):
    uri, values = serve(server)
    np.save(expected := tmp_path / "values.npy", values)

    def start(seed, n):
        command = [sys.executable, "-c", READER, uri, cache, expected, str(3 * MiB), str(seed), n]
        return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE)

    with start(0, "1000000") as killed, start(1, "300") as survivor:
        for rank in killed, survivor:
            rank.stdout.readline()
        assert call_damacy("cache", cache, "--clear").returncode == 0
        for _ in range(5):
            killed.stdout.readline()
        killed.send_signal(signal.SIGKILL)
        survivor.communicate()
    assert survivor.returncode == 0
    job(cache, uri, values, disk_cache_bytes=3 * MiB)
    assert job(cache, uri, values, disk_cache_bytes=3 * MiB).bytes_from_storage == 0
    assert size_of(cache) <= 3 * MiB


def test_job_finds_what_another_process_left(server, cache, tmp_path):
    uri, values = serve(server)
    np.save(expected := tmp_path / "values.npy", values)
    assert run_script(READER, uri, cache, expected, 3 * MiB, 0, 200).returncode == 0
    assert job(cache, uri, values).bytes_from_disk > MiB // 2


def test_kept_result_comes_back_unless_it_is_damaged(cache):
    results, key = KeptResults(str(cache), MiB), "ab" * 32
    assert results.get(key) is None
    results.put(key, b"result")
    assert (results.get(key), results.get(key[:-1] + "0")) == (b"result", None)
    flip_bytes(*files_in(cache, "*.data"), np.random.default_rng(0))
    assert results.get(key) is None
    results.put(key, b"again")
    results.put("cd" * 32, bytes(MiB))
    assert (results.get(key), results.get("cd" * 32)) == (b"again", None)


def test_job_finds_what_another_adds_while_both_run(server, cache):
    uri, values = serve(server)
    with pipeline_for(CPU, CHUNK, 8, dtype="uint16", disk_cache=cache) as running:
        job(cache, uri, values)
        running.push(damacy.Sample(uri, box) for box in GRID)
        assert np.array_equal(drain(CPU, running), crops_of(values, GRID))
        assert running.stats().bytes_from_storage == 0


def test_folder_that_is_removed_during_a_job_is_made_again(server, cache):
    uri, values = serve(server)
    job(cache, uri, values)
    with pipeline_for(CPU, CHUNK, 8, dtype="uint16", disk_cache=cache) as running:
        for _ in range(2):
            running.push(damacy.Sample(uri, box) for box in GRID)
            assert np.array_equal(drain(CPU, running), crops_of(values, GRID))
            shutil.rmtree(cache, ignore_errors=True)
    job(cache, uri, values)
    assert job(cache, uri, values).bytes_from_storage == 0


def test_frozen_writer_only_costs_the_writes(server, cache, caplog, monkeypatch):
    monkeypatch.setattr(disk_folder, "_LOCK_WAIT_S", 0.01)
    (folder := disk_folder.CacheFolder(str(cache))).create()
    with folder.locked(), caplog.at_level(logging.WARNING, "damacy"):
        job(cache, *serve(server))
    (warning,) = caplog.messages
    assert "another process keeps" in warning


@pytest.mark.parametrize("free", ["1k", "600k"])
def test_full_disk_gives_right_voxels_and_one_warning(server, tmp_path, free):
    uri, values = serve(server)
    np.save(expected := tmp_path / "values.npy", values)
    (small := tmp_path / "small").mkdir()
    mounted = f'mount -t tmpfs -o size={free} none "$0" && head -c 4096 /dev/zero >"$0/a" && "$@"'
    unshared = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, small]
    if subprocess.run([*unshared, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    reader = [sys.executable, "-c", READER, uri, small, expected, str(8 * MiB), "0", "200"]
    result = subprocess.run([*unshared, *reader], env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("No space left on device") == 1


def test_files_are_private_and_name_no_server_or_key(server, cache):
    uri, values = serve(server)
    old = os.umask(0)
    try:
        job(cache, uri, values, storage_options={server.url: {"headers": {"x-key": "hunter2"}}})
    finally:
        os.umask(old)
    assert not any(path.stat().st_mode & 0o077 for path in [cache, *cache.rglob("*")])
    content = b"".join(path.read_bytes() for path in files_in(cache))
    assert b"hunter2" not in content
    assert b"127.0.0.1" not in content


def test_missing_library_is_a_typed_error(cache, monkeypatch):
    def crc32():
        raise BackendUnavailable("no C part")

    monkeypatch.setattr("damacy.plugins.disk.tier.crc32", crc32)
    with pytest.raises(damacy.InvalidArgument, match="no C part"):
        pipeline_for(CPU, CHUNK, disk_cache=cache)


def test_folder_that_cannot_be_used_is_refused(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(damacy.InvalidArgument, match=r"disk_cache .*file.* folder"):
        pipeline_for(CPU, CHUNK, disk_cache=file)
    Path(disk_folder.CacheFolder(str(tmp_path)).path).symlink_to(tmp_path)
    with pytest.raises(damacy.InvalidArgument, match="is a link"):
        pipeline_for(CPU, CHUNK, disk_cache=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"disk_cache": "s3://bucket/cache"}, "disk_cache must be the path of a folder"),
        ({"disk_cache": True}, "disk_cache must be the path of a folder"),
        ({"disk_cache": "a", "disk_cache_bytes": 500}, "disk_cache_bytes"),
        ({"disk_cache_bytes": MiB}, "needs disk_cache"),
    ],
)
def test_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        damacy.Config(samples_per_batch=1, sample_shape=CHUNK, **settings)


def test_command_shows_and_clears_only_the_cache(server, cache):
    job(cache, *serve(server))
    (other := cache / "notes.txt").write_text("mine")
    assert "2 MiB in 128 ranges" in call_damacy("cache", cache).stdout
    assert json.loads(call_damacy("cache", f"{cache}/", "--json").stdout)["ranges"] == 128
    assert "Removed 2 MiB" in call_damacy("cache", cache, "--clear").stdout
    assert "holds no chunks" in call_damacy("cache", cache).stdout
    assert [path.name for path in files_in(cache)] == ["lock", other.name]
    assert "is no folder" in error_of(call_damacy("cache", cache / "absent"))
