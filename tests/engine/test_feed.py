import itertools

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


class Counting:
    def __init__(self, uri):
        self.uri = uri

    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        self.count += 1
        if self.count > 200:
            raise StopIteration
        return damacy.Sample(self.uri, [(self.count - 1, self.count)])


def test_an_iterator_whose_iter_starts_it_again_is_started_once(tmp_path):
    zarr.create_array(tmp_path, data=np.arange(200, dtype="u1"))
    with damacy.Pipeline(damacy.Config(samples_per_batch=4, sample_shape=(1,), device="cpu")) as p:
        p.push(Counting(tmp_path))
        popped = [np.from_dlpack(batch).copy() for batch in itertools.islice(p, 51)]
    settings = {"sources": [tmp_path], "device": "cpu", "output": "numpy"}
    with damacy.Loader(Counting(tmp_path), 4, **settings) as loader:
        loaded = [batch["image"].copy() for batch in itertools.islice(loader, 51)]
    assert np.ravel(popped).tolist() == np.ravel(loaded).tolist() == list(range(200))
