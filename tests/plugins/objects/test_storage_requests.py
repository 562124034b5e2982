"""How many requests are made, by whom, and how many at once."""

import os
import runpy
import threading
import time
from contextlib import nullcontext

import numpy as np
import pytest
from benchmarks import s3_server as servers
from cli_support import shrunk
from format_helpers import LITTLE, assert_same_bits
from loopback_http import RangeServer
from pipeline_helpers import (
    CPU,
    blosc,
    check_crops,
    crops_of,
    drain,
    pipeline_for,
    random_boxes,
    volume,
    write,
)
from stores import program

import damacy
from damacy.agent import BackendUnavailable
from damacy.agent.nixl.library import NixlError
from damacy.cli.bench import workloads
from damacy.plugins.objects import bucket, nixl_route


@pytest.mark.usefixtures("obj_plugin")
@pytest.mark.parametrize("shards", [None, (128, 128)])
def test_obj_fills_batches_from_a_range_server(device, tmp_path, shards):
    """It needs no installed server, so it runs on any host with a GPU."""
    values = write(tmp_path / "bucket/array", volume((256, 256)), (32, 32), shards=shards)
    boxes = random_boxes(np.random.default_rng(0), values.shape, 64, (40, 50))
    with RangeServer(tmp_path) as server:
        keys = {"access_key_id": "unused", "secret_access_key": "unused"}
        options = keys | {"endpoint_url": server.url, "nixl": True}
        with pipeline_for(device, (40, 50), 8, dtype="u16", storage_options=options) as pipeline:
            pipeline.push(damacy.Sample("s3://bucket/array", box) for box in boxes)
            assert_same_bits(drain(device, pipeline), crops_of(values, boxes))
            moved = pipeline.stats().bytes_by_backend
    assert moved["OBJ"] > 0.8 * sum(moved.values())
    assert any(request.by_nixl for request in server.requests)


def test_one_batch_mixes_stores_and_buckets(open_store, tmp_path):
    places = [open_store(kind) for kind in ("posix", "s3-nixl", "azure", "http", "gcs")]
    places += [open_store("s3-nixl", "second"), open_store("s3-obstore", "public")]
    arrays = {}
    for seed, place in enumerate(places):
        values = write(tmp_path / str(seed), volume(seed=seed), (16, 16))
        arrays[place.upload(tmp_path / str(seed), "array")] = values
    options = {place.url: place.options for place in places[1:] if place.options}
    with pipeline_for(CPU, (32, 48), len(places), dtype="u16", storage_options=options) as pipeline:
        pipeline.push(damacy.Sample(uri, [(0, 32), (0, 48)]) for uri in arrays)
        assert_same_bits(drain(CPU, pipeline), np.stack(list(arrays.values())))
        assert set(pipeline.stats().bytes_by_backend) == {"POSIX", "OBJ", "AZURE_BLOB", "obstore"}


def test_shard_takes_one_request_for_its_index_and_one_for_nearby_chunks(open_store, tmp_path):
    place = open_store("s3-obstore")
    codecs = LITTLE, blosc()
    values = write(tmp_path / "array", volume((64, 64)), (8, 8), codecs, shards=(64, 64))
    uri = place.upload(tmp_path / "array", "array")
    check_crops(CPU, uri, values, [[(3, 50), (3, 20)]], storage_options=place.options)
    assert [each.path.partition("array/")[2] for each in place.proxy.requests] == [
        "zarr.json",
        "c/0/0",
        "c/0/0",
    ]


@pytest.mark.parametrize("kind", ["s3-obstore", "azure"])
def test_sizes_come_from_listings(open_store, monkeypatch, kind):
    place = open_store(kind)
    sizes = {place.put(f"c/{i}/{j}", bytes(i + j)): i + j for i in range(3) for j in range(10)}
    uris = [*sizes, place.uri("c/2/0-absent")]

    def methods_for(agent):
        place.proxy.requests.clear()
        found = agent.backend(place.root).stat(uris)
        assert [each and each.size for each in found] == [*sizes.values(), None]
        return [request.method for request in place.proxy.requests]

    with place.agent() as agent:
        assert methods_for(agent) == ["GET"]
        assert methods_for(agent) == ["HEAD", "GET"]  # only absence is asked again
    with place.agent() as agent:
        place.proxy.choose = lambda request: "403" if "prefix=" in request.path else None
        assert methods_for(agent) == ["GET", *["HEAD"] * len(uris)]
        place.proxy.choose = lambda request: None
    # A listing that is cut off says nothing of what lies behind it.
    monkeypatch.setattr(bucket, "PAGE_KEYS", 12)
    with place.agent() as agent:
        assert methods_for(agent) == ["GET"] * 3


@pytest.mark.parametrize("kind", ["s3-nixl", "s3-obstore", "azure"])
def test_requests_in_flight_reach_the_limit_and_keep_to_it(open_store, kind):
    """60 is more than one AWS client has connections."""
    place, limit = open_store(kind), 60
    content = np.arange(2 * limit, dtype=np.uint16).tobytes()
    full, crowds = threading.Event(), []

    def hold(request):
        if len(place.proxy.requests) >= limit and not full.is_set():
            time.sleep(0.2)  # for any that should not come
            crowds.append(len(place.proxy.requests))
            full.set()
        full.wait(10)

    with place.agent(max_requests=limit, retries=0) as agent:  # and so no hedges
        blob, (region, read) = agent.stat(place.put("blob", content)), place.destination(agent, 240)
        agent.gather([blob], [(0, 2, 2, 0)], region).wait()  # on Azure, it reads the head too
        place.proxy.requests.clear()
        place.proxy.choose = hold
        agent.gather([blob], [(0, at, 2, at) for at in range(0, 240, 2)], region).wait()
    assert read().tobytes() == content
    assert crowds[0] == limit


def test_s3_works_where_obj_does_not_load(open_store, monkeypatch):
    def unloadable(*arguments):
        raise NixlError("NIXL_ERR_NOT_FOUND")

    monkeypatch.setattr(nixl_route, "NixlObjectClient", unloadable)
    place = open_store("s3-obstore")
    uri, buffer = place.put("blob", b"content"), bytearray(3)
    with place.agent(nixl=None) as agent:
        transfer = agent.read(uri, [(1, 3, 0)], agent.register(buffer))
        transfer.wait()
    assert (buffer, transfer.bytes_by_backend) == (b"ont", {"obstore": 3})
    with place.agent(nixl=True) as agent, pytest.raises(BackendUnavailable, match="OBJ plugin"):
        agent.read(uri, [(1, 3, 0)], agent.register(buffer))


def test_keys_are_not_confused_when_requests_take_turns_with_their_numbers(open_store):
    place = open_store("s3-nixl")
    with place.agent(max_requests=4) as agent:
        blobs = [agent.stat(place.put(str(i), bytes([i, 0]))) for i in range(8)]
        region, content = place.destination(agent, 64)
        order = np.random.default_rng(0).integers(8, size=32).tolist()
        transfer = agent.gather(blobs, [(i, 0, 2, 2 * at) for at, i in enumerate(order)], region)
        transfer.wait()
    assert content()[::2].tolist() == order
    assert transfer.bytes_by_backend == {"OBJ": 64}


@pytest.mark.parametrize("kind", ["s3-nixl", "azure"])
def test_stalled_requests_do_not_hold_up_the_rest(open_store, kind):
    place = open_store(kind)
    with place.agent(max_requests=2, stall_timeout_s=0.3) as agent:
        blob = agent.stat(place.put("blob", bytes(range(40))))
        region, content = place.destination(agent, 40)
        place.proxy.choose = lambda request: "stall" if request.by_nixl else None
        agent.gather([blob], [(0, at, 1, at) for at in range(40)], region).wait()
    assert content().tolist() == list(range(40))
    assert place.proxy.injected["stall"] == 2


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_benchmark_runs_and_checks_its_crops(s3_server, monkeypatch, capsys):
    """On a tiny workload, and on the server that is running anyway."""
    small = shrunk(workloads.WorkloadName.TILES_ZSTD)
    monkeypatch.setattr(workloads, "workload_of", lambda name, size: small)
    monkeypatch.setattr(servers, "seaweedfs", lambda weed, folder: nullcontext(s3_server))
    monkeypatch.setenv("PATH", os.path.dirname(program("weed", "conda/bin")), prepend=os.pathsep)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    arguments = "--device=cpu", "--seconds=0.1", "--latency-ms=1", "-l", "damacy"
    monkeypatch.setattr("sys.argv", ["s3", *arguments])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("benchmarks.s3", run_name="__main__")
    assert not ended.value.code
    assert "Bytes of damacy by backend" in capsys.readouterr().out
