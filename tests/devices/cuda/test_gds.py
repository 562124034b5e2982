"""Chunks that go straight to the GPU give the same voxels, and the same errors."""

import dataclasses
import os

import numcodecs
import numpy as np
import pytest
from format_helpers import CRC32C, GZIP, LITTLE, ZSTD, assert_same_bits, codec
from pipeline_helpers import (
    CPU,
    EMULATED,
    GPU,
    MiB,
    blosc,
    camera,
    check_crops,
    crops_of,
    drain,
    pipeline_for,
    random_boxes,
    read_whole,
    write,
)

import damacy
from damacy.agent import MemoryKind
from damacy.plugins.files.posix import Posix

DIRECT = {
    "raw": [LITTLE],
    "zstd": [LITTLE, codec("zstd", level=1, checksum=True)],
    "blosc-zstd": [LITTLE, blosc(shuffle="bitshuffle", blocksize=8192)],
    "blosc-lz4": [LITTLE, blosc("lz4")],
    "blosc-stored": [LITTLE, blosc(clevel=0)],
    "gzip": [LITTLE, GZIP],
    "blosc-zlib": [LITTLE, blosc("zlib", blocksize=8192)],
}
THROUGH_THE_HOST = {"crc32c": [LITTLE, ZSTD, CRC32C], "twice": [LITTLE, ZSTD, ZSTD]}


class IntoEmulatedGpu(Posix):
    """The emulator's GPU memory is host memory, so NIXL's POSIX backend can stand in for GDS."""

    memory = frozenset(MemoryKind)

    def register(self, region):
        self.__dict__.setdefault("twins", {})[region] = dataclasses.replace(region, device=0)
        super().register(self.twins[region])

    def submit(self, blobs, ranges, region):
        (job,) = super().submit(blobs, ranges, self.twins[region])
        if region.kind is MemoryKind.HOST:
            return [job]
        for blob, offset, length, target in ranges.tolist():
            assert offset % 4096 == (region.address + target) % 4096 == 0
            assert length % 4096 == 0 or offset + length == blobs[blob].size
        return [job._replace(mover="GDS")]


@pytest.fixture(params=[EMULATED, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
def gpu(request, monkeypatch):
    if request.param is EMULATED:
        request.getfixturevalue("emulator")
        monkeypatch.setattr("damacy.engine.parts.select_backend", lambda *_: IntoEmulatedGpu)
    else:
        request.getfixturevalue("udev_record")
    return request.param


@pytest.mark.parametrize("shards", [None, (40, 128, 128)], ids=["chunks", "shards"])
@pytest.mark.parametrize("name", DIRECT | THROUGH_THE_HOST)
def test_each_codec_gives_the_same_voxels_through_gds(gpu, tmp_path, name, shards):
    chain = (DIRECT | THROUGH_THE_HOST)[name]
    values = write(tmp_path, camera((50, 130, 150)), (20, 64, 64), chain, shards)
    boxes = random_boxes(np.random.default_rng(1), values.shape, 12, (21, 70, 33))
    decoder = "damacy" if shards else "nvcomp"  # for which the host checks every frame
    with pipeline_for(
        gpu, (21, 70, 33), 2, dtype="u16", enable_gds=True, zstd_decoder=decoder, gpu_deflate=True
    ) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, box) for box in boxes)
        assert_same_bits(drain(gpu, pipeline), crops_of(values, boxes))
        stats = pipeline.stats()
    (mover,) = stats.bytes_by_backend
    assert mover.startswith("GDS" if name in DIRECT else "POSIX")
    assert (stats.chunks_host_decoded > 0) == (name == "twice")
    assert stats.gpu_bytes_committed <= 32 * MiB


def test_one_batch_mixes_every_byte_source(gpu, tmp_path):
    values = camera((8, 100, 100))
    for name, chain in (DIRECT | THROUGH_THE_HOST).items():
        write(tmp_path / name, values, (4, 64, 64), chain, (8, 128, 128))
    uris, box = sorted(tmp_path.iterdir()) * 6, [(1, 7), (3, 90), (5, 99)]
    settings = {"enable_gds": True, "host_cache_bytes": 300_000, "dtype": "u16"}
    with pipeline_for(gpu, (6, 87, 94), len(uris) // 6, **settings) as pipeline:
        for _ in range(2):
            pipeline.push(damacy.Sample(uri, box) for uri in uris)
            assert_same_bits(drain(gpu, pipeline), crops_of(values, [box] * len(uris)))
        assert pipeline.stats().host_cache_hits > 0


def test_irregular_chunk_comes_back_for_the_hosts_codecs(gpu, tmp_path):
    values = write(tmp_path, camera((32, 48)), (32, 48))
    halves = [numcodecs.Zstd().encode(half) for half in np.split(values, 2)]
    (tmp_path / "c/0/0").write_bytes(b"".join(halves))
    check_crops(gpu, tmp_path, values, [[(1, 31), (0, 48)]], enable_gds=True, zstd_decoder="nvcomp")


@pytest.mark.parametrize("name", ["raw", "zstd", "blosc-zstd"])
def test_truncated_chunk_is_named(gpu, tmp_path, name):
    write(tmp_path, camera((32, 48)), (32, 48), DIRECT[name])
    os.truncate(tmp_path / "c/0/0", 900)
    with pytest.raises(damacy.DecodeError, match="c/0/0"):
        read_whole(gpu, tmp_path, (32, 48), enable_gds=True)


def test_gds_is_refused_on_the_cpu(monkeypatch):
    with pytest.raises(damacy.InvalidArgument, match="enable_gds=False"):
        pipeline_for(CPU, [1], enable_gds=True)
    monkeypatch.setenv("DAMACY_GDS_ENABLE", "1")
    with pytest.raises(damacy.InvalidArgument, match="unset DAMACY_GDS_ENABLE"):
        pipeline_for(CPU, [1])
    pipeline_for(CPU, [1], enable_gds=False).close()


def test_gds_is_refused_at_once_without_a_driver(emulator):
    before = emulator.allocated_bytes
    with pytest.raises(damacy.InvalidArgument, match=r"nvidia-smi.*enable_gds=False") as caught:
        pipeline_for(EMULATED, [1], enable_gds=True)
    assert caught.value.what == "create"
    assert emulator.allocated_bytes - before < MiB
