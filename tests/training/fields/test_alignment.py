"""Arrays whose metadata says how they lie: axis names, scale, translation and channel names."""

import numpy as np
import pytest
import zarr
from training_data import loader_for, numbered, ome_image, save

import damacy
from damacy import Field, RandomCrops, Sample, Tiles

WORLD = np.arange(12 * 20 * 24, dtype="i4").reshape(12, 20, 24)


def only_batch(sampler, device=None, **options):
    with loader_for(sampler, 512, device, **options) as loader:
        (batch,) = loader
    return batch


@pytest.mark.parametrize("seed", range(6))
def test_shifted_arrays_give_the_same_places(device, tmp_path, seed):
    rng = np.random.default_rng(seed)
    size, sources, overlaps = rng.choice([0.1, 0.325, 8], 3), [], []
    for number in range(2):
        stage, source = rng.normal(size=3) * 1000, {}
        starts, stops = rng.integers(0, 4, (3, 3)), WORLD.shape - rng.integers(0, 4, (3, 3))
        for name, start, stop in zip("abc", starts, stops, strict=True):
            order, (unit, factor) = rng.permutation(3), [("nm", 1000), ("micrometer", 1)][seed % 2]
            unit, factor = (unit, factor) if name == "b" else ("micrometer", 1)
            order = order if (number, name) != (0, "a") else np.arange(3)
            source[name] = ome_image(
                tmp_path / f"{number}{name}",
                WORLD[tuple(map(slice, start, stop))].transpose(order),
                ["zyx"[axis] for axis in order],
                scale=(size * factor)[order],
                translation=((stage + start * size) * factor)[order],
                unit=unit,
            )
        sources.append(source)
        overlaps.append((starts[0], starts.max(axis=0), stops.min(axis=0)))
    crops = RandomCrops(sources, (5, 12, 16), 400, flip="x")
    batch = only_batch(crops, device)
    for number, (corner, low, stop) in enumerate(overlaps):
        origins = batch.origin[batch.source == number] + corner
        assert (origins.min(axis=0) == low).all()
        assert (stop - origins.max(axis=0) == (5, 12, 16)).all()
    for row, origin in enumerate(batch.origin):
        z, y, x = origin + overlaps[batch.source[row]][0]
        expected = WORLD[z : z + 5, y : y + 12, x : x + 16][
            ..., :: -1 if batch.flips[row, 2] else 1
        ]
        for name in "abc":
            np.testing.assert_array_equal(batch[name][row], expected)


@pytest.fixture
def boxed(tmp_path):
    """A label of a part of the image."""
    label = ome_image(tmp_path / "label", WORLD[3:9, 4:12, 8:20], translation=[3, 4, 8])
    return {"image": ome_image(tmp_path / "image", WORLD), "label": label}


def test_a_padded_label_lets_tiles_cover_the_image(boxed):
    batch = only_batch(
        Tiles(boxed, {"y": 20, "x": 12}), fields={"image": Field(), "label": Field(pad=-1)}
    )
    expected = np.full_like(WORLD, -1)
    expected[3:9, 4:12, 8:20] = WORLD[3:9, 4:12, 8:20]
    np.testing.assert_array_equal(np.dstack(batch["image"]), WORLD)
    np.testing.assert_array_equal(np.dstack(batch["label"]), expected)


def test_a_whole_axis_shrinks_to_what_the_arrays_share(boxed):
    batch = only_batch(Tiles(boxed, {"x": 6}))
    assert batch.origin.tolist() == [[3, 4, 8], [3, 4, 14]]
    for field in batch.values():
        np.testing.assert_array_equal(np.dstack(field), WORLD[3:9, 4:12, 8:20])


@pytest.mark.parametrize("pad", [None, -1])
def test_a_box_at_the_first_voxel_cuts_a_whole_axis_or_is_padded(tmp_path, pad):
    label = ome_image(tmp_path / "label", WORLD[:5, 4:], translation=[0, 4, 0])
    tiles = Tiles({"image": ome_image(tmp_path / "image", WORLD), "label": label}, {"y": 4})
    batch = only_batch(tiles, fields={"image": Field(), "label": Field(pad=pad)})
    assert batch["label"].shape[1] == batch["image"].shape[1] == (12 if pad else 5)
    np.testing.assert_array_equal(batch["label"][-1, :5], batch["image"][-1, :5])
    assert (batch["label"][:, 5:] == -1).all()


def test_axes_may_be_numbered_by_numpy(tmp_path):
    batch = only_batch(Tiles(save(tmp_path, WORLD), {np.int64(-1): 12}))
    np.testing.assert_array_equal(np.dstack(batch["image"]), WORLD)


def test_a_window_larger_than_the_overlap_is_refused(boxed):
    with pytest.raises(damacy.InvalidArgument, match=r"axis 'y'.*where it overlaps"):
        loader_for(Tiles(boxed, (2, 9, 2)))


def test_select_counts_in_each_array(boxed):
    fields = {"image": Field(select={"z": 5}), "label": Field(select={"z": 2})}
    batch = only_batch(Tiles(boxed, {"y": 4, "x": 4}), fields=fields)
    np.testing.assert_array_equal(batch["image"], batch["label"])
    with pytest.raises(damacy.InvalidArgument, match="index 5 of the first is index 2 of"):
        loader_for(Tiles(boxed, {"y": 4}), fields=dict.fromkeys(boxed, fields["image"]))


def test_a_translated_slice_does_not_broadcast(tmp_path):
    label = ome_image(tmp_path / "label", WORLD[7:8], translation=[7, 0, 0])
    batch = only_batch(
        RandomCrops({"a": ome_image(tmp_path / "a", WORLD), "b": label}, (1, 4, 4), 9)
    )
    np.testing.assert_array_equal(batch["a"], batch["b"])


def test_an_array_without_placement_goes_with_that_of_its_size(boxed, tmp_path):
    source = boxed | {"weight": save(tmp_path / "weight", WORLD[3:9, 4:12, 8:20])}
    batch = only_batch(RandomCrops(source, (2, 2, 2), 9))
    np.testing.assert_array_equal(batch["image"], batch["weight"])
    source["label"] = ome_image(tmp_path / "shifted", WORLD, translation=[0, 0, 1])
    source["weight"] = save(tmp_path / "whole", WORLD)
    with pytest.raises(damacy.InvalidArgument, match="whole does not say which it goes with"):
        loader_for(RandomCrops(source, (2, 2, 2), 9))


def test_a_translation_of_only_one_array_is_followed_and_logged(tmp_path, caplog):
    label = ome_image(tmp_path / "label", WORLD + 3, translation=[0, 0, 3])
    batch = only_batch(Tiles([{"a": ome_image(tmp_path / "a", WORLD), "b": label}] * 2, (4, 4, 4)))
    np.testing.assert_array_equal(batch["a"], batch["b"])
    assert caplog.text.count("label/0 has a translation") == 1


AFFINE = {"type": "affine", "affine": [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]]}


@pytest.mark.parametrize(
    ("label", "shape", "message"),
    [
        ({"scale": [2, 2, 4]}, (2, 2, 2), "how they line up on axis 'x'"),
        ({"scale": [2, 2, 4]}, {"y": 2}, "how they line up on axis 'x'"),
        ({"scale": [2, 2, -2]}, (2, 2, 2), "how they line up on axis 'x'"),
        ({"unit": "nanometer"}, (2, 2, 2), "how they line up on axis 'z'"),
        ({"unit": "furlong"}, (2, 2, 2), "cannot be compared"),
        ({"translation": [0, 0, 48]}, (2, 2, 2), "starts at its voxel 24, outside"),
        ({"translation": [0, 0, 1e308], "unit": "meter"}, (2, 2, 2), "would not be aligned"),
        ({"shared": [AFFINE]}, (2, 2, 2), r"transformation \('affine'\)"),
    ],
    ids=str,
)
def test_what_the_metadata_does_not_place_is_refused(tmp_path, label, shape, message):
    usual = {"scale": [2, 2, 2], "unit": "micrometer"}
    image = ome_image(tmp_path / "image", WORLD, **usual)
    label = ome_image(tmp_path / "label", WORLD, **usual | label)
    with pytest.raises(damacy.InvalidArgument, match=f"{message}.*without_placement"):
        loader_for(Tiles({"a": image, "b": label}, shape))
    by_index = damacy.open(label).levels[0].without_placement()
    batch = only_batch(RandomCrops({"a": image, "b": by_index}, shape, 4))
    np.testing.assert_array_equal(batch["a"], batch["b"])


def test_a_scale_of_1_that_may_be_a_default_is_not_resampled(tmp_path):
    image = ome_image(tmp_path / "image", WORLD, scale=[1, 0.5, 0.5], translation=[0, 0, 0])
    with pytest.raises(damacy.InvalidArgument, match="how they line up on axis 'y'"):
        loader_for(Tiles({"a": image, "b": ome_image(tmp_path / "label", WORLD)}, (2, 2, 2)))


def test_a_smaller_array_needs_a_translation_to_count_as_a_part(tmp_path):
    image = ome_image(tmp_path / "image", WORLD)
    label = ome_image(tmp_path / "label", WORLD[:, ::2, ::2], translation=[0, 0, 0])
    with pytest.raises(damacy.InvalidArgument, match="would not be aligned on axis 'y'"):
        loader_for(Tiles({"a": image, "b": label}, (2, 2, 2)))


REAL = {"scale": [2, 0.325, 0.325], "unit": "micrometer"}


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize(
    ("image", "path", "label"),
    [
        (REAL, "label", {}),
        (REAL, "image/labels/cells", {"unit": "micrometer"}),
        (REAL, "label", REAL | {"scale": [2, 0.32499998, 0.3251]}),
        (REAL | {"translation": [0, 0, 0], "centred": True}, "label", REAL),
        (REAL | {"translation": [0, 5000, 3.21]}, "image/labels/cells", REAL),
        (REAL | {"translation": [0, 1.1, 3.21]}, "image/labels/cells", REAL),
        (REAL | {"shared": [AFFINE]}, "label", REAL | {"shared": [AFFINE]}),
    ],
    ids=str,
)
def test_usual_gaps_in_metadata_are_no_misfit(tmp_path, caplog, image, path, label, level):
    a = ome_image(tmp_path / "image", WORLD, levels=2, **image)
    b = ome_image(tmp_path / path, WORLD, levels=2, **label)
    batch = only_batch(RandomCrops({"a": f"{a}/{level}", "b": f"{b}/{level}"}, (2, 2, 2), 9))
    np.testing.assert_array_equal(batch["a"], batch["b"])
    assert not caplog.text


@pytest.mark.parametrize("spacing", [{}, {"spacing": {"x": 1}}], ids=["plain", "spacing"])
@pytest.mark.parametrize("scale", [1.001, 1.004, 0.996])
def test_a_scale_that_differs_a_little_is_followed(tmp_path, scale, spacing):
    places = np.broadcast_to(np.arange(200, dtype="f4"), (4, 200))
    a = ome_image(tmp_path / "a", places, "yx", scale=[1, 1], unit="meter")
    b = ome_image(tmp_path / "b", places * scale, "yx", scale=[1, scale], unit="meter")
    batch = only_batch(RandomCrops({"a": a, "b": b}, (2, 8), 200, **spacing))
    inside = (batch["a"] > 0) & (batch["a"] < 198)
    np.testing.assert_allclose(batch["b"][inside], batch["a"][inside], atol=0.01)


@pytest.mark.parametrize("scales", [(0.108, 0.108333), (0.65001, 0.65)])
def test_a_rounded_scale_is_the_same(tmp_path, scales):
    values = np.arange(800, dtype="f4").reshape(4, 200)
    a, b = (ome_image(tmp_path / f"{x}", values, "yx", scale=[x, x], unit="meter") for x in scales)
    batch = only_batch(RandomCrops({"a": a, "b": b}, (2, 8), 200))
    np.testing.assert_array_equal(batch["a"], batch["b"])


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("scales", [(0.108333, 0.108), (0.5002, 0.5), (0.6497, 0.65)])
def test_a_label_with_a_rounded_scale_lies_on_its_image(tmp_path, scales, level):
    values = np.arange(4 * 256, dtype="f4").reshape(4, 256)
    a, b = (
        ome_image(tmp_path / name, values, "yx", scale=[x, x], levels=2, unit="meter")
        for name, x in zip(["", "labels/cells"], scales, strict=True)
    )
    batch = only_batch(RandomCrops({"a": f"{a}/{level}", "b": f"{b}/{level}"}, (2, 8), 200))
    np.testing.assert_array_equal(batch["a"], batch["b"])


def test_a_short_level_keeps_a_factor_that_is_far_from_whole(tmp_path):
    a, b = (
        ome_image(tmp_path / x, np.zeros((8, 8), "f4"), "yx", levels=2, unit="meter") for x in "ab"
    )
    for uri, factor in (a, 2), (b, 2.4):
        group = zarr.open_group(uri)
        (multiscale,) = group.attrs["multiscales"]
        multiscale["datasets"][1]["coordinateTransformations"] = [
            {"type": "scale", "scale": [2, factor]},
            {"type": "translation", "translation": [1, factor / 2]},
        ]
        group.attrs["multiscales"] = [multiscale]
        group["1"][:] = np.broadcast_to((np.arange(4) + 0.5) * factor, (4, 4))
    batch = only_batch(RandomCrops({"a": f"{a}/1", "b": f"{b}/1"}, (4, 4), 1))
    np.testing.assert_allclose(batch["b"][..., 1:], batch["a"][..., 1:], atol=1e-4)


def test_a_level_whose_factor_is_a_ratio_of_shapes_goes_with_a_halved_one(tmp_path):
    values = np.arange(4 * 401, dtype="f4").reshape(4, 401)
    a, b = (ome_image(tmp_path / name, values, "yx", levels=2, unit="meter") for name in "ab")
    group = zarr.open_group(b)
    (multiscale,) = group.attrs["multiscales"]
    multiscale["datasets"][1]["coordinateTransformations"][0]["scale"][1] = 401 / 201
    group.attrs["multiscales"] = [multiscale]
    batch = only_batch(RandomCrops({"a": f"{a}/1", "b": f"{b}/1"}, (2, 8), 200))
    np.testing.assert_array_equal(batch["a"], batch["b"])


def test_a_label_that_may_or_may_not_be_shifted_is_refused(tmp_path):
    image = ome_image(tmp_path, WORLD, translation=[0, 0, 4])
    label = ome_image(tmp_path / "labels/cells", WORLD)
    with pytest.raises(damacy.InvalidArgument, match="unclear whether the label is shifted"):
        loader_for(Tiles({"a": image, "b": label}, (2, 2, 2)))


def test_two_resolutions_of_whole_planes_go_together(tmp_path):
    image = ome_image(tmp_path, WORLD, levels=2, **REAL)
    batch = only_batch(Tiles({"fine": f"{image}/0", "coarse": f"{image}/1"}, {"z": 2}))
    np.testing.assert_array_equal(batch["fine"][..., ::2, ::2], batch["coarse"])


@pytest.mark.parametrize("reference_dims", [list("zyx"), list("ZYX"), None], ids=str)
def test_fields_have_their_axes_in_one_order(tmp_path, reference_dims):
    source = {
        "a": save(tmp_path / "a", WORLD, dims=reference_dims),
        "b": save(tmp_path / "b", WORLD, dims=list("zyx")),
        "c": save(tmp_path / "c", WORLD.transpose(2, 0, 1), dims=list("xzy")),
    }
    batch = only_batch(RandomCrops(source, (4, 4, 4), 20, turn=(1, 2)))
    np.testing.assert_array_equal(batch["a"], batch["b"])
    np.testing.assert_array_equal(batch["a"], batch["c"])


def test_channels_stay_first_or_last(tmp_path):
    first = save(tmp_path / "first", WORLD, dims=list("cyx"))
    last = save(tmp_path / "last", WORLD.T, dims=list("xyc"))
    sources = [{"a": first, "b": last}, {"a": last, "b": first}]
    batch = only_batch(RandomCrops(sources, {"y": 3, "x": 4}, 20, crops_per_region=2))
    assert set(batch.source) == {0, 1} and batch["a"].shape == (20, 12, 3, 4)
    np.testing.assert_array_equal(batch["a"], np.moveaxis(batch["b"], -1, 1))


def test_cropped_axes_under_other_names_are_refused(tmp_path):
    a = save(tmp_path / "a", WORLD, dims=["time", "latitude", "longitude"])
    b = save(tmp_path / "b", WORLD, dims=["time", "lat", "lon"])
    with pytest.raises(damacy.InvalidArgument, match="the same names"):
        loader_for(Tiles({"a": a, "b": b}, (1, 4, 4)))
    assert only_batch(Tiles({"a": a, "b": b}, {"time": 6}))["b"].shape == (2, 6, 20, 24)


@pytest.mark.parametrize(
    ("shape", "window", "axes"),
    [
        ((12, 7), {0: 4}, [0]),
        ((12, 7), {0: 4, 1: 2}, [0]),
        ((12, 7), {0: 4, 1: 2, 2: 2}, [0]),
        ((12,), {0: 4, 1: 2, 2: 2}, [0]),
        ((12, 20), {0: 4, 1: 2}, [0, 1]),
        ((12, 24), {0: 4, 2: 2}, [0, 2]),
        ((20, 24), {0: 4, 1: 3, 2: 2}, [1, 2]),
    ],
    ids=str,
)
def test_unnamed_arrays_line_up_where_their_lengths_do(tmp_path, shape, window, axes):
    uri, values = numbered(tmp_path / "b", shape)
    batch = only_batch(RandomCrops({"b": uri, "a": save(tmp_path / "a", WORLD)}, window, 20))
    for crop, origin in zip(batch["b"], batch.origin, strict=True):
        box = tuple(slice(origin[axis], origin[axis] + window[axis]) for axis in axes)
        np.testing.assert_array_equal(crop, values[box])


def test_an_unnamed_array_that_fits_no_end_is_refused(tmp_path):
    source = {"a": save(tmp_path / "a", WORLD), "b": numbered(tmp_path / "b", (11, 7))[0]}
    with pytest.raises(damacy.InvalidArgument, match="fits neither end"):
        loader_for(Tiles(source, {0: 4}))
    fields = {"a": Field(), "b": Field(select={-1: slice(None)})}
    assert only_batch(Tiles(source, {0: 4}), fields=fields)["b"].shape == (3, 11, 7)


def test_offsets_move_along_an_axis_that_shape_leaves_out(tmp_path):
    uri = save(tmp_path / "a", WORLD, dims=["time", "level", "x"])
    fields = {
        "now": Field("image", offsets={"time": 0}),
        "then": Field("image", offsets={"time": 5}),
    }
    batch = only_batch(Tiles(uri, {"x": 24}), fields=fields)
    np.testing.assert_array_equal(batch["now"], WORLD[:7])
    np.testing.assert_array_equal(batch["then"], WORLD[5:])
    halo = {"image": Field(offsets={"x": range(-2, 26)}, pad="wrap")}
    assert only_batch(Tiles(uri, {"time": 12}), fields=halo).origin.tolist() == [[0, 0, 0]]
    with pytest.raises(damacy.InvalidArgument, match="offsets on axis 'level', which `shape` leav"):
        loader_for(Tiles(uri, {"x": 24}), fields={"image": Field(offsets={"level": [0, 2]})})


LEVELS = {"DAPI": 100, "GFP": 2000, "RFP": 30000, "Hoechst": 100}


def stained(path, *names):
    values = np.stack([np.full((4, 4), LEVELS[name], "u2") for name in names])
    return ome_image(path, values, "cyx", channels=names)


@pytest.mark.parametrize("listed", [False, True])
def test_channels_come_in_the_first_sources_order(device, tmp_path, listed):
    orders = ("DAPI", "GFP", "RFP"), ("GFP", "RFP", "DAPI"), ("RFP", "GFP", "DAPI")
    a, b, c = (f"{stained(tmp_path / str(n), *names)}/0" for n, names in enumerate(orders))
    fields = {"x": Field(), "y": Field(), "z": Field("x", mean=[100, 2000, 30000])}
    sources = [{"x": a, "y": c}, {"x": b, "y": c}]
    if listed:
        samples = [Sample(uri, np.s_[:3, :4, :4]) for uri in (a, b)]
        batch = only_batch(samples, device, fields=fields, sources=sources)
    else:
        batch = only_batch(Tiles(sources, (3, 4, 4)), device, fields=fields)
    assert (
        batch["x"][..., 0, 0].tolist() == batch["y"][..., 0, 0].tolist() == [[100, 2000, 30000]] * 2
    )
    assert not batch["z"].any()


@pytest.mark.parametrize(
    ("names", "channels", "options"),
    [
        (["DAPI", "RFP", "Hoechst"], None, {}),
        (["GFP", "DAPI", "RFP"], None, {"select": {"c": 0}}),
        (["GFP", "DAPI", "RFP"], None, {"offsets": {"c": [0, 1]}}),
        (["GFP", "DAPI", "RFP"], None, {"mean": [[1, 2, 3], [2, 1, 3]]}),
        (["GFP", "DAPI", "RFP"], 2, {}),
        (["GFP", "DAPI", "RFP"], 1, {"mean": [1, 2, 3]}),
    ],
    ids=str,
)
def test_channels_that_cannot_be_matched_are_refused(tmp_path, names, channels, options):
    sources = [stained(tmp_path / "a", "DAPI", "GFP", "RFP"), stained(tmp_path / "b", *names)]
    with pytest.raises(damacy.InvalidArgument, match=r"b/0 has the channels .* by name"):
        loader_for(Tiles(sources, (channels, 4, 4)), fields={"image": Field(**options)})


def test_select_by_index_takes_channels_whose_names_merely_differ(tmp_path):
    sources = [stained(tmp_path / name, name, "GFP") for name in ("DAPI", "Hoechst")]
    batch = only_batch(Tiles(sources, {}), fields={"image": Field(select={"c": [0, 1]})})
    assert batch["image"][..., 0, 0].tolist() == [[100, 2000]] * 2


@pytest.mark.parametrize("pad", [None, "wrap"])
@pytest.mark.parametrize("channels", [1, 2, 3])
def test_statistics_follow_a_cropped_channel_axis(device, tmp_path, channels, pad):
    sources = [{"a": save(tmp_path / str(n), WORLD[n : n + 3], dims=list("cyx"))} for n in range(2)]
    mean, std = np.array([[1, 20, 300], [4, 50, 600]]), np.array([1, 2, 4])
    fields = {
        "one": Field("a", mean=mean, std=std, pad={"c": pad}),
        "two": Field(["a", "a"], mean=np.arange(6), pad={"c": pad}),
    }
    batch = only_batch(RandomCrops(sources, (channels, 20, 24), 40), device, fields=fields)
    assert len(set(batch.origin[:, 0])) == (3 if pad else 4 - channels)
    for row, source in enumerate(batch.source):
        taken = (batch.origin[row, 0] + np.arange(channels)) % 3
        values = WORLD[source + taken].T
        np.testing.assert_array_equal(
            batch["one"][row].T, (values - mean[source, taken]) / std[taken]
        )
        np.testing.assert_array_equal(
            batch["two"][row].T, np.dstack([values - taken, values - taken - 3])
        )


def test_statistics_for_the_places_of_a_crop_need_fixed_channels(tmp_path):
    uri = save(tmp_path / "a", WORLD[:3])
    options = {"fields": {"image": Field(mean=[5, 7], channel_axis=0)}}
    with pytest.raises(damacy.InvalidArgument, match="3 channels, of which a sample takes 2"):
        loader_for(RandomCrops(uri, (2, 4, 4), 4), **options)
    first, last = Sample(uri, np.s_[:2, :1, :1]), Sample(uri, np.s_[1:3, :1, :1])
    assert only_batch([last, last], **options)["image"].ravel().tolist() == [475, 953] * 2
    with pytest.raises(damacy.InvalidArgument, match="start at different places on axis 0"):
        only_batch([first, last], **options)


def test_statistics_of_neighbouring_slices_go_by_their_place(tmp_path):
    uri = save(tmp_path, WORLD, dims=list("zyx"))
    batch = only_batch(Tiles(uri, {"z": 2}), fields={"image": Field(mean=[5, 7], channel_axis="z")})
    np.testing.assert_array_equal(batch["image"][..., 0, 0], WORLD[:, 0, 0].reshape(6, 2) - [5, 7])


def test_zarr_pythons_own_objects_are_sources(tmp_path):
    group = zarr.create_group(tmp_path)
    array = group.create_array("inner/image", data=WORLD)
    for sources in array, [array], {"image": array}, group["inner"]:
        batch = only_batch(Tiles(sources, {}))
        np.testing.assert_array_equal(batch["image"][0], WORLD)
    with pytest.raises(damacy.InvalidArgument, match="is a group of 'inner'; name its arrays"):
        loader_for(Tiles(group, {}))
    with pytest.raises(TypeError, match=r"not numpy\.ndarray"):
        Tiles({"image": WORLD}, {})


def test_a_set_of_sources_has_one_order():
    assert Tiles(set("hgfedcba"), {}).sources == list("abcdefgh")


def test_an_array_that_only_later_sources_have_is_named(tmp_path, caplog):
    uri = save(tmp_path, WORLD)
    loader_for(Tiles([{"image": uri}, {"image": uri, "label": uri}], {}))
    assert "the batches lack 'label'" in caplog.text


def test_a_version_1_state_of_shifted_arrays_goes_on_at_its_place(tmp_path):
    """That release ignored the shift, and so had other bounds, digests and numbers of tiles."""
    label = ome_image(tmp_path / "label", WORLD, translation=[0, 4, 8])
    source = {"image": ome_image(tmp_path / "image", WORLD), "label": label}
    state = {"version": 1, "epoch": 3, "finished": False, "locations": ""}
    with loader_for(RandomCrops(source, (4, 4, 4), 24), 4) as loader:
        stored = state | {"position": 8, "sampling": "3d912c5be7c6adb6"}
        loader.load_state_dict(stored, moved=True)
        assert ([batch.index[0] for batch in loader], loader.epoch) == ([8, 12, 16, 20], 3)
        for other, moved in (stored | {"version": 2}, True), (stored, False):
            with pytest.raises(damacy.InvalidArgument, match="another data set"):
                loader.load_state_dict(other, moved=moved)
    with loader_for(Tiles(source, (12, 4, 4)), 4) as loader:
        loader.load_state_dict(state | {"position": 24, "sampling": "703892acd679dad4"}, moved=True)
        assert (len(list(loader)), loader.epoch) == (4, 4)


@pytest.mark.parametrize("names", [[None, "y", "x"], ["t", "y", "x"]], ids=str)
def test_array_with_only_some_axis_names_is_not_read_against_them(tmp_path, names):
    cube, paths = WORLD[:, :, :20], {name: tmp_path / name for name in "abc"}
    for name, its_names in zip("abc", [names, [None, "y", "x"], [None, "x", "y"]], strict=True):
        zarr.create_array(paths[name], data=cube, dimension_names=its_names)
    batch = only_batch(RandomCrops({"a": paths["a"], "b": paths["b"]}, (2, 4, 4), 8))
    np.testing.assert_array_equal(batch["a"], batch["b"])
    for sources in {"a": paths["a"], "c": paths["c"]}, [paths["a"], paths["c"]]:
        with pytest.raises(damacy.RankMismatch, match="in different places"):
            only_batch(RandomCrops(sources, (2, 4, 4), 8))
