"""A zstd stream that zarr-python refuses is a DecodeError, wherever the crop lies in it."""

import itertools

import numcodecs
import numpy as np
import pytest
from format_helpers import LITTLE, codec
from pipeline_helpers import blosc, check_crops, read_crops, write

import damacy

LENGTH = 300_000  # three of zstd's blocks
FIRST_VOXELS = [[(0, 50)]]
CHAINS = {
    "zstd": [LITTLE, codec("zstd", level=1, checksum=False)],
    "blosc": [LITTLE, blosc(shuffle="noshuffle", typesize=1, blocksize=LENGTH)],
}


def labels():
    random = np.random.default_rng(0)
    runs = np.repeat(random.integers(0, 50, LENGTH // 40, np.uint8), 40)
    return runs + (random.random(LENGTH) < 0.02)


def refused_flips(sound, decode, start, stop):
    """Copies with one bit flipped between these offsets."""
    random = np.random.default_rng(start)
    for offset in random.integers(start, stop, 100):
        damaged = bytearray(sound)
        damaged[offset] ^= 1 << int(random.integers(8))
        try:
            decode(damaged)
        except RuntimeError:
            yield damaged


@pytest.mark.parametrize("quarter", range(4))
@pytest.mark.parametrize("name", CHAINS)
def test_damage_anywhere_in_the_stream_fails_a_crop_at_its_start(device, tmp_path, name, quarter):
    values = write(tmp_path, labels(), (LENGTH,), CHAINS[name])
    check_crops(device, tmp_path, values, FIRST_VOXELS)
    sound, decode = (tmp_path / "c/0").read_bytes(), numcodecs.get_codec({"id": name}).decode
    start, stop = (len(sound) * each // 4 for each in (quarter, quarter + 1))
    start = max(start, 16)  # a flip in blosc's header could hand the stream to nvCOMP
    flips = list(itertools.islice(refused_flips(sound, decode, start, stop), 3))
    assert len(flips) == 3
    for damaged in flips:
        (tmp_path / "c/0").write_bytes(damaged)
        with pytest.raises(damacy.DecodeError, match="c/0"):
            read_crops(device, tmp_path, FIRST_VOXELS)


def test_a_checksum_covers_what_the_crop_leaves_out(device, tmp_path):
    write(tmp_path, labels(), (LENGTH,), [LITTLE, codec("zstd", level=1, checksum=True)])
    stored = bytearray((tmp_path / "c/0").read_bytes())
    stored[-1] ^= 1
    (tmp_path / "c/0").write_bytes(stored)
    with pytest.raises(damacy.DecodeError, match="checksum"):
        read_crops(device, tmp_path, FIRST_VOXELS)
