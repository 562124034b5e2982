"""One world for a source: spacing, levels, `within`, and what is drawn and read."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
from training_data import loader_for, ome_image, places, save
from world_data import assert_linear, assert_nearest, noise, places_of, pyramid, to_world

import damacy
from damacy import Field, InvalidArgument, RandomCrops, Tiles, Windows

PLANE = {("y", "x"): 180}
RAW_SCALE, RAW_AT = [8, 4, 4], [100, -50, 20]
LABEL_SCALE, LABEL_AT = [6, 5, 5], [141, 3.3, 77]


@pytest.fixture
def volume(tmp_path):
    """Levels that are not made of each other, so that a sample tells which was read."""
    raw = [noise((24, 64 >> level, 64 >> level), "u1", level) for level in range(3)]
    label = noise((20, 30, 32), "u8")
    in_microns = [[each / 1000 for each in values] for values in (LABEL_SCALE, LABEL_AT)]
    source = {
        "raw": pyramid(tmp_path / "raw", raw, "zyx", RAW_SCALE, RAW_AT, factor=[1, 2, 2]),
        "label": pyramid(tmp_path / "label", [label], "zyx", *in_microns, unit="micrometer"),
    }
    return source, raw, label


def on_level(matrix, level):
    size = np.array([1, 2**level, 2**level])
    return np.linalg.inv(to_world(size, (size - 1) / 2)) @ matrix


def on_label(matrix):
    return np.linalg.inv(to_world(LABEL_SCALE, LABEL_AT)) @ to_world(RAW_SCALE, RAW_AT) @ matrix


@pytest.mark.parametrize(
    ("options", "level"),
    [
        ({}, 0),
        ({"spacing": (3, 3, 3)}, 0),
        ({"spacing": {"z": 8, "y": 8, "x": 8}, "rotate": {("z", "x"): 180}, "flip": "y"}, 1),
        ({"spacing": (10, 15, 17), "within": "label", "turn": ("y", "x")}, 1),
        ({"spacing": {"y": 16, "x": 16}, "zoom": (0.9, 1.5), "rotate": PLANE}, 2),
    ],
    ids=str,
)
def test_fields_show_the_same_place_from_the_right_level(volume, device, options, level):
    source, raw, label = volume
    fields = {"raw": Field(dtype="f32"), "label": Field()}
    (batch,) = loader_for(RandomCrops(source, (5, 6, 6), 12, **options), 12, device, fields=fields)
    for row, matrix in enumerate(batch.transform):
        assert_linear(batch["raw"][row], raw[level], on_level(matrix, level))
        assert_nearest(batch["label"][row], label, on_label(matrix))
        inside = places_of(on_label(matrix), (5, 6, 6)).reshape(3, -1).T
        assert (inside >= -0.5).all() and (inside <= np.array(label.shape) - 0.5).all()


def test_samples_are_rigid_and_have_the_spacing(volume):
    rotate = {("z", "y"): 180, ("y", "x"): 30}
    crops = RandomCrops(volume[0], (4, 4, 4), 200, spacing=(7, 3, 5), rotate=rotate, zoom=(1, 2))
    (batch,) = loader_for(crops, 200)
    steps = np.diag(RAW_SCALE) @ batch.transform[:, :3, :3] / [7, 3, 5]
    zooms = np.linalg.det(steps) ** (-1 / 3)
    products = steps.transpose(0, 2, 1) @ steps * zooms[:, None, None] ** 2
    np.testing.assert_allclose(products, np.broadcast_to(np.eye(3), products.shape), atol=1e-9)
    assert 1 <= zooms.min() < 1.05 and 1.9 < zooms.max() <= 2


def test_within_keeps_windows_in_a_padded_array_or_in_one_that_is_no_field(volume):
    source, _, label = volume
    padded = {"raw": Field(), "label": Field(pad=0)}

    def corners(fields, **options):
        (batch,) = loader_for(RandomCrops(source, (2, 4, 4), 500, **options), 500, fields=fields)
        ends = on_label(batch.transform) @ np.array([[0, 0, 0, 1], [1, 3, 3, 1]]).T
        return ends[:, :3].min(axis=(0, 2)), np.array(label.shape) - 1 - ends[:, :3].max(
            axis=(0, 2)
        )

    assert (corners(padded)[0] < -3).all()
    for fields in padded, {"raw": Field()}:
        assert (np.abs(corners(fields, within="label")) < 1.6).all()
        assert (np.array(corners(fields, within="label")) >= -0.5).all()


def test_within_holds_on_an_axis_of_which_fields_take_only_offsets(tmp_path):
    source = {
        "raw": pyramid(tmp_path / "a", [noise((12, 9, 9))], "zyx", [4, 2, 2]),
        "box": pyramid(tmp_path / "b", [noise((3, 9, 9))], "zyx", [4, 2, 2], [20, 0, 0]),
    }
    windows, raw = Windows(source, {"y": 9, "x": 9}, within="box"), Field(offsets={"z": [-1, 1]})
    for fields in {"raw": raw}, {"raw": raw, "box": Field(offsets={"z": 0}, pad=0)}:
        (batch,) = loader_for(windows, 12, fields=fields)
        assert sorted(batch.origin[:, 0]) == [5, 6, 7]


def test_rotated_corners_stay_within_an_array_that_is_no_field(volume):
    source, _, label = volume
    options, fields = {"within": "label", "rotate": PLANE}, {"raw": Field(pad=0)}
    (batch,) = loader_for(RandomCrops(source, (2, 20, 20), 200, **options), 200, fields=fields)
    reached = np.hstack(
        [places_of(on_label(m), (2, 20, 20)).reshape(3, -1) for m in batch.transform]
    )
    margins = np.array([reached.min(axis=1), np.array(label.shape) - 1 - reached.max(axis=1)])
    assert (margins >= -0.5).all() and (margins < 1.6).all()
    for side, message in (30, "give 'label' a field and"), (50, "is 38 output voxels long"):
        with pytest.raises(InvalidArgument, match=message):
            loader_for(RandomCrops(source, (2, side, side), 4, **options), fields=fields)


def test_tiles_within_a_label_at_its_spacing_give_its_voxels(volume):
    source, _, label = volume
    tiles = Tiles(source, (8, 16, 16), spacing=LABEL_SCALE, within="label")
    (batch,) = loader_for(tiles, 64)
    whole = np.zeros_like(label)
    for tile, (z, y, x) in zip(batch["label"], batch.origin - batch.origin[0], strict=True):
        whole[z : z + 8, y : y + 16, x : x + 16] = tile
    np.testing.assert_array_equal(whole, label)


@pytest.mark.parametrize("placement", [{}, {"translation": [3, 3], "centred": True}], ids=str)
def test_a_spacing_that_a_level_has_is_a_plain_crop_of_it(tmp_path, placement):
    values = noise((32, 40))
    image = ome_image(tmp_path, values, "yx", levels=3, scale=[0.1, 0.1], **placement)
    with loader_for(Windows(image, (4, 4), 3, spacing=(0.2, 0.2)), 64) as loader:
        (batch,) = loader
        assert not loader._layout.resampler
    assert len(batch.origin) == 5 * 6
    for got, (y, x), matrix in zip(batch["image"], batch.origin, batch.transform, strict=True):
        np.testing.assert_array_equal(got, values[::2, ::2][y : y + 4, x : x + 4])
        centre = 0.5 * bool(placement)
        np.testing.assert_allclose(matrix, to_world([2, 2], [2 * y + centre, 2 * x + centre]))


def test_the_transformations_of_an_image_apply_after_those_of_its_levels(tmp_path):
    values, label = noise((40, 40)), noise((20, 20), "u8")
    shared = [{"type": "scale", "scale": [3, 3]}, {"type": "translation", "translation": [7, -9]}]
    placement = {"scale": [1, 1], "translation": [2, 2], "centred": True, "shared": shared}
    source = {
        "raw": ome_image(tmp_path / "a", values, "yx", levels=3, **placement),
        "label": pyramid(tmp_path / "b", [label], "yx", [5, 5], [20.7, 4.1]),
    }
    (batch,) = loader_for(RandomCrops(source, (5, 5), 4, spacing=(7, 7), rotate=PLANE))
    for row, matrix in enumerate(to_world([3, 3], [13, -3]) @ batch.transform):
        on_second = np.linalg.inv(to_world([6, 6], [14.5, -1.5])) @ matrix
        assert_linear(batch["raw"][row], values[::2, ::2], on_second)
        on_box = np.linalg.inv(to_world([5, 5], [20.7, 4.1])) @ matrix
        assert_nearest(batch["label"][row], label, on_box)


def test_sources_in_other_units_and_sizes_get_one_spacing(tmp_path):
    values = [noise((40, 40), seed=1), noise((90, 70), seed=2)]
    sources = [
        pyramid(tmp_path / "a", values[:1], "yx", [500, 700]),
        pyramid(tmp_path / "b", values[1:], "yx", [0.2, 0.3], unit="micrometer"),
    ]
    fields = {"image": Field(mean=[[1], [50]], std=[[2], [4]])}
    (batch,) = loader_for(RandomCrops(sources, (8, 8), 20, spacing=(600, 600)), 20, fields=fields)
    assert set(batch.source) == {0, 1}
    for got, source, matrix in zip(batch["image"], batch.source, batch.transform, strict=True):
        np.testing.assert_allclose(np.diag(matrix)[:2], [[1.2, 6 / 7], [3, 2]][source])
        assert_linear(got, (values[source] - [1, 50][source]) / [2, 4][source], matrix)


@pytest.mark.parametrize("has_scale_of_one", [False, True])
def test_a_reference_without_a_voxel_size_takes_that_of_its_image(tmp_path, has_scale_of_one):
    label, path = noise((40, 40), "u8"), tmp_path / "a"
    source = {
        "label": ome_image(path, label, "yx") if has_scale_of_one else save(path, label),
        "raw": pyramid(tmp_path / "b", [noise((40, 40))], "yx", [6, 3]),
    }
    for options, steps in (
        ({"spacing": (12, 12)}, [[2, 0], [0, 4]]),
        ({"rotate": {(0, 1): (90, 90)}}, [[0, 0.5], [-2, 0]]),
    ):
        (batch,) = loader_for(RandomCrops(source, (4, 4), 1, **options))
        np.testing.assert_allclose(batch.transform[0, :2, :2], steps)


def bands(path, name, values, size, dims=("y", "x"), **attributes):
    (y, x), (rows, columns) = dims, values.shape[-2:]
    labels = {
        y: (y, 5_000_000 - size * (np.arange(rows) + 0.5), attributes),
        x: (x, 600_000 + size * (np.arange(columns) + 0.5), attributes),
    }
    xarray.Dataset({name: (("t", y, x), values)}, labels).to_zarr(path, consolidated=False)
    return f"{path}/{name}"


def test_bands_line_up_by_their_coordinates(tmp_path):
    red, swir = noise((2, 36, 36), "u2", 1), noise((2, 18, 18), "u2", 2)
    source = {
        "red": bands(tmp_path / "a", "red", red, 10),
        "swir": bands(tmp_path / "b", "swir", swir, 20),
    }
    fields = {"both": Field(["red", "swir"], dtype="f32")}
    on_swir = np.linalg.inv(to_world([1, 2, 2], [0, 0.5, 0.5]))
    window = {"y": 8, "x": 8}
    for sampler in (
        Tiles(source, window),
        Tiles(source, {}),
        RandomCrops(source, window, 5, spacing={"y": 15, "x": 15}, rotate=PLANE),
    ):
        (batch,) = loader_for(sampler, 32, fields=fields)
        for got, matrix in zip(batch["both"], batch.transform, strict=True):
            assert_linear(got[0], red, matrix)
            assert_linear(got[1], swir, on_swir @ matrix)
    assert np.linalg.det(matrix) == pytest.approx(1.5**2)


def test_an_axis_that_is_taken_whole_is_resampled_beside_a_cropped_one(volume):
    source, _, label = volume
    label = label[:12]
    source["label"] = pyramid(source["label"] + "2", [label], "zyx", [16, 5, 5], [104, 3.3, 77])
    (batch,) = loader_for(RandomCrops(source, (None, 6, 6), 2), 2)
    assert batch["raw"].shape == batch["label"].shape == (2, 24, 6, 6)
    on_ours = np.linalg.inv(to_world([16, 5, 5], [104, 3.3, 77])) @ to_world(RAW_SCALE, RAW_AT)
    assert_nearest(batch["label"][0], label, on_ours @ batch.transform[0])


def test_coordinates_in_metres_place_arrays_on_axes_of_any_name_and_beside_ome_zarr(tmp_path):
    fine, coarse = noise((2, 36, 36), seed=1), noise((2, 18, 18), seed=2)
    on_coarse, dims = np.linalg.inv(to_world([1, 2, 2], [0, 0.5, 0.5])), ("north", "east")
    place = [1, -0.01, 0.01], [0, 4999.995, 600.005]
    for number, attributes in enumerate([{"units": "m"}, {}]):
        folder = tmp_path / str(number)
        named = [bands(folder / "a", "v", fine, 10, dims, **attributes)]
        named += [bands(folder / "b", "v", coarse, 20, dims, **attributes)]
        mixed = [pyramid(folder / "c", [fine], "tyx", *place, unit="kilometer")]
        mixed += [bands(folder / "d", "v", coarse, 20, **attributes)]
        for a, b in named, mixed:
            crops = RandomCrops({"a": a, "b": b}, (1, 8, 8), 1)
            if attributes:
                (batch,) = loader_for(crops)
                assert_linear(batch["b"][0], coarse, on_coarse @ batch.transform[0])
            else:
                with pytest.raises(InvalidArgument, match="would not be aligned"):
                    loader_for(crops)


@pytest.mark.parametrize(("marker", "version"), [(-9999, 2), (-9999, 3), (0, 2), (0, 3)])
def test_a_marker_of_missing_values_is_not_interpolated_unasked(tmp_path, marker, version):
    values = np.where(noise((30, 30)) > 80, np.nan, 1).astype("f4")
    xarray.Dataset({"v": (("y", "x"), values)}).to_zarr(
        tmp_path, encoding={"v": {"_FillValue": marker}}, zarr_format=version, consolidated=False
    )
    crops = RandomCrops(str(tmp_path / "v"), (8, 8), 4, rotate=PLANE)
    with pytest.raises(InvalidArgument, match=f"has {marker} for a missing value"):
        loader_for(crops)
    for field in Field(interpolate="nearest"), Field(decode_cf=True, missing=marker):
        (batch,) = loader_for(crops, fields={"image": field})
        assert set(np.unique(batch["image"])) == {marker, 1}


def test_a_whole_voxel_shift_keeps_its_bits_beside_a_field_that_is_resampled(tmp_path):
    values = noise((20, 20), "u4").view("f4").copy()
    values.view("u4")[::2] |= 0x7FC00000  # NaN, with payloads
    source = {
        "a": pyramid(tmp_path / "a", [values], "yx", [1, 1]),
        "b": pyramid(tmp_path / "b", [noise((10, 10))], "yx", [2, 2], [0.5, 0.5]),
    }
    (batch,) = loader_for(RandomCrops(source, (6, 6), 8, flip="x", turn=("y", "x")), 8)
    for got, matrix in zip(batch["a"], batch.transform, strict=True):
        assert_nearest(got.view("u4"), values.view("u4"), matrix)


@pytest.mark.parametrize(("shape", "first"), [((3, 4), 0), ({"y": 3}, 4)], ids=str)
def test_an_array_that_is_shifted_by_part_of_a_voxel_is_resampled(tmp_path, shape, first):
    values = noise((9, 12))
    shift = first + 0.25
    source = {
        "a": pyramid(tmp_path / "a", [values], "yx", [2, 2]),
        "b": pyramid(tmp_path / "b", [values], "yx", [2, 2], [0, 2 * shift]),
    }
    (batch,) = loader_for(Tiles(source, shape), 32)
    assert batch.origin[:, 1].min() == first
    for a, b, matrix in zip(batch["a"], batch["b"], batch.transform, strict=True):
        assert_nearest(a, values, matrix)
        assert_linear(b, values, to_world([1, 1], [0, -shift]) @ matrix)


def test_views_and_offsets_compose_with_a_rotation(tmp_path):
    values = noise((6, 60, 90))
    stored = damacy.open(pyramid(tmp_path, [values], "tyx", [1, 2, 1]))
    view = stored.levels[0].isel(y=slice(50, 5, -1), x=slice(3, None, 2))
    fields = {
        "now": Field("image", offsets={"t": 0}),
        "wide": Field("image", offsets={"t": 2, "y": range(-4, 10, 2), "x": range(-3, 9)}, pad=5),
    }
    crops = RandomCrops(view, {"t": 1, "y": 6, "x": 6}, 8, rotate=PLANE, flip="x")
    (batch,) = loader_for(crops, 8, fields=fields)
    seen = values[:, 50:5:-1, 3::2]
    for row, matrix in enumerate(batch.transform):
        assert_linear(batch["now"][row][None], seen, matrix)
        assert_linear(batch["wide"][row][None], seen, matrix @ to_world([1, 2, 1], [2, -4, -3]), 5)


@pytest.mark.parametrize("first", [0, 2])
def test_a_strided_view_meets_a_level_that_has_its_voxels(tmp_path, first):
    values = noise((32, 40))
    fine, coarse = damacy.open(ome_image(tmp_path, values, "yx", levels=2)).levels
    view = fine.isel(y=slice(first, None, 2), x=slice(None, None, 2))
    (batch,) = loader_for(RandomCrops({"a": view, "b": coarse}, (4, 4), 20), 20)
    np.testing.assert_array_equal(batch["b"], batch["a"])


@pytest.mark.parametrize(("first", "level"), [(12, 2), (10, 1), (9, 0)])
def test_a_view_of_an_image_reads_a_level_whose_voxels_it_does_not_cut(volume, first, level):
    source, raw, _ = volume
    view = damacy.open(source["raw"]).isel(y=slice(first, first + 32))
    tiles = Tiles(view, {}, spacing={"y": 16, "x": 16})
    (batch,) = loader_for(tiles, fields={"image": Field(dtype="f32")})
    assert batch["image"].shape == (1, 24, 8, 16)
    np.testing.assert_allclose(batch.transform[0, 1], [0, 4, 0, 1.5])
    on_whole = to_world([1, 1, 1], [0, first, 0]) @ batch.transform[0]
    assert_linear(batch["image"][0], raw[level], on_level(on_whole, level))


def test_a_level_that_is_absent_is_named_and_one_that_is_damaged_raises(volume, caplog):
    source, raw, _ = volume
    tiles, level = Tiles(source["raw"], {}, spacing={"y": 16, "x": 16}), Path(source["raw"], "2")
    (level / ".zarray").write_text("{")
    with pytest.raises(damacy.DecodeError, match="raw/2"):
        loader_for(tiles)
    (batch,) = loader_for(Tiles(source["raw"], {}, spacing={"y": 8, "x": 8}))
    np.testing.assert_array_equal(batch["image"][0], raw[1])
    assert not caplog.text
    shutil.rmtree(level)
    (batch,) = loader_for(tiles, fields={"image": Field(dtype="f32")})
    assert_linear(batch["image"][0], raw[1], on_level(batch.transform[0], 1))
    assert "1 coarser levels are missing" in caplog.text


def test_statistics_for_each_slice_are_refused_where_slices_are_resampled(volume):
    crops = RandomCrops(volume[0]["raw"], (3, 4, 4), 4, spacing={"z": 5})
    with pytest.raises(InvalidArgument, match="for each place on axis 'z', which is resampled"):
        loader_for(crops, fields={"image": Field(channel_axis="z", mean=[1, 2, 3])})
    (batch,) = loader_for(crops, fields={"image": Field(channel_axis="z", mean=2)})
    assert_linear(batch["image"][0], volume[1][0] - 2.0, batch.transform[0])


def test_transform_of_plain_crops_has_their_flips_and_turns(tmp_path):
    values = noise((5, 20, 20), "i4")
    crops = RandomCrops(save(tmp_path, values), (None, 6, 6), 32, flip=(0, 2), turn=(2, 1))
    (batch,) = loader_for(crops, 32)
    for got, matrix in zip(
        batch["image"], pickle.loads(pickle.dumps(batch)).transform, strict=True
    ):
        assert_nearest(got, values, matrix)


def test_foreground_is_in_each_rotated_crop(tmp_path):
    mask = np.zeros((40, 40), "u1")
    mask[19:22, 14:17] = 1
    source = {
        "image": pyramid(tmp_path / "a", [noise((100, 100))], "yx", [1, 1]),
        "mask": pyramid(tmp_path / "b", [mask], "yx", [2, 2], [10.3, 20]),
    }
    options = {"spacing": (0.7, 0.7), "rotate": PLANE, "zoom": (0.7, 1.4), "foreground": "mask"}
    (batch,) = loader_for(RandomCrops(source, (8, 24), 200, **options), 200)
    assert batch["mask"].any(axis=(1, 2)).all()
    assert len(np.unique(batch.origin, axis=0)) > 100


@pytest.mark.parametrize(
    ("shape", "size", "spacing"),
    [((4, 4), 1, 0.7), ((1, 2), 1, 0.7), ((1, 2), 1, 0.3), ((3, 4), 3, 2.4)],
    ids=str,
)
def test_foreground_is_in_each_crop_with_a_spacing(tmp_path, shape, size, spacing):
    mask = np.zeros((60, 60), "u1")
    mask[21 : 21 + size, 33 : 33 + size] = 1
    source = {"mask": pyramid(tmp_path, [mask], "yx", [1, 1])}
    crops = RandomCrops(source, shape, 400, spacing=(spacing, spacing), foreground="mask")
    (batch,) = loader_for(crops, 400)
    assert batch["mask"].any(axis=(1, 2)).all()


@pytest.mark.parametrize(
    ("days", "fits"),
    [
        (range(0, 12, 3), True),
        (range(2, 12, 3), True),
        (range(6), False),
        (range(1, 12), False),
        (range(5, 8), False),
    ],
    ids=str,
)
def test_a_mask_is_stretched_only_over_its_own_dates(tmp_path, days, fits):
    source = {}
    for name, its_days in ("image", range(12)), ("mask", days):
        values = np.zeros((len(its_days), 4), "u1")
        values[-1] = 1
        dates = np.datetime64("2020-01-01", "ns") + np.array(its_days) * np.timedelta64(1, "D")
        data = xarray.Dataset({"v": (("time", "x"), values)}, {"time": dates})
        data.to_zarr(tmp_path / name, consolidated=False)
        source[name] = str(tmp_path / name / "v")
    crops, fields = RandomCrops(source, (1, 4), 50, foreground="mask"), {"image": Field()}
    if fits:
        (batch,) = loader_for(crops, 50, fields=fields)
        assert set(batch.origin[:, 0]) == {9, 10, 11}
    else:
        with pytest.raises(InvalidArgument, match="has other labels, from 2020-01-0"):
            loader_for(crops, fields=fields)


@pytest.mark.parametrize("order", [1, -1])
def test_a_mask_that_is_no_field_lies_where_its_coordinates_say(tmp_path, order):
    mask = np.zeros((1, 10, 10), "u1")
    mask[0, 2, 3] = 1
    source = {
        "image": bands(tmp_path / "a", "v", noise((1, 100, 100)), 10),
        "mask": damacy.open(bands(tmp_path / "b", "v", mask, 20)).isel(y=slice(None, None, order)),
    }
    crops = RandomCrops(source, (1, 1, 1), 50, foreground="mask")
    (batch,) = loader_for(crops, 50, fields={"image": Field()})
    assert set(map(tuple, batch.origin[:, 1:])) == {(4, 6), (4, 7), (5, 6), (5, 7)}


def test_only_the_chunks_that_a_sample_touches_are_read(tmp_path):
    source = save(tmp_path, noise((200, 200), "u1"), (8, 8))
    fields = {"image": Field(dtype="f32")}
    for seed in range(4):
        crops = RandomCrops(source, (20, 100), 1, seed=seed, rotate={(0, 1): (30, 60)})
        with loader_for(crops, 1, fields=fields) as loader:
            (batch,) = loader
            read = loader.stats().chunks_to_load
        first = np.floor(places_of(batch.transform[0], (20, 100))).reshape(2, -1).T
        taps = np.concatenate([first + corner for corner in np.ndindex(2, 2)]) // 8
        touched, bounding = len(np.unique(taps, axis=0)), (np.ptp(taps, axis=0) + 1).prod()
        assert touched <= read <= touched + 2 < bounding / 2


def test_draws_depend_on_seed_epoch_and_index_alone(volume):
    def crops(**options):
        return RandomCrops(volume[0], (4, 4, 4), 12, **{"rotate": PLANE, "zoom": (1, 2)} | options)

    def transforms(loader):
        return np.concatenate([batch.transform for batch in loader])

    loader, resumed = loader_for(crops(), 4), loader_for(crops(), 3)
    first, second = transforms(loader), transforms(loader)
    assert not np.allclose(first[:, :3, :3], second[:, :3, :3])
    loader.set_epoch(1)
    next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    resumed.load_state_dict(state)
    np.testing.assert_array_equal(transforms(resumed), second[4:])
    for other in {"zoom": (1, 3)}, {"spacing": {"z": 8.01}}, {"rotate": {("y", "x"): 90}}:
        with pytest.raises(InvalidArgument, match="the state"):
            loader_for(crops(**other), 4).load_state_dict(state)


def test_no_rotation_and_a_zoom_of_one_change_nothing(tmp_path):
    source = save(tmp_path, noise((20, 20)))
    plain = loader_for(RandomCrops(source, (4, 4), 8))
    idle = loader_for(RandomCrops(source, (4, 4), 8, rotate={(0, 1): 0}, zoom=1))
    assert plain.state_dict() == idle.state_dict() and places(plain) == places(idle)


@pytest.mark.parametrize(
    ("options", "field", "message"),
    [
        ({"rotate": PLANE, "zoom": 0.1}, {}, "spans up to 31 voxels on axis 'z'"),
        ({"rotate": {("y", "y"): 5}}, {}, "names one axis twice"),
        ({"rotate": {("y", "w"): 5}}, {}, "names the axis 'w'"),
        ({"zoom": 2}, {"select": {"z": 1}}, "selects stored indices on axis 'z'"),
        ({"zoom": 2}, {"interpolate": "linear", "dtype": "i64"}, "cannot be interpolated"),
        ({"zoom": 2, "flip": "x"}, {"offsets": {"x": range(9)}}, "is not centred"),
        ({"zoom": 1e-3}, {"pad": 0}, r"boxes of up to \(.*2\*\*31"),
        ({"spacing": {"x": 1e4}}, {}, "0.0256 output voxels long"),
        ({"within": "cells"}, {}, "no array named 'cells'"),
    ],
    ids=str,
)
def test_what_does_not_fit_the_data_is_refused(volume, options, field, message):
    crops = RandomCrops(volume[0], (4, 6, 6), 4, **options)
    with pytest.raises(damacy.DamacyError, match=message):
        loader_for(crops, fields={"raw": Field(**field)})


@pytest.mark.parametrize("spacing", [5e-324, 1e308])
def test_a_spacing_past_all_counting_is_refused(volume, spacing):
    with pytest.raises(InvalidArgument, match="check the spacing"):
        loader_for(RandomCrops(volume[0], (2, 2, 2), 4, spacing={"x": spacing}))


def test_spacing_needs_a_size_and_zoom_needs_its_axes(tmp_path):
    bare = save(tmp_path / "a", noise((8, 30, 30)))
    with pytest.raises(InvalidArgument, match="does not say how large its voxels are"):
        loader_for(Tiles(bare, (1, 4, 4), spacing={1: 2}))
    with pytest.raises(InvalidArgument, match="not clear which axes"):
        loader_for(RandomCrops(bare, (8, 4, 4), 4, zoom=2))
    (batch,) = loader_for(RandomCrops(bare, (8, 4, 4), 4, zoom={(1, 2): 2}))
    assert np.diag(batch.transform[0]).tolist() == [1, 0.5, 0.5, 1]
    sheared = ome_image(tmp_path / "b", noise((9, 9)), "yx", shared=[{"type": "affine"}])
    with pytest.raises(InvalidArgument, match=r"transformation \('affine'\)"):
        loader_for(Tiles(sheared, (4, 4), spacing=(2, 2)))


@pytest.mark.parametrize(
    "options",
    [
        *({"spacing": each} for each in (8, (0, 1), {"x": np.nan}, "88")),
        *({"rotate": each} for each in (90, {"y": 5}, {(0, 1): (5, 1)}, {(0, 1): -5})),
        *({"zoom": each} for each in (0, (2, 1), (1, np.inf), {}, {(): 2}, "2")),
        {"spacing": np.array(2.0)},
        {"zoom": np.array(2.0)},
        {"rotate": {(0, 1): 1e308}},
        {"within": 3},
    ],
    ids=str,
)
def test_malformed_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must"):
        RandomCrops("a", (4, 4), 4, **options)
