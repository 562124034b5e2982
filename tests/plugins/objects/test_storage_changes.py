"""Objects and files that change during a run, on each route."""

import time
from email.utils import formatdate

import numpy as np
import pytest
from changing import CORNER, TILE, TILES, gives, keep_times, read, write_blocks, write_moved
from format_helpers import LITTLE
from loopback_http import RangeServer
from pipeline_helpers import CPU, GPU, MiB, pipeline_for, write

import damacy
from damacy.agent import Agent, Settings
from damacy.plugins import select_backend
from damacy.plugins.objects.bucket import Bucket
from damacy.plugins.objects.hedging import Hedging


def tiles_pipeline(device=CPU, **fields):
    return pipeline_for(device, TILE, 16, dtype="uint16", drop_last=False, **fields)


def test_overwritten_shard_is_not_read_with_the_old_index(place, tmp_path, monkeypatch):
    monkeypatch.setattr(Hedging, "spend", lambda *_: False)  # on a busy machine, a hedge would win
    old, device = write_moved(tmp_path / "0", 0), GPU if place.gds else CPU
    write_moved(tmp_path / "1", 1)

    def upload(version):
        uri = place.upload(tmp_path / version, "array")
        keep_times(tmp_path)
        return uri

    uri = upload("0")
    with tiles_pipeline(device, storage_options=place.options, enable_gds=place.gds) as pipeline:
        assert gives(device, pipeline, uri, old)
        (mover,) = pipeline.stats().bytes_by_backend
        assert mover.startswith(place.mover)
        upload("1")
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            read(device, pipeline, uri, TILES[1:])


@pytest.mark.parametrize("kind", ["s3-nixl", "azure"])
def test_one_lookup_vouches_for_all_of_nixls_reads_of_an_object(open_store, kind):
    place = open_store(kind)
    with place.agent() as agent:
        blob = agent.stat(place.put("blob", np.random.default_rng(0).bytes(4000)))
        region, _ = place.destination(agent, 2000)
        place.proxy.requests.clear()
        agent.gather([blob], [(0, 200 * n, 100, 100 * n) for n in range(20)], region).wait()
    *gets, last = [request.method for request in place.proxy.requests]
    assert (set(gets), last) == ({"GET"}, "HEAD")


@pytest.mark.parametrize("kind", ["s3-nixl", "azure"])
def test_many_objects_are_confirmed_by_a_listing(open_store, kind):
    place = open_store(kind)
    rng = np.random.default_rng(0)
    uris = [place.put(f"c/{n}", rng.bytes(50)) for n in range(70)]
    with place.agent() as agent:
        blobs, (region, _) = agent.backend(uris[0]).stat(uris), place.destination(agent, 3500)
        place.put("c/33", rng.bytes(50))
        place.proxy.requests.clear()
        transfer = agent.gather(blobs, [(n, 0, 50, 50 * n) for n in range(70)], region)
        assert list(transfer.failures()) == [33]
    assert sum(request.method == "HEAD" for request in place.proxy.requests) == 1


def web_server(folder, last_modified):
    """It gives no ETag."""

    def alter(request, reply):
        headers = {k: v for k, v in reply.headers.items() if k not in ("etag", "last-modified")}
        if (written := last_modified()) is not None:
            headers["last-modified"] = formatdate(written, usegmt=True)
        return reply._replace(headers=headers)

    return RangeServer(folder, alter)


@pytest.mark.parametrize("cache", [{}, {"host_cache_bytes": MiB}], ids=str)
@pytest.mark.parametrize("times", ["different", "same second", "none"])
def test_change_is_noticed_on_a_server_without_etags(tmp_path, times, cache):
    soon = time.time() + 60
    stamps = {"different": [1000, 2000], "same second": [soon, soon], "none": [None, None]}[times]
    old = write_moved(tmp_path / "a", 0)
    with web_server(tmp_path, lambda: stamps[0]) as server, tiles_pipeline(**cache) as pipeline:
        assert gives(CPU, pipeline, f"{server.url}/a", old, TILES[1:5])
        write_moved(tmp_path / "a", 1)
        stamps.pop(0)
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            read(CPU, pipeline, f"{server.url}/a", TILES[1:])


def test_cached_chunk_of_a_weak_version_gets_no_block_table_of_another(tmp_path):
    old, stripes = (
        write_blocks(tmp_path / "a", 0),
        [[(y, y + 128), (0, 1024)] for y in (0, 128, 256, 384)],
    )
    options = {"dtype": "uint16", "drop_last": False, "host_cache_bytes": 4 * MiB}
    with (
        web_server(tmp_path, lambda: None) as server,
        pipeline_for(CPU, (128, 1024), 4, **options) as pipeline,
    ):
        assert gives(CPU, pipeline, f"{server.url}/a", old, stripes)  # whole, so with no table
        new = write_blocks(tmp_path / "a", 1)
        assert gives(CPU, pipeline, f"{server.url}/a", new, stripes[:1])


def test_mirrors_that_differ_in_their_times_give_no_alarm(tmp_path):
    values, stamps = write_moved(tmp_path / "a", 0), iter(range(1000, 9000))
    with (
        web_server(tmp_path, stamps.__next__) as server,
        tiles_pipeline(host_cache_bytes=MiB) as pipeline,
    ):
        assert gives(CPU, pipeline, f"{server.url}/a", values, TILES * 4)


def test_block_table_that_was_damaged_on_its_way_is_read_again(tmp_path):
    values = write_blocks(tmp_path / "a", 0)
    harmed = []

    def alter(request, reply):
        if "range" in request.headers and request.path.endswith("c/0/0") and not harmed:
            harmed.append(body := bytearray(reply.body))
            body[16] += 1  # where the first block starts
            return reply._replace(body=bytes(body))
        return None

    with RangeServer(tmp_path, alter) as server:
        samples = [damacy.Sample(f"{server.url}/a", CORNER[0])]
        fields = {"image": damacy.Field(dtype="uint16")}
        with damacy.Loader(samples, 1, fields=fields, device="cpu", output="numpy") as loader:
            with pytest.raises(damacy.DecodeError):
                list(loader)
            (crop,) = [np.array(batch["image"][0]) for batch in loader]
    assert np.array_equal(crop, values[:4, :64])


@pytest.mark.parametrize("cut", [slice(5), slice(0), slice(None, 4, -1)], ids=str)
def test_listing_that_is_cut_short_makes_no_chunk_absent(open_store, tmp_path, monkeypatch, cut):
    place, listing = open_store("s3-obstore"), Bucket.listing

    def cut_short(self, *arguments):
        return dict(list(listing(self, *arguments)[0].items())[cut]), True

    monkeypatch.setattr(Bucket, "listing", cut_short)
    values = write(tmp_path / "a", np.ones((32, 32), "uint16"), TILE, [LITTLE])
    with tiles_pipeline(storage_options=place.options) as pipeline:
        assert gives(CPU, pipeline, place.upload(tmp_path / "a", "a"), values)


def test_listing_from_before_a_change_fails_only_one_pass(open_store, tmp_path):
    place, samples = open_store("s3-obstore"), []

    def upload(value):
        write(tmp_path / "a", np.full((64, 32), value, "uint16"), TILE, [LITTLE])
        return place.upload(tmp_path / "a", "a")

    def column(x):
        samples[:] = [damacy.Sample(uri, [(0, 64), (x, x + 8)])]
        return {value for batch in loader for value in batch["image"].flat}

    uri, options = upload(1), {"storage_options": place.options}
    samples.append(damacy.Sample(uri, [(0, 64), (0, 8)]))
    with damacy.Loader(samples, 1, device="cpu", output="numpy", **options) as loader:
        assert column(0) == {1}
        upload(2)
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            column(8)
        assert column(16) == column(24) == {2}


def test_slow_transfer_does_not_time_out_while_it_moves(tmp_path):
    (tmp_path / "blob").write_bytes(bytes(range(200)))
    settings, buffer = Settings(timeout_s=2, storage_options={"max_requests": 1}), bytearray(25)
    with (
        RangeServer(tmp_path, lambda request, reply: time.sleep(0.1)) as server,
        Agent(select_backend, settings) as agent,
    ):
        region, uri = agent.register(buffer), f"{server.url}/blob"
        blob = agent.stat(uri)
        first = agent.gather([blob], [(0, 8 * n, 1, n) for n in range(24)], region)
        agent.gather([blob], [(0, 192, 1, 24)], region).wait()  # queued behind it
        first.wait()
    assert list(buffer) == list(range(0, 200, 8))


def test_errors_use_up_no_buffer_for_block_tables(tmp_path):
    write_blocks(tmp_path / "a", 0)
    with RangeServer(tmp_path) as server:
        samples = [damacy.Sample(f"{server.url}/a", CORNER[0])]
        options = {"storage_options": {"nixl": True}, "pop_timeout_s": 60}
        with damacy.Loader(samples, 1, device="cpu", **options) as loader:
            for _ in range(6):
                with pytest.raises(damacy.InvalidArgument, match="nixl=True"):
                    list(loader)
