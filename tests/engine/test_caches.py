"""Caches change where bytes come from, and never what is delivered."""

import shutil

import numpy as np
import pytest
from format_helpers import CRC32C, GZIP, LITTLE, ZSTD, assert_same_bits, codec
from pipeline_helpers import (
    CPU,
    MiB,
    blosc,
    camera,
    crops_of,
    drain,
    pipeline_for,
    random_boxes,
    write,
)

import damacy

CHAINS = {
    "raw": [LITTLE],
    "zstd": [codec("bytes", endian="big"), ZSTD, CRC32C],
    "blosc": [LITTLE, blosc(shuffle="bitshuffle", blocksize=8192)],
    "gzip": [LITTLE, GZIP],
    "host": [LITTLE, blosc("blosclz")],
}
CACHES = ["host_cache", "gpu_cache"]


def check_epoch(device, pipeline, root, values, boxes):
    pipeline.stats_reset()
    pipeline.push(damacy.Sample(root, box) for box in boxes)
    assert_same_bits(drain(device, pipeline), crops_of(values, boxes))
    return pipeline.stats()


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("name", CHAINS)
def test_later_epoch_needs_no_storage(device, tmp_path, name, cache):
    root = tmp_path / "array"
    values = write(
        root, camera((24, 100, 128)), (12, 64, 64), CHAINS[name], (24, 128, 64), np.s_[:, :, 64:]
    )
    corners = [[(z, z + 3), (60, 69), (55, 72)] for z in (0, 20)]
    boxes = random_boxes(np.random.default_rng(1), values.shape, 12, (3, 9, 17))
    settings = {f"{cache}_bytes": MiB, "dtype": "u16", "gpu_deflate": name == "gzip"}
    with pipeline_for(device, (3, 9, 17), 2, **settings) as pipeline:
        assert check_epoch(device, pipeline, root, values, corners).io.input_bytes > 0
        if cache == "gpu_cache" or name != "blosc":  # else the block tables are still to be read
            shutil.rmtree(root)
        stats = check_epoch(device, pipeline, root, values, boxes)
    assert stats.io.input_bytes == 0
    assert (getattr(stats, f"{cache}_hits") > 0, getattr(stats, f"{cache}_misses")) == (True, 4)


@pytest.mark.parametrize("caches", [["host_cache"], ["gpu_cache"], CACHES], ids="+".join)
@pytest.mark.parametrize("name", CHAINS)
def test_cache_holds_part_of_the_data(device, tmp_path, name, caches):
    values = write(tmp_path, camera((40, 128, 128)), (10, 64, 64), CHAINS[name], (20, 128, 128))
    boxes = random_boxes(np.random.default_rng(2), values.shape, 40, (6, 50, 33))
    settings = {f"{cache}_bytes": 300_000 for cache in caches} | {"gpu_deflate": name == "gzip"}
    with pipeline_for(device, (6, 50, 33), 4, dtype="u16", **settings) as pipeline:
        for _ in range(2):
            stats = check_epoch(device, pipeline, tmp_path, values, boxes)
    assert stats.io.input_bytes > 0
    assert all(getattr(stats, f"{cache}_hits") > 0 for cache in caches)


@pytest.mark.parametrize("cache", CACHES)
def test_hits_follow_the_share_of_the_data(tmp_path, cache):
    values = write(tmp_path, camera((90, 4096)), (1, 4096), [LITTLE])
    rng = np.random.default_rng(3)
    with pipeline_for(CPU, (1, 4096), 5, dtype="u16", **{f"{cache}_bytes": 30 * 8192}) as pipeline:
        for _ in range(3):
            boxes = [[(row, row + 1), (0, 4096)] for row in rng.permutation(90).tolist()]
            stats = check_epoch(CPU, pipeline, tmp_path, values, boxes)
    assert getattr(stats, f"{cache}_hits") == 2 * 30


def test_gpu_cache_is_part_of_the_budget(device):
    with pipeline_for(device, (8, 8), gpu_cache_bytes=20 * MiB) as pipeline:
        assert 20 * MiB < pipeline.stats().gpu_bytes_committed <= 32 * MiB
    with pytest.raises(damacy.BudgetExceeded, match="gpu_cache_bytes"):
        pipeline_for(device, (8, 8), gpu_cache_bytes=32 * MiB)
