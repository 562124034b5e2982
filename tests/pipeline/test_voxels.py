"""Crops hold the voxels that zarr-python reads."""

import numcodecs
import numpy as np
import pytest
import zarr
from format_helpers import (
    BIG,
    CRC32C,
    GZIP,
    LITTLE,
    ZSTD,
    assert_same_bits,
    codec,
    transpose,
    v2_document,
    write_with_tensorstore,
    write_with_zarr,
)
from pipeline_helpers import (
    CPU,
    MiB,
    blosc,
    camera,
    check_crops,
    crops_of,
    drain,
    pipeline_for,
    random_boxes,
    store,
    volume,
    write,
)
from random_arrays import pick, random_v2_array, random_v3_array

import damacy

SHUFFLES = ["noshuffle", "shuffle", "bitshuffle"]
ON_THE_DEVICE = {
    "raw": [LITTLE],
    "big-endian": [BIG, ZSTD],
    "transposed": [transpose(2, 0, 1), LITTLE, ZSTD],
    "zstd": [LITTLE, ZSTD],
    "zstd-checksum": [LITTLE, codec("zstd", level=3, checksum=True)],
    "zstd-crc32c": [LITTLE, ZSTD, CRC32C],
    "raw-crc32c": [LITTLE, CRC32C],
    **{
        f"blosc-{name}-{shuffle}": [LITTLE, blosc(name, shuffle, blocksize=8192)]
        for name in ("zstd", "lz4", "lz4hc")
        for shuffle in SHUFFLES
    },
    "blosc-stored": [LITTLE, blosc(clevel=0)],
    "blosc-odd-typesize": [LITTLE, blosc(typesize=3, blocksize=3000)],
    "blosc-odd-bitshuffle": [LITTLE, blosc(shuffle="bitshuffle", typesize=4, blocksize=4100)],
}
DEFLATE = {"gzip": [LITTLE, GZIP], "blosc-zlib": [LITTLE, blosc("zlib", blocksize=8192)]}


def stats_of_checked_crops(device, root, values, extent, count=6, **fields):
    boxes = random_boxes(np.random.default_rng(1), values.shape, count, extent)
    with pipeline_for(device, extent, 2, dtype=values.dtype, **fields) as pipeline:
        pipeline.push(damacy.Sample(root, box) for box in boxes)
        assert_same_bits(drain(device, pipeline), crops_of(values, boxes))
        return pipeline.stats()


@pytest.mark.parametrize("shards", [None, (24, 128, 128)], ids=["chunks", "shards"])
@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_usual_codec_is_decoded_on_the_device(device, tmp_path, name, shards):
    write(tmp_path, camera((30, 130, 150)), (12, 64, 64), ON_THE_DEVICE[name], shards)
    values = zarr.open_array(tmp_path, mode="r")[...]
    assert stats_of_checked_crops(device, tmp_path, values, (5, 70, 33)).chunks_host_decoded == 0


@pytest.mark.parametrize("name", ["zstd-checksum", "blosc-zstd-bitshuffle"])
def test_nvcomp_decodes_zstd_on_request(device, tmp_path, name):
    values = write(tmp_path, camera((30, 130, 150)), (12, 64, 64), ON_THE_DEVICE[name])
    stats = stats_of_checked_crops(device, tmp_path, values, (5, 70, 33), zstd_decoder="nvcomp")
    assert stats.chunks_host_decoded == 0


@pytest.mark.parametrize("choice", [None, False, True])
@pytest.mark.parametrize("name", DEFLATE)
def test_deflate_goes_to_the_gpu_unless_that_is_refused(device, tmp_path, name, choice):
    values = write(tmp_path, camera((30, 130, 150)), (12, 64, 64), DEFLATE[name], (24, 128, 128))
    stats = stats_of_checked_crops(device, tmp_path, values, (5, 70, 33), gpu_deflate=choice)
    assert (stats.chunks_host_decoded == 0) == (choice is not False or device is CPU)


def test_gzip_chunks_that_a_gpu_cuts_into_pieces_give_the_right_crops(device, tmp_path):
    values = write(tmp_path, camera((40, 128, 256)), (20, 128, 256), DEFLATE["gzip"])
    stats = stats_of_checked_crops(device, tmp_path, values, (25, 70, 33), gpu_deflate=True)
    assert device is CPU or stats.chunks_host_decoded == 0


@pytest.mark.parametrize(
    ("filters", "compressor", "on_gpu"),
    [
        (None, {"id": "lz4"}, True),
        (None, {"id": "zlib"}, True),
        ([{"id": "shuffle", "elementsize": 2}], {"id": "zstd"}, True),
        ([{"id": "shuffle", "elementsize": 4}], None, True),
        (None, {"id": "blosc", "cname": "lz4", "shuffle": -1}, True),
        (None, {"id": "blosc", "cname": "blosclz"}, False),
        (None, {"id": "bz2"}, False),
        ([{"id": "delta", "dtype": "<u2"}], {"id": "zstd"}, False),
    ],
    ids=str,
)
def test_v2_codec_is_decoded_on_the_device_where_it_can_be(
    device, tmp_path, filters, compressor, on_gpu
):
    document = v2_document(shape=[90, 100], chunks=[40, 32], filters=filters, compressor=compressor)
    files, values = write_with_zarr(document, volume((90, 100)))
    store(tmp_path, files)
    stats = stats_of_checked_crops(device, tmp_path, values, (50, 33), gpu_deflate=True)
    if device is not CPU:
        assert (stats.chunks_host_decoded == 0) == on_gpu


@pytest.mark.parametrize("order", [(2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_transposed_rows_longer_than_a_tile_are_read(device, tmp_path, order):
    values = write(tmp_path, camera((45, 70, 100)), (45, 70, 100), [transpose(*order), LITTLE])
    check_crops(device, tmp_path, values, [[(2, 43), (1, 70), (5, 99)]])


@pytest.mark.parametrize("seed", range(40))
def test_random_geometry_gives_the_right_crops(device, tmp_path, seed):
    rng = np.random.default_rng(seed)
    rank = seed % 5 + 1
    chunks = rng.integers(1, [3000, 90, 20, 9, 6][rank - 1], rank)
    shards = chunks * rng.integers(1, 3, rank)
    shape = rng.integers(1, 2 * shards + 2).tolist()
    written = tuple(slice(int(rng.integers(n // 2 + 1)), n) for n in shape)
    chain = pick(rng, [each for name, each in ON_THE_DEVICE.items() if name != "transposed"])
    sharded = shards.tolist() if rng.random() < 0.5 else None
    write(tmp_path, camera(shape, seed), chunks.tolist(), chain, sharded, written, fill_value=7)
    values = zarr.open_array(tmp_path, mode="r")[...]
    check_crops(device, tmp_path, values, random_boxes(rng, shape, 7), batch=3)


@pytest.mark.parametrize("writer", [write_with_zarr, write_with_tensorstore])
@pytest.mark.parametrize("make", [random_v2_array, random_v3_array])
@pytest.mark.parametrize("seed", range(1000, 1020))
def test_random_format_gives_the_right_crops(device, tmp_path, seed, make, writer):
    rng = np.random.default_rng(seed)
    files, values = make(rng, writer)
    boxes = random_boxes(rng, values.shape, 4)
    check_crops(device, store(tmp_path, files), values, boxes, gpu_deflate=seed % 2)


def test_one_batch_mixes_layouts_and_types(device, tmp_path):
    arrays = {}
    for number, (name, chain) in enumerate((ON_THE_DEVICE | DEFLATE).items()):
        values = volume((9, 40, 50), ["uint8", "int16", "float32", "int64"][number % 4], number)
        arrays[tmp_path / name] = write(tmp_path / name, values, (4, 16 + number, 32), chain)
    box = [(1, 8), (3, 37), (5, 50)]
    with pipeline_for(device, (7, 34, 45), len(arrays), dtype="f64") as pipeline:
        pipeline.push(damacy.Sample(uri, box) for uri in arrays)
        expected = [crops_of(values, [box]).astype(np.float64) for values in arrays.values()]
        assert_same_bits(drain(device, pipeline), np.concatenate(expected))


@pytest.mark.parametrize("name", ["raw", "zstd", "blosc-lz4-shuffle"])
@pytest.mark.parametrize(("batch", "count"), [(1, 120), (24, 72)], ids=["joined", "split"])
def test_batches_that_do_not_line_up_with_waves_are_right(device, tmp_path, name, batch, count):
    values = write(tmp_path, camera((64, 128, 128)), (8, 32, 32), ON_THE_DEVICE[name])
    boxes = random_boxes(np.random.default_rng(2), values.shape, count, (9, 20, 20))
    check_crops(device, tmp_path, values, boxes, batch=batch, max_gpu_memory_bytes=3 * MiB)


def test_chunks_larger_than_a_wave_are_read_among_small_ones(device, tmp_path):
    values = camera((8, 512, 512))
    write(tmp_path / "0", values, (4, 512, 512), [LITTLE, CRC32C])
    write(tmp_path / "1", values, (2, 64, 64))
    write(tmp_path / "2", values, (4, 512, 512))
    boxes = random_boxes(np.random.default_rng(3), values.shape, 24, (2, 40, 40))
    with pipeline_for(device, (2, 40, 40), 2, dtype="u16", max_gpu_memory_bytes=9 * MiB) as loader:
        loader.push(damacy.Sample(tmp_path / str(i % 3), box) for i, box in enumerate(boxes))
        assert_same_bits(drain(device, loader), crops_of(values, boxes))


@pytest.mark.parametrize("name", ["raw", "blosc-zstd-bitshuffle"])
def test_thin_crops_fetch_only_their_blocks(device, tmp_path, name):
    values = write(tmp_path, camera((32, 128, 128)), (32, 128, 128), ON_THE_DEVICE[name])
    stats = stats_of_checked_crops(device, tmp_path, values, (1, 64, 64), count=2)
    assert stats.io.input_bytes < (tmp_path / "c/0/0/0").stat().st_size / 8


def zstd_without_size(content):
    """One raw block (RFC 8878), as a streaming writer frames it."""
    block = (len(content) << 3 | 1).to_bytes(3, "little")
    return bytes.fromhex("28b52ffd0058") + block + content


@pytest.mark.parametrize(
    "encode",
    [
        zstd_without_size,
        lambda raw: numcodecs.Zstd().encode(raw[:100]) + numcodecs.Zstd().encode(raw[100:]),
        lambda raw: zstd_without_size(raw[:100]) + zstd_without_size(raw[100:]),
        lambda raw: bytes.fromhex("502a4d1802000000abcd") + numcodecs.Zstd().encode(raw),
    ],
    ids=["no size", "two frames", "two without size", "skippable frame"],
)
def test_zstd_is_read_as_other_writers_frame_it(device, tmp_path, encode):
    values = write(tmp_path, volume(), (32, 48))
    (tmp_path / "c/0/0").write_bytes(encode(values.tobytes()))
    check_crops(device, tmp_path, values, [[(1, 31), (0, 48)]])


def reordered_blocks(frame, gap=b""):
    nbytes, block_bytes = np.frombuffer(frame, "<u4", 2, 4).tolist()
    starts = np.frombuffer(frame, "<u4", -(-nbytes // block_bytes), 16).tolist()
    ends = sorted([*starts, len(frame)])
    blocks = [frame[start : ends[ends.index(start) + 1]] + gap for start in starts]
    size = len(frame) + len(gap) * len(blocks)
    moved = size - np.cumsum([len(block) for block in blocks])
    return (
        frame[:12]
        + size.to_bytes(4, "little")
        + moved.astype("<u4").tobytes()
        + b"".join(reversed(blocks))
    )


@pytest.mark.parametrize("extent", [(1, 20, 20), (7, 100, 100)], ids=["some blocks", "whole"])
@pytest.mark.parametrize(
    "change",
    [
        reordered_blocks,
        lambda frame: reordered_blocks(frame, b"gap"),
        lambda frame: frame + bytes(9),
    ],
    ids=["reordered", "gaps", "trailing bytes"],
)
def test_blosc_is_read_as_other_writers_leave_it(device, tmp_path, change, extent):
    chain = ON_THE_DEVICE["blosc-zstd-shuffle"]
    values = write(tmp_path, camera((7, 100, 100)), (7, 100, 100), chain)
    chunk = tmp_path / "c/0/0/0"
    chunk.write_bytes(change(chunk.read_bytes()))
    assert stats_of_checked_crops(device, tmp_path, values, extent).chunks_host_decoded == 0


def test_blosc_headers_may_differ_between_chunks(device, tmp_path):
    values = write(tmp_path, camera((4, 200, 200)), (1, 200, 200), [LITTLE, blosc()])
    for z, name in enumerate(["lz4", "blosclz", "zlib", "zstd"]):
        encoder = numcodecs.Blosc(name, shuffle=z % 3, blocksize=4096 << z)
        (tmp_path / f"c/{z}/0/0").write_bytes(encoder.encode(values[z]))
    for extent in (4, 10, 10), (4, 200, 200):
        stats_of_checked_crops(device, tmp_path, values, extent)


def test_shard_with_gaps_and_chunks_in_reverse_is_read(device, tmp_path):
    values = write(tmp_path, volume((64,)), (16,), [LITTLE], shards=(64,))
    body, index = b"", np.empty((4, 2), "<u8")
    for number in reversed(range(4)):
        body += b"gap"
        index[number] = len(body), 32
        body += values[16 * number :][:16].tobytes()
    checked = numcodecs.get_codec({"id": "crc32c"}).encode(index.tobytes())
    (tmp_path / "c/0").write_bytes(body + bytes(checked))
    check_crops(device, tmp_path, values, [[(3, 61)]])
