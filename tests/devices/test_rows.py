"""Rows are assembled right at every length, alignment, step and direction, across any blocks."""

import numpy as np
import pytest
from format_helpers import BIG, LITTLE, ZSTD
from pipeline_helpers import blosc, write
from training_data import loader_for

import damacy

SHAPE = 12, 1001


def chain_for(name, size):
    if "shuffle" not in name:
        return {"raw": [LITTLE], "big-endian": [BIG, ZSTD]}[name]
    # Blocks end within rows. Bits stay unshuffled in the last, which is no multiple of 8 voxels.
    return [LITTLE, blosc("zstd", name, typesize=size, blocksize=264 * size)]


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "i8"])
@pytest.mark.parametrize("name", ["raw", "big-endian", "noshuffle", "shuffle", "bitshuffle"])
def test_rows_equal_numpys(device, tmp_path, name, dtype):
    random = np.random.default_rng(0)
    highest = np.iinfo(dtype).max
    few = random.integers(highest, size=5, dtype=dtype)  # so that blosc does not store it raw
    values = np.resize(random.choice(few, 53), SHAPE)
    write(tmp_path, values, (7, 333), chain_for(name, values.itemsize))
    for length, step in (3, 1), (4, 1), (5, 2), (7, 1), (200, 3), (400, 1), (403, 1):
        view, expected = damacy.open(tmp_path).isel({1: slice(0, None, step)}), values[:, ::step]
        crops = damacy.RandomCrops(view, (3, length), 16, seed=length, flip=[1])
        fields = {
            "same": damacy.Field("image", dtype=values.dtype.name),
            "scaled": damacy.Field("image", dtype="f64", mean=2, std=4),
        }
        with loader_for(crops, 16, device, fields=fields) as loader:
            (batch,) = loader
        for row, ((y, x), (_, flipped)) in enumerate(zip(batch.origin, batch.flips, strict=True)):
            crop = expected[y : y + 3, x : x + length][:, :: -1 if flipped else 1]
            np.testing.assert_array_equal(batch["same"][row], crop)
            np.testing.assert_array_equal(batch["scaled"][row], (crop.astype("f8") - 2) / 4)
