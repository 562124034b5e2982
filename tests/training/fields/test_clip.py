"""`Field(clip=...)`, against NumPy."""

import numpy as np
import pytest
from training_data import loader_for, save

import damacy
from damacy import Field, Tiles
from damacy.dtype import NUMPY_DTYPES, Dtype


@pytest.mark.parametrize("output", ["f32", "f64", "f16", "bf16"])
def test_values_are_clipped_after_decoding_and_before_normalising(device, tmp_path, output):
    stored = np.arange(-30, 30, dtype="i2").reshape(6, 10)
    packing = {"scale_factor": -0.5, "add_offset": 4, "missing_value": [-30, 29]}
    uri = save(tmp_path, stored, attributes=packing)
    options = {"mean": 2, "std": 4, "missing": 50, "pad": -60, "offsets": {1: range(11)}}
    fields = {"image": Field(decode_cf=True, clip=(-3, 8), dtype=output, **options)}
    (batch,) = loader_for(Tiles(uri, (6, 10)), 1, device, fields=fields)
    expected = ((stored * -0.5 + 4).clip(-3, 8) - 2) / 4
    expected[np.isin(stored, [-30, 29])] = 50
    expected = np.pad(expected, [(0, 0), (0, 1)], constant_values=-60)
    assert batch["image"].dtype == NUMPY_DTYPES[Dtype.coerce(output)]
    np.testing.assert_array_equal(batch["image"][0].astype("f8"), expected)


@pytest.mark.parametrize("clip", [(0, 2), (None, 2), (0, None), (-np.inf, 2), (1, 1)], ids=str)
def test_infinities_are_clipped_and_nan_stays(device, tmp_path, clip):
    values = np.float32([-np.inf, -1, 1.5, np.nan, 3, np.inf])
    fields = {"image": Field(clip=clip)}
    (batch,) = loader_for(Tiles(save(tmp_path, values), (6,)), 1, device, fields=fields)
    np.testing.assert_array_equal(batch["image"][0], values.clip(*clip))


def test_limits_may_differ_by_source_and_channel(device, tmp_path):
    values = np.arange(24, dtype="u1").reshape(3, 8)
    uris = [save(tmp_path / name, values, dims=["c", "x"]) for name in "ab"]
    low, high = np.array([[1], [3]]), np.array([5, 12, 20])
    fields = {"image": Field(clip=(low, high), std=[1, 2, 4])}
    (batch,) = loader_for(Tiles(uris, {"x": 8}), 2, device, fields=fields)
    expected = values.clip(low[..., None], high[:, None]) / [[1], [2], [4]]
    np.testing.assert_array_equal(batch["image"], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 3},
        {"clip": (1, 2, 3)},
        {"clip": (2, 1)},
        {"clip": (np.nan, 1)},
        {"clip": ("low", "high")},
        {"clip": ([0, 0], [1, 1, 1])},
        {"clip": (0, 1), "dtype": "int64"},
    ],
    ids=str,
)
def test_a_malformed_clip_is_refused(options):
    with pytest.raises(ValueError, match="clip"):
        Field(**options)


def test_a_clip_that_does_not_fit_the_data_is_refused(tmp_path):
    uri = save(tmp_path, np.ones((3, 4), "i2"), dims=["c", "x"], attributes={"add_offset": 9})
    with pytest.raises(damacy.InvalidArgument, match="decode_cf=True"):
        loader_for(Tiles(uri, {"x": 4}), fields={"image": Field(clip=(0, 1))})
    with pytest.raises(damacy.InvalidArgument, match=r"clip\[1\].*3 channels"):
        loader_for(Tiles(uri, {"x": 4}), fields={"image": Field(clip=(0, [1, 2]), decode_cf=True)})
