import numpy as np
import pytest
import zarr

import damacy


@pytest.mark.parametrize("start", [0, 2**31 - 6, 2**31 - 2, 2**40])
def test_boxes_beyond_32_bits_are_read(tmp_path, start):
    array = zarr.create_array(tmp_path, shape=(2**41,), chunks=(16,), dtype="u1")
    array[start : start + 4] = [1, 2, 3, 4]
    with damacy.Pipeline(damacy.Config(samples_per_batch=1, sample_shape=(4,), device="cpu")) as p:
        p.push([damacy.Sample(tmp_path, [(start, start + 4)])])
        assert np.from_dlpack(p.pop()).tolist() == [[1, 2, 3, 4]]
