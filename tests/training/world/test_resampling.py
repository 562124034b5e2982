"""Rotated and zoomed crops, against scipy.ndimage.affine_transform."""

import itertools

import numpy as np
import pytest
from training_data import loader_for, save
from world_data import assert_linear, assert_nearest, linear, noise, places_of, pyramid

import damacy
from damacy import Field, RandomCrops

STORED = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "?"]
PADS = [None, 1, "edge", "reflect", "wrap"]


@pytest.mark.parametrize("seed", range(len(STORED)))
def test_samples_match_scipy(tmp_path, device, seed):
    rng = np.random.default_rng(seed)
    dims = "zyx"[seed // 3 % 2 :]
    scale, shape = rng.uniform(1, 1.5, len(dims)), tuple(rng.integers(4, 10, len(dims)).tolist())
    shape = (*shape[:-2], shape[-1], shape[-1]) if seed % 2 else shape
    values = noise(rng.integers(34, 40, len(dims)), STORED[seed], seed)
    image = pyramid(tmp_path / "a", [values], dims, scale, chunks=int(rng.integers(9, 20)))
    planes = list(itertools.combinations(dims, 2))[seed % 3 if len(dims) == 3 else 0 :]
    rotate = {plane: [180, (10, 50)][rng.integers(2)] for plane in planes}
    fields = {}
    for pad in PADS if seed % 4 == 0 else PADS[1:]:
        fields[f"linear {pad}"] = Field("image", dtype=["f32", "f64"][seed % 2], pad=pad)
        fields[f"nearest {pad}"] = Field("image", pad=pad, interpolate="nearest")
    moves = {"flip": tuple(dims[:2]), "turn": ("y", "x") * (seed % 2)}
    crops = RandomCrops(image, shape, 7, seed=seed, rotate=rotate, zoom=(0.7, 1.4), **moves)
    with loader_for(crops, 3, device, fields=fields) as loader:
        batches = list(loader)
    assert [len(batch.index) for batch in batches] == [3, 3, 1]
    for batch in batches:
        for (name, field), (row, matrix) in itertools.product(
            fields.items(), enumerate(batch.transform)
        ):
            check = assert_linear if name.startswith("linear") else assert_nearest
            check(batch[name][row], values, matrix, field.pad)
            if field.pad is None:
                places = places_of(matrix, shape).reshape(len(dims), -1).T
                assert (places > -1e-6).all() and (places < np.array(values.shape) - 1 + 1e-6).all()


@pytest.mark.parametrize(
    ("stored", "dtype", "rounding"),
    [
        ("u1", "u8", 0.5),
        ("i2", "i32", 0.5),
        ("i4", "i32", 0.5),
        ("f4", "f16", 0.04),
        ("i1", "bf16", 0.5),
    ],
)
def test_linear_outputs_of_other_types_are_rounded(tmp_path, device, stored, dtype, rounding):
    values = noise((30, 30), stored)
    crops = RandomCrops(save(tmp_path / "a", values), (8, 12), 4, rotate={(0, 1): 180})
    fields = {"image": Field(dtype=dtype, interpolate="linear", pad=3)}
    (batch,) = loader_for(crops, 4, device, fields=fields)
    for got, matrix in zip(batch["image"], batch.transform, strict=True):
        assert_linear(got, values, matrix, 3, rounding)


def test_large_samples_in_several_waves_match_scipy(tmp_path, device):
    values = noise((40, 200, 200), "u2")
    source = save(tmp_path / "a", values, (16, 32, 32))
    crops = RandomCrops(source, (16, 64, 60), 8, rotate={(1, 2): 180}, zoom=(0.7, 1.4))
    fields = {"image": Field(dtype="f32")}
    with loader_for(crops, 2, device, fields=fields, max_chunks_per_wave=16) as loader:
        for batch in list(loader):
            for got, matrix in zip(batch["image"], batch.transform, strict=True):
                assert_linear(got, values, matrix)
        assert loader.stats().waves_emitted > 8


@pytest.mark.parametrize("dims", ["czyx", "zyxc"])
def test_channels_are_scaled_flipped_and_never_mixed(tmp_path, device, dims):
    values = noise([3 if axis == "c" else 24 for axis in dims], "u2")
    source = save(tmp_path / "a", values, dims=list(dims))
    crops = RandomCrops(
        source,
        dict.fromkeys("zyx", 6),
        6,
        rotate={("y", "x"): 90},
        zoom=(0.8, 1.2),
        flip=("c", "z"),
    )
    mean, std = np.array([10.0, 2000, 30000]), np.array([2.0, 3, 4])
    (batch,) = loader_for(crops, 6, device, fields={"image": Field(mean=mean, std=std, pad=-7)})
    along = [-1 if axis == "c" else 1 for axis in dims]
    scaled = (values - mean.reshape(along)) / std.reshape(along)
    assert batch.flips[:, dims.index("c")].any()
    for got, matrix in zip(batch["image"], batch.transform, strict=True):
        assert_linear(got, scaled, matrix, -7)


def test_a_voxel_that_takes_anything_from_a_missing_one_is_missing(tmp_path, device):
    values = noise((3, 30, 30), "i2") // 4
    values[1, ::5, ::4] = -32767
    source = save(tmp_path / "a", values, dims=["t", "y", "x"], attributes={"_FillValue": -32767})
    crops = RandomCrops(source, {"y": 12, "x": 12}, 4, rotate={("y", "x"): 180})
    fields = {
        "marked": Field("image", decode_cf=True),
        "filled": Field("image", decode_cf=True, missing=-1e6),
    }
    (batch,) = loader_for(crops, 4, device, fields=fields)
    for row, matrix in enumerate(batch.transform):
        is_missing = linear(values == -32767, matrix, (3, 12, 12)) > 0
        assert is_missing[1].any() and not is_missing[[0, 2]].any()
        np.testing.assert_array_equal(np.isnan(batch["marked"][row]), is_missing)
        wanted = np.where(is_missing, -1e6, linear(values, matrix, (3, 12, 12)))
        np.testing.assert_allclose(batch["filled"][row], wanted, atol=1)


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
def test_a_pad_of_nan_stays_apart_from_missing_values(tmp_path, device, dtype):
    values = noise((9, 12, 12), "f4")
    values[::4, ::5, ::4] = np.nan, -np.nan, np.nan
    warps = {"rotate": {(1, 2): 180}, "zoom": {(0, 1, 2): 0.9}}
    crops = RandomCrops(save(tmp_path / "a", values), values.shape, 4, **warps)
    fields = {"image": Field(dtype=dtype, pad=np.nan, missing=-1000)}
    (batch,) = loader_for(crops, 4, device, fields=fields)
    for got, matrix in zip(batch["image"], batch.transform, strict=True):
        is_pad = linear(np.zeros(values.shape), matrix, got.shape, 1) > 0
        is_missing = (linear(np.isnan(values), matrix, got.shape, 0) > 0) & ~is_pad
        assert is_pad.any() and is_missing.any()
        np.testing.assert_array_equal(np.isnan(got), is_pad)
        np.testing.assert_array_equal(got == -1000, is_missing)


def test_a_right_angle_moves_voxels_as_rot90_does(tmp_path, device):
    values = noise((20, 20))
    values[::3, ::3] = np.inf
    crops = RandomCrops(save(tmp_path / "a", values), (8, 8), 4, rotate={(0, 1): (90, 90)})
    (batch,) = loader_for(crops, 4, device)
    for got, (y, x) in zip(batch["image"], batch.origin, strict=True):
        np.testing.assert_array_equal(got, np.rot90(values[y : y + 8, x : x + 8]))


def test_a_damaged_chunk_spoils_no_other_sample(tmp_path, safe_device):
    values = noise((64, 64), "u2")
    source = save(tmp_path / "a", values, (8, 8))
    (tmp_path / "a/c/3/3").write_bytes(b"not a chunk")
    crops = RandomCrops(source, (12, 12), 24, rotate={(0, 1): 180})
    fields = {"image": Field(dtype="f32")}
    batches = list(loader_for(crops, 4, safe_device, fields=fields, on_error="skip"))
    assert any(batch.skipped for batch in batches)
    for batch in batches:
        for got, matrix in zip(batch["image"], batch.transform, strict=True):
            assert_linear(got, values, matrix)


def test_the_scratch_is_inside_the_budget(tmp_path, device):
    source = save(tmp_path / "a", noise((8, 8), "u1"))
    crops = RandomCrops(source, (256, 256), 4, rotate={(0, 1): 180}, zoom=0.25)
    options = {"fields": {"image": Field(pad=0)}}
    with pytest.raises(damacy.BudgetExceeded, match=r"boxes of up to 83\d{5} bytes"):
        loader_for(crops, 4, device, max_gpu_memory_bytes=8 << 20, **options)
    with loader_for(crops, 4, device, max_gpu_memory_bytes=16 << 20, **options) as loader:
        assert next(iter(loader))["image"].shape == (4, 256, 256)
        assert 12 << 20 < loader.stats().gpu_bytes_committed <= 16 << 20
