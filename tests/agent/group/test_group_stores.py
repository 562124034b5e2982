"""A node's cache and its peers, in front of real object stores that fail now and then."""

import random

import numpy as np
import pytest
from format_helpers import LITTLE
from loopback_http import PASSING_FAULTS, FaultProxy
from pipeline_helpers import blosc, random_boxes, volume, write
from ranks import logged, on_all, read
from stores import Objects, azure_store, azurite, connection_string

import damacy

CROP = 20, 100
NODES = [{"NODE": node} for node in "aab"]


@pytest.fixture(params=["s3", "azure"])
def place(request, tmp_path):
    def proxy_for(port, writer):
        return FaultProxy(port, lambda path: bytes(writer.get(path.split("/data/")[1]).bytes()))

    if request.param == "azure":
        (tmp_path / "azure").mkdir()
        with azurite(tmp_path / "azure") as port:
            writer = azure_store(port, "data")
            with proxy_for(port, writer) as proxy:
                options = {"connection_string": connection_string(proxy.url)}
                yield Objects("az://data", writer, proxy, "", options)
        return
    server = request.getfixturevalue("s3_server")
    with proxy_for(server.port, writer := server.store("data")) as proxy:
        keys = {"access_key_id": server.access_key, "secret_access_key": server.secret_key}
        yield Objects("s3://data", writer, proxy, "", {"endpoint_url": proxy.url, **keys})


def test_tiers_keep_only_right_bytes_whatever_the_store_does(form, place, tmp_path):
    codecs = [LITTLE, blosc(blocksize=4096)]
    values = write(tmp_path / "a", volume((512, 768)), (128, 128), codecs, shards=(256, 256))
    passing, lasting = (place.upload(tmp_path / "a", name) for name in ("passing", "lasting"))
    config = {"storage_options": place.options | {"stall_timeout_s": 0.5}}
    ranks = form(3, variables=NODES, shape=CROP, data=place.root, config=config)
    boxes = random_boxes(np.random.default_rng(0), values.shape, 64, CROP)

    chance, place.proxy.stall_s = random.Random(0), 0.6
    place.proxy.choose = lambda _: chance.choice(PASSING_FAULTS) if chance.random() < 0.1 else None
    on_all(ranks, read, passing, values, boxes)
    assert place.proxy.injected
    place.proxy.choose = lambda _: None
    for stats in on_all(ranks, read, passing, values, boxes):
        assert min(stats.bytes_from_cache, stats.bytes_from_peers) > stats.bytes_from_storage == 0
    assert not any(on_all(ranks, logged))

    # One rank meets an error that lasts, and leaves no trace of it in either node's cache.
    def refuse_chunks(request):
        wants_index = request.headers.get("range", "bytes=-").startswith("bytes=-")
        return "403" if "/c/1/1" in request.path and not wants_index else None

    place.proxy.choose = refuse_chunks
    with pytest.raises(damacy.StorageError, match="c/1/1"):
        ranks[0](read, lasting, values, boxes)
    place.proxy.choose = lambda _: None
    on_all(ranks[1:], read, lasting, values, boxes)
    assert ranks[1](read, lasting, values, boxes).bytes_from_storage == 0
