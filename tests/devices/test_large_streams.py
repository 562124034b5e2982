"""Chunks and blosc blocks that a GPU spreads over many thread blocks."""

import numpy as np
import pytest
from format_helpers import LITTLE, codec
from pipeline_helpers import blosc, camera, check_crops, read_crops, write

import damacy

LENGTH = 600_000  # of 2 bytes each
BOXES = [[(0, LENGTH)], [(LENGTH - 7, 2 * LENGTH - 7)]]
CHAINS = {
    "zstd": [LITTLE, codec("zstd", level=3, checksum=True)],
    "blosc": [LITTLE, blosc(blocksize=1 << 20)],
}


@pytest.mark.parametrize("name", CHAINS)
def test_large_streams_are_decoded_and_copied(device, tmp_path, name):
    noise = np.random.default_rng(0).integers(2**16, size=LENGTH, dtype="u2")
    noise[-50_000:] = 0  # so blosc compresses the chunk, and stores its first block raw
    values = write(tmp_path, np.concatenate([camera((LENGTH,)), noise]), (LENGTH,), CHAINS[name])
    check_crops(device, tmp_path, values, BOXES)


def test_damage_at_the_end_of_a_large_stream_names_its_chunk(device, tmp_path):
    write(tmp_path, camera((2 * LENGTH,)), (LENGTH,), CHAINS["zstd"])
    stored = bytearray((tmp_path / "c/1").read_bytes())
    stored[-1] ^= 1
    (tmp_path / "c/1").write_bytes(stored)
    with pytest.raises(damacy.DecodeError, match=r"c/1.*checksum"):
        read_crops(device, tmp_path, [[(LENGTH - 5, LENGTH + 5)]])
