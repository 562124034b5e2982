"""A zstd chunk is decoded only as far as its crops reach."""

import numpy as np
import pytest
from format_helpers import LITTLE, codec
from pipeline_helpers import check_crops, read_crops, write

import damacy

BLOCK, LENGTH = 128 << 10, 300_000


def write_chunk(root, checksum):
    values = np.random.default_rng(0).integers(0, 9, LENGTH, np.uint8)
    return write(root, values, (LENGTH,), [LITTLE, codec("zstd", level=1, checksum=checksum)])


@pytest.mark.parametrize("stop", [BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 1])
def test_crop_that_ends_near_a_block(device, tmp_path, stop):
    values = write_chunk(tmp_path, checksum=False)
    boxes = [[(end - 50, end)] for end in (stop, LENGTH, 50, stop)]
    check_crops(device, tmp_path, values, boxes, batch=1)


def test_a_checksum_still_covers_the_rest(device, tmp_path):
    write_chunk(tmp_path, checksum=True)
    stored = bytearray((tmp_path / "c/0").read_bytes())
    stored[-1] ^= 1
    (tmp_path / "c/0").write_bytes(stored)
    with pytest.raises(damacy.DecodeError, match="checksum"):
        read_crops(device, tmp_path, [[(0, 50)]])
