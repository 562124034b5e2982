"""Only an absent chunk reads as fill. Damage is an error that names the chunk."""

import json
import os
import shutil

import numcodecs
import numpy as np
import pytest
from format_helpers import CRC32C, GZIP, LITTLE, ZSTD, assert_same_bits, codec
from pipeline_helpers import (
    CPU,
    blosc,
    crops_of,
    pipeline_for,
    read_crops,
    read_whole,
    run_script,
    volume,
    write,
)

import damacy

SHAPE = (32, 48)
CHAINS = {
    "raw": [LITTLE],
    "zstd": [LITTLE, ZSTD],
    "blosc": [LITTLE, blosc()],
    "gzip": [LITTLE, GZIP],
}


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


@pytest.mark.parametrize("length", [0, 1, 20, -1])
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("decoder", ["damacy", "nvcomp"])
def test_truncated_chunk_is_named(safe_device, tmp_path, name, length, decoder):
    write(tmp_path, volume(), SHAPE, CHAINS[name])
    chunk = tmp_path / "c/0/0"
    chunk.write_bytes(chunk.read_bytes()[:length])
    with pytest.raises(damacy.DecodeError, match="c/0/0"):
        read_whole(safe_device, tmp_path, SHAPE, gpu_deflate=True, zstd_decoder=decoder)


@pytest.mark.parametrize("rows", [31, 33])
@pytest.mark.parametrize("name", CHAINS)
def test_chunk_of_another_size_is_named(safe_device, tmp_path, name, rows):
    write(tmp_path / "other", volume((rows, 48)), (rows, 48), CHAINS[name])
    write(tmp_path, volume(), SHAPE, CHAINS[name])
    shutil.copy(tmp_path / "other/c/0/0", tmp_path / "c/0/0")
    with pytest.raises(damacy.DecodeError, match="c/0/0"):
        read_crops(safe_device, tmp_path, [[(0, 1), (0, 1)]], gpu_deflate=True)


@pytest.mark.parametrize(
    ("chain", "offset"),
    [
        ([LITTLE, CRC32C], 3000),
        ([LITTLE, ZSTD, CRC32C], -1),
        ([LITTLE, codec("zstd", level=1, checksum=True)], -1),
        ([LITTLE, GZIP], -6),
    ],
    ids=["raw crc32c", "zstd crc32c", "zstd", "gzip"],
)
@pytest.mark.parametrize("decoder", ["damacy", "nvcomp"])
def test_chunk_with_a_bad_checksum_is_named(device, tmp_path, chain, offset, decoder):
    """The compressed streams are sound, so a real GPU may see them."""
    write(tmp_path, volume(), SHAPE, chain)
    flip(tmp_path / "c/0/0", offset)
    with pytest.raises(damacy.DecodeError, match=r"c/0/0.*(check|crc|CRC)"):
        read_crops(device, tmp_path, [[(0, 1), (0, 1)]], gpu_deflate=True, zstd_decoder=decoder)


@pytest.mark.parametrize("name", ["zstd", "gzip"])
def test_damaged_payload_names_its_chunk_after_the_good_batches(device, tmp_path, name):
    write(tmp_path, volume(), (16, 48), CHAINS[name], shards=SHAPE)
    shard = tmp_path / "c/0/0"
    content = bytearray(shard.read_bytes())
    start, nbytes = np.frombuffer(content[-20:-4], "<u8").tolist()
    content[start + 10 : start + nbytes] = b"\xff" * (nbytes - 10)
    shard.write_bytes(content)
    with pipeline_for(device, (16, 48), gpu_deflate=True) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, [(y, y + 16), (0, 48)]) for y in (0, 0, 0, 16, 0))
        assert [batch.info.batch_id for batch in pipeline.batches(3)] == [0, 1, 2]
        with pytest.raises(damacy.DecodeError, match=r"chunk \(1, 0\) of shard .*c/0/0"):
            pipeline.pop()


@pytest.mark.parametrize(
    "damage",
    [
        lambda shard: flip(shard, -10),
        lambda shard: os.truncate(shard, 10),
        lambda shard: shard.write_bytes(shard.read_bytes()[1000:]),
    ],
    ids=["checksum", "too short", "offsets past the end"],
)
def test_shard_with_a_damaged_index_is_named(tmp_path, damage):
    write(tmp_path, volume(), (16, 48), [LITTLE], shards=SHAPE)
    damage(tmp_path / "c/0/0")
    with pytest.raises(damacy.DecodeError, match="c/0/0"):
        read_whole(CPU, tmp_path, SHAPE)


def test_zstd_dictionary_is_refused_by_name(device, tmp_path):
    write(tmp_path, volume(), SHAPE)
    block = (2 * 32 * 48 << 3 | 0b011).to_bytes(3, "little") + b"\0"
    (tmp_path / "c/0/0").write_bytes(bytes.fromhex("28b52ffd015807") + block)
    with pytest.raises(damacy.DecodeError, match=r"c/0/0.*(d|D)ictionary"):
        read_whole(device, tmp_path, SHAPE)


@pytest.mark.parametrize("size", [0, 5, 2**31])
def test_chunk_with_a_blosc_stream_of_a_wrong_size_is_named(device, tmp_path, size):
    values = np.random.default_rng(0).integers(0, 700, (8, 128, 128), np.uint16)
    write(tmp_path, values, values.shape, [LITTLE, blosc(blocksize=8192)])
    content = bytearray((tmp_path / "c/0/0/0").read_bytes())
    start = int.from_bytes(content[16:20], "little")
    content[start : start + 4] = size.to_bytes(4, "little")
    (tmp_path / "c/0/0/0").write_bytes(content)
    with pytest.raises(damacy.DecodeError, match="c/0/0/0"):
        read_crops(device, tmp_path, [[(0, 1), (0, 9), (0, 9)]])


@pytest.mark.parametrize("seed", range(60))
def test_mutated_blosc_header_is_refused_or_read_as_by_c_blosc(safe_device, tmp_path, seed):
    """What c-blosc reads we read alike or refuse; what it refuses never gives other voxels."""
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 700, (8, 128, 128), np.uint16)
    write(
        tmp_path, values, values.shape, [LITTLE, blosc(["zstd", "lz4"][seed % 2], blocksize=8192)]
    )
    chunk = tmp_path / "c/0/0/0"
    content = bytearray(chunk.read_bytes())
    content[rng.integers(16 if seed % 3 else 48)] ^= 1 << rng.integers(8)
    chunk.write_bytes(content)
    boxes = [[(0, 8), (0, 128), (0, 128 if seed % 4 < 2 else 9)]]
    try:
        crops = read_crops(safe_device, tmp_path, boxes, dtype="u16")
    except damacy.DecodeError as error:
        assert "c/0/0/0" in str(error)
        return
    if not np.array_equal(crops, crops_of(values, boxes)):
        reinterpreted = np.frombuffer(numcodecs.Blosc().decode(content), np.uint16)
        assert_same_bits(crops, crops_of(reinterpreted.reshape(values.shape), boxes))


def test_files_under_another_key_layout_are_not_fill(tmp_path):
    write(tmp_path, volume(), (16, 16))
    document = json.loads((tmp_path / "zarr.json").read_text())
    document["chunk_key_encoding"] = codec("default", separator=".")
    (tmp_path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(damacy.DecodeError, match=r"no c\.0\.0, but there is c/0/0"):
        read_whole(CPU, tmp_path, SHAPE)


def test_dangling_link_is_not_fill(tmp_path):
    write(tmp_path, volume(), SHAPE)
    (tmp_path / "c/0/0").unlink()
    (tmp_path / "c/0/0").symlink_to("not-fetched")
    with pytest.raises(damacy.StorageError, match="link to not-fetched"):
        read_whole(CPU, tmp_path, SHAPE)


def test_unreadable_chunk_is_not_fill(tmp_path):
    write(tmp_path, volume(), (16, 48))
    script = """
        import ctypes, os, sys, damacy
        config = damacy.Config(samples_per_batch=1, sample_shape=(16, 48), device="cpu")
        damacy.Pipeline(config).close()
        # Root reads anything, so it gives up that right; later threads inherit this.
        ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
        for name in "c/0/0", "c/0":
            os.chmod(f"{sys.argv[1]}/{name}", 0)
            with damacy.Pipeline(config) as pipeline:
                pipeline.push([damacy.Sample(sys.argv[1], [(0, 16), (0, 48)])])
                try:
                    pipeline.pop()
                except damacy.StorageError as error:
                    print(error)
    """
    lines = run_script(script, tmp_path).stdout.splitlines()
    (tmp_path / "c/0").chmod(0o700)
    assert len(lines) == 2
    assert all("c/0/0: Permission denied" in line for line in lines)


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_chunk_that_changes_while_in_use_is_named(tmp_path, change):
    root = tmp_path / "array"
    write(root, volume(), (16, 48), shards=SHAPE)
    with pipeline_for(CPU, (16, 48)) as pipeline:
        pipeline.push([damacy.Sample(root, [(0, 16), (0, 48)])])
        pipeline.pop()
        shutil.rmtree(root)
        if change == "replaced":
            write(root, volume(), (16, 48), [LITTLE], shards=SHAPE)
        pipeline.push([damacy.Sample(root, [(16, 32), (0, 48)])])
        with pytest.raises(damacy.StorageError, match="c/0/0"):
            pipeline.pop()
