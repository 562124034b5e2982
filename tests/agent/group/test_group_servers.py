"""One URI with one ETag is another object on another server."""

import base64
import json
import zipfile

import numpy as np
import pytest
from changing import TILE, TILES, write_in_place
from loopback_http import RangeServer
from ranks import here, join, logged, read

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy", "nixl": False}
NAMES = ["a", "a.zip", "a.json"]


def publish(bucket, version):
    """Each of NAMES has the same size in all versions."""
    values = write_in_place(bucket / "a", version, shards=None)
    paths = sorted(path for path in (bucket / "a").rglob("*") if path.is_file())
    files = {str(path.relative_to(bucket / "a")): path.read_bytes() for path in paths}
    with zipfile.ZipFile(bucket / "a.zip", "w") as archive:
        for key, content in files.items():
            archive.writestr(key, content)
    inline = {key: f"base64:{base64.b64encode(each).decode()}" for key, each in files.items()}
    (bucket / "a.json").write_text(json.dumps(inline))
    return values


@pytest.fixture
def sources(tmp_path):
    """The config that leads to each of two servers, and the values there."""

    def alter(request, reply):
        reply.headers["etag"] = '"1"'

    values = [publish(tmp_path / f"{version}/bucket", version) for version in (0, 1)]
    assert not np.array_equal(*values)
    with RangeServer(tmp_path / "0", alter) as first, RangeServer(tmp_path / "1", alter) as second:
        configs = [{"storage_options": KEYS | {"endpoint_url": s.url}} for s in (first, second)]
        yield list(zip(configs, values, strict=True))


@pytest.mark.parametrize("nodes", ["aa", "ab"], ids=["one node", "two nodes"])
def test_ranks_with_different_endpoints_get_their_own_voxels(form, sources, nodes):
    each, variables = [{"config": c} for c, _ in sources], [{"NODE": node} for node in nodes]
    ranks = form(2, each, variables, shape=TILE)
    for name in NAMES * 2:
        for rank, (_, values) in zip(ranks, sources, strict=True):
            rank(read, f"s3://bucket/{name}", values, TILES)
    assert ("is not the same file" in ranks[0](logged)) == (nodes == "ab")


def read_with_a_pipeline_each(name, uri, sources):
    here.pipelines = []
    for config, values in sources:
        join(name, 0, 1, config=config, shape=TILE)
        here.pipelines.append(here.pipeline)
        read(uri, values, TILES)
    return read(uri, values, TILES)


@pytest.mark.parametrize("stored_as", NAMES)
def test_pipelines_with_different_endpoints_get_their_own_voxels(
    start_rank, name, sources, stored_as
):
    stats = start_rank()(read_with_a_pipeline_each, name, f"s3://bucket/{stored_as}", sources)
    assert stats.host_cache_hits == len(TILES)
