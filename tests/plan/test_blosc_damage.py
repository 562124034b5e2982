"""Decoding only some blocks of a blosc chunk gives no wrong voxel where c-blosc finds damage."""

import contextlib
import itertools

import numcodecs
import pytest
from format_helpers import LITTLE
from pipeline_helpers import CPU, blosc, camera, check_crops, read_crops, write

import damacy

TYPESIZE_AT, BLOCK_BYTES_AT = 3, 8
# Bytes of a block and of the chunk. The small chunk is fetched whole, and the others by blocks.
LAYOUTS = {
    "lz4": ("lz4", 65536, 8 * 65536 + 5000),
    "zstd, small": ("zstd", 2048, 3 * 2048 + 512),
    "zstd, large": ("zstd", 32768, 19 * 32768),  # in blocks of 49152, one of 32768 is left over
}


def write_chunk(root, layout):
    """Returns the voxels, and a crop of the last ones."""
    cname, block_bytes, nbytes = LAYOUTS[layout]
    length, splits = nbytes // 2, 2 if cname == "lz4" else 1
    chain = [LITTLE, blosc(cname, blocksize=block_bytes // splits)]
    values = write(root, camera(length), (length,), chain)
    assert (root / "c/0").read_bytes()[BLOCK_BYTES_AT:][:4] == block_bytes.to_bytes(4, "little")
    return values, [[(length - 8, length)]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_crop_in_the_last_block_is_right(device, tmp_path, layout):
    check_crops(device, tmp_path, *write_chunk(tmp_path, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_type_size_or_block_size_fails_a_crop_in_the_last_block(tmp_path, layout):
    _, boxes = write_chunk(tmp_path, layout)
    sound, refused = (tmp_path / "c/0").read_bytes(), 0
    for offset, bit in itertools.product((TYPESIZE_AT, BLOCK_BYTES_AT + 1), range(8)):
        damaged = bytearray(sound)
        damaged[offset] ^= 1 << bit
        with contextlib.suppress(RuntimeError):
            numcodecs.Blosc().decode(damaged)
            continue
        refused += 1
        (tmp_path / "c/0").write_bytes(damaged)
        with pytest.raises(damacy.DecodeError, match="c/0"):
            read_crops(CPU, tmp_path, boxes)
    assert refused >= 8
