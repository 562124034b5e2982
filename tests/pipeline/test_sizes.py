"""From one-voxel chunks to huge arrays."""

import json
import math

import numpy as np
import pytest
import tensorstore
import zstandard
from format_helpers import CRC32C, LITTLE, ZSTD, sharding, v3_document
from pipeline_helpers import (
    CPU,
    EMULATED,
    MiB,
    blosc,
    check_crops,
    random_boxes,
    read_crops,
    run_script,
    store,
    volume,
    write,
)

import damacy
from damacy.formats.limits import MAX_CHUNK_BYTES


@pytest.mark.parametrize("shards", [None, (8, 8)])
def test_one_voxel_chunks_are_read(device, tmp_path, shards):
    values = write(tmp_path, volume((12, 12)), (1, 1), shards=shards)
    check_crops(device, tmp_path, values, [[(1, 12), (0, 11)]])


def test_large_plans_in_flight_do_not_share_recycled_tables(tmp_path):
    values = write(tmp_path, volume((128, 128)), (1, 1), [LITTLE], (128, 128))
    for side in 40, 100, 60:
        boxes = random_boxes(np.random.default_rng(side), (128, 128), 24, (side, side))
        check_crops(CPU, tmp_path, values, boxes, batch=2, lookahead_samples=12)


@pytest.mark.parametrize("compressor", [[], [ZSTD], [blosc("lz4")]], ids=["raw", "zstd", "blosc"])
def test_256_mib_chunk_fits_the_default_budget(real_device, tmp_path, compressor):
    values = np.arange(64 * MiB, dtype=np.uint32).reshape(64, 1024, 1024) % 100_003
    write(tmp_path, values, values.shape, [LITTLE, *compressor])
    boxes = [[(z, z + 2), (1000, 1024), (500, 600)] for z in (0, 62)]
    check_crops(real_device, tmp_path, values, boxes, max_gpu_memory_bytes=None)
    (tmp_path / "c/0/0/0").unlink()


def test_chunk_at_the_limit_fits_the_default_budget(device, tmp_path):
    shape, plane = (1024, 1024, 1024), np.zeros((1024, 1024), np.uint8)
    assert math.prod(shape) == MAX_CHUNK_BYTES
    document = v3_document(shape, shape=list(shape), data_type="uint8", codecs=[LITTLE, ZSTD])
    writer, frame = zstandard.ZstdCompressor(level=1).compressobj(MAX_CHUNK_BYTES), []
    for z in range(1024):
        plane[-1, -1] = z % 251
        frame.append(writer.compress(plane))
    files = {
        "zarr.json": json.dumps(document).encode(),
        "c/0/0/0": b"".join([*frame, writer.flush()]),
    }
    boxes = [[(0, 1024), (1023, 1024), (1023, 1024)]]
    crops = read_crops(device, store(tmp_path, files), boxes, max_gpu_memory_bytes=None)
    assert crops.ravel().tolist() == [z % 251 for z in range(1024)]


@pytest.mark.parametrize("chain", [[ZSTD], [CRC32C], [blosc("lz4"), CRC32C]], ids=str)
def test_chunk_over_the_budget_goes_to_the_host(device, tmp_path, chain):
    values = write(tmp_path, volume((2048, 1024)), (2048, 1024), [LITTLE, *chain])
    check_crops(device, tmp_path, values, [[(5, 2040), (7, 9)]], max_gpu_memory_bytes=2 * MiB)


def test_crops_over_the_working_memory_are_named(emulator, tmp_path):
    write(tmp_path, np.ones((256, 1024), np.float64), (256, 1024))
    with pytest.raises(damacy.BudgetExceeded, match=r"c/0/0 needs .* raise max_gpu_memory_bytes"):
        boxes = [[(0, 256), (0, 1024)]]
        read_crops(EMULATED, tmp_path, boxes, dtype="f16", max_gpu_memory_bytes=2 * MiB)


def test_trillion_voxels_in_a_million_shards_are_cropped(device, tmp_path):
    codecs = [sharding((50, 50, 50), [LITTLE, ZSTD])]
    document = v3_document((100,) * 3, shape=[10_000] * 3, fill_value=9, codecs=codecs)
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/", "metadata": document}
    array = tensorstore.open(spec, create=True).result()
    array[9890:9905, 9990:, 9990:] = volume((15, 10, 10))
    crops = read_crops(device, tmp_path, [[(9880, 9910), (9970, 10_000), (9970, 10_000)]])
    assert (crops[0] == array[9880:9910, 9970:, 9970:].read().result()).all()


@pytest.mark.parametrize(
    ("document", "extent"),
    [
        (v3_document((2**20, 2**20), shape=[2**20] * 2), 1),
        (v3_document((2**20, 2**20), shape=[2**20] * 2, codecs=[sharding((1, 1))]), 1),
        (v3_document((1, 1), shape=[2**20] * 2), 1500),
    ],
    ids=["chunk", "shard index", "chunks in a batch"],
)
def test_size_past_a_limit_is_refused(tmp_path, document, extent):
    store(tmp_path, {"zarr.json": json.dumps(document).encode()})
    with pytest.raises(damacy.BudgetExceeded, match="limit"):
        read_crops(CPU, tmp_path, [[(0, extent)] * 2])


def test_more_chunk_files_than_descriptors_are_read(tmp_path):
    write(tmp_path, np.arange(1, 2001, dtype=np.uint16), (1,), [LITTLE])
    script = """
        import resource, sys, numpy, damacy
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        config = damacy.Config(samples_per_batch=1, sample_shape=[2000], device="cpu")
        with damacy.Pipeline(config) as pipeline:
            pipeline.push([damacy.Sample(sys.argv[1], [(0, 2000)])])
            print(float(numpy.from_dlpack(pipeline.pop()).sum()))
    """
    finished = run_script(script, tmp_path)
    assert (finished.stdout, finished.stderr) == ("2001000.0\n", "")
