"""`sel`, `isel` and `with_dims`, against xarray and NumPy."""

import importlib.util
import pickle
import sys

import numpy as np
import pytest
import xarray
import zarr
from pipeline_helpers import unavailable
from training_data import loader_for, numbered, ome_image, places, save, write_plate, write_weather

import damacy
from damacy import Field, InvalidArgument, RandomCrops, Sample, Tiles, Windows
from damacy.engine import whole_arrays
from damacy.store import coordinates

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated", "ignore:The data type")


def random_indexer(rng, length):
    kind = rng.integers(5)
    if kind == 0:
        return int(rng.integers(-length, length))
    if kind == 1:
        return rng.integers(-length, length, rng.integers(1, length + 3)).tolist()
    if kind == 2:
        return (rng.random(length) < 0.6) | (np.arange(length) == rng.integers(length))
    low, high = sorted(rng.integers(0, length, 2).tolist())
    step = int(rng.choice([1, 1, 2, 3, -1, -2]))
    return slice(low, high + 1, step) if step > 0 else slice(high, low - 1 if low else None, step)


def random_view(rng, array, values):
    """A view of a view, with an axis or more, and what xarray makes of the same indexers."""
    expected = xarray.DataArray(values, dims=array.dims)
    for _ in range(2):
        lengths = expected.sizes.items()
        chosen = {name: random_indexer(rng, n) for name, n in lengths if rng.random() < 0.6}
        if expected.isel(chosen).ndim:
            array, expected = array.isel(chosen), expected.isel(chosen)
    assert (array.dims, array.shape) == (expected.dims, expected.shape)
    return array, expected.values


def test_a_view_reads_what_xarray_selects(tmp_path, monkeypatch):
    uri, values = numbered(tmp_path, (11, 9, 14), chunks=(3, 4, 5), dims=list("tyx"))
    array, rng = damacy.open(uri), np.random.default_rng(0)
    for trial in range(30):
        monkeypatch.setattr(whole_arrays, "_SLAB_CHUNKS", 1 + trial % 7)
        view, expected = random_view(rng, array, values)
        np.testing.assert_array_equal(view.read(), expected)
    assert array.isel(t=1, y=-2, x=3).read() == values[1, -2, 3]


@pytest.mark.parametrize("part", [np.s_[4:29], np.s_[1::2], np.s_[27:2:-3], np.s_[::7]], ids=str)
def test_a_view_is_read_in_boxes_that_share_no_chunk(tmp_path, monkeypatch, part):
    monkeypatch.setattr(whole_arrays, "_SLAB_CHUNKS", 1)
    uri, values = numbered(tmp_path, (30,), chunks=(5,))
    boxes = whole_arrays.read_boxes([damacy.open(uri).isel({0: part})], None)
    chunks = [set((voxels // 5).tolist()) for _, _, voxels in boxes]
    assert chunks == [{chunk} for chunk in dict.fromkeys((values[part] // 5).tolist())]


def test_views_of_one_array_are_read_together(tmp_path, monkeypatch):
    uri, values = numbered(tmp_path, (11, 9, 14), chunks=(3, 4, 5), dims=list("tyx"))
    array, rng = damacy.open(uri), np.random.default_rng(1)
    for chunks, nbytes in (1, 1 << 20), (5, 1 << 20), (100, 700), (100, 1 << 20):
        monkeypatch.setattr(whole_arrays, "_SLAB_CHUNKS", chunks)
        monkeypatch.setattr(whole_arrays, "_SLAB_BYTES", nbytes)
        cases = [random_view(rng, array, values) for _ in range(8)]
        cases.append((array.isel(t=1, y=2, x=3), values[1, 2, 3]))
        found = [np.full(view.shape, -1) for view, _ in cases]
        for number, box, voxels in whole_arrays.read_boxes([view for view, _ in cases], None):
            assert (found[number][box] == -1).all()
            found[number][box] = voxels
        for each, (_, expected) in zip(found, cases, strict=True):
            np.testing.assert_array_equal(each, expected)


@pytest.mark.parametrize("slab_chunks", [1, 100])
def test_views_of_one_mask_read_each_chunk_once(monkeypatch, slab_chunks):
    class Counting(zarr.storage.MemoryStore):
        async def get(self, key, *arguments, **options):
            asked.append(key)
            return await super().get(key, *arguments, **options)

    monkeypatch.setattr(whole_arrays, "_SLAB_CHUNKS", slab_chunks)
    asked, store = [], Counting()
    zarr.create_array(store, data=np.ones((60, 4), "u1"), chunks=(20, 4))
    mask = damacy.open(store)
    sources = [{"mask": mask.isel({0: slice(t, t + 6)})} for t in range(0, 60, 6)]
    sources.append({"mask": mask.isel({0: [50, 3, 25, 4]})})
    asked.clear()
    loader_for(RandomCrops(sources, (2, 2), 8, foreground="mask"))
    assert sorted(key for key in asked if key.startswith("c/")) == ["c/0/0", "c/1/0", "c/2/0"]


@pytest.mark.parametrize("seed", range(8))
def test_padded_and_flipped_crops_of_views_equal_numpys(device, tmp_path, seed):
    uri, values = numbered(tmp_path, (11, 9, 14), chunks=(3, 4, 5), dims=list("tyx"))
    rng = np.random.default_rng(seed)
    view, expected = random_view(rng, damacy.open(uri), values)
    shape = [int(rng.integers(1, length + 1)) for length in view.shape]
    pad = [-1, "edge", "reflect", "wrap"][seed % 4]
    around = {axis: range(-3, extent + 3, 1 + seed % 3) for axis, extent in enumerate(shape)}
    fields = {"plain": Field("image", mean=2), "padded": Field("image", offsets=around, pad=pad)}
    crops = RandomCrops(view, shape, 12, seed=seed, flip=[0])
    (batch,) = loader_for(crops, 12, device, fields=fields)
    padded = np.pad(expected, 3, **{"constant_values": -1} if pad == -1 else {"mode": pad})
    for row, origin in enumerate(batch.origin):
        way = -1 if batch.flips[row, 0] else 1
        inside = expected[tuple(map(slice, origin, origin + shape))]
        wider = padded[np.ix_(*(origin[a] + 3 + np.array(each) for a, each in around.items()))]
        np.testing.assert_array_equal(batch["plain"][row], inside[::way] - 2)
        np.testing.assert_array_equal(batch["padded"][row], wider[::way])


@pytest.fixture(scope="module", params=[2, 3])
def climate(request, tmp_path_factory):
    """A store, and what xarray opens of it."""
    if not importlib.util.find_spec("cftime"):
        unavailable("calendars need cftime")
    days = xarray.date_range("1999-12-20", periods=30, calendar="360_day", use_cftime=True)
    labels = {
        "time": np.datetime64("2017-12-29", "ns") + np.arange(30) * np.timedelta64(6, "h"),
        "day": days,
        "level": [50, 250, 500, 700, 850],
        "lat": np.linspace(90, -90, 7, dtype="f4"),
        "band": ["red", "green", "nir"],
        "lead": np.arange(4) * np.timedelta64(12, "h").astype("m8[ns]"),
    }
    axes = {"t": ("time", "level", "lat"), "rain": ("lat", "day"), "bands": ("band", "lead")}
    rng = np.random.default_rng(0)
    variables = {n: (dims, rng.random([len(labels[d]) for d in dims])) for n, dims in axes.items()}
    path = tmp_path_factory.mktemp("climate")
    xarray.Dataset(variables, labels).to_zarr(path, zarr_format=request.param)
    return path, xarray.open_zarr(path, chunks=None)


@pytest.mark.parametrize(
    "labels",
    [
        {"time": slice("1979", "2017"), "level": [850, 50, 500]},
        {"time": "2018", "lat": slice(60, -30)},
        {"time": "2018-01-02T06", "level": 500},
        {"time": slice("2018-01-01", None, 4), "lat": slice(None, None, -1)},
        {"time": [np.datetime64("2018-01-03"), np.datetime64("2017-12-30")]},
        {"day": slice("1999-12-30", "2000-01-05")},
        {"day": "2000"},
        {"band": ["nir", "red"], "lead": slice("12h", "1D")},
        {"band": "green"},
        {"lat": [41, -80], "level": 490, "method": "nearest"},
        {"level": np.array([True, False, True, True, False])},
    ],
    ids=lambda labels: " ".join(labels),
)
def test_sel_selects_what_xarray_does(climate, labels):
    path, dataset = climate
    view, expected = damacy.open(path).sel(**labels), dataset.sel(**labels)
    assert isinstance(view, damacy.Group) and set(view) == set(damacy.open(path))
    for name, variable in expected.items():
        assert view[name].dims == variable.dims
        np.testing.assert_array_equal(view[name].read(), variable)
    for axis in expected.dims:
        np.testing.assert_array_equal(view.coordinate(axis), expected[axis])


def test_labels_of_a_view_count_in_it_and_are_read_once(climate, monkeypatch):
    (path, dataset), read = climate, []
    original = coordinates._values
    monkeypatch.setattr(coordinates, "_values", lambda r, n: read.append(n.uri) or original(r, n))
    alone = damacy.open(path / "t")
    for year in "2017", "2018":
        view = alone.isel(time=[20, 2, 3, 25]).sel(time=year).isel(level=0)
        expected = dataset["t"].isel(time=[20, 2, 3, 25]).sel(time=year).isel(level=0)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(view)).read(), expected)
    assert read == [f"{path}/time"]


@pytest.mark.parametrize(
    ("call", "indexers", "message"),
    [
        ("sel", {"level": [500, 925]}, r"925.* not found on axis 'level'.* 50, 250, 500, 700, 850"),
        ("sel", {"time": "1960"}, r"axis 'time'.* 30 labels: 2017-12-29 00:00:00, .* 2018-01-05"),
        ("sel", {"time": slice("1960", "1970")}, "selects nothing of axis 'time'.* 30 labels"),
        ("sel", {"time": slice("soon", None)}, "axis 'time'"),
        ("sel", {"lat": slice(-30, 60)}, "selects nothing of axis 'lat'.* 90.0, 60.0"),
        ("sel", {"time": ("2017-12-30", "2018-01-02")}, "not found on axis 'time'"),
        ("isel", {"time": [[1], [1, 2]]}, "no position, or list of them, on axis 'time'"),
        ("sel", {"height": 2}, "axis 'height'.*'level'"),
        ("isel", {"time": slice(30, 40)}, "selects nothing of axis 'time'.* length 30"),
        ("isel", {"time": []}, "selects nothing of axis 'time'"),
        ("isel", {"level": [0, 5]}, "outside axis 'level'.* length 5"),
        ("isel", {"level": -6}, "outside axis 'level'"),
        ("isel", {"level": [True, False]}, "2 flags for axis 'level'"),
        ("isel", {"time": slice("2017", None)}, "on axis 'time'.* labels need sel"),
        ("isel", {"lat": 1.5}, "on axis 'lat'.* labels need sel"),
        ("isel", {7: 0}, "axis 7"),
        ("isel", dict.fromkeys(["lat", "level"], xarray.DataArray([0, 1], dims="p")), "points"),
    ],
)
def test_a_mistake_names_the_axis_and_what_it_has(climate, call, indexers, message):
    store = damacy.open(climate[0])
    for node in store, store["t"]:
        with pytest.raises(InvalidArgument, match=message):
            getattr(node, call)(indexers)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_missing_label_is_no_date_or_number(tmp_path, zarr_format):
    days = np.array(["2017-01-01", "NaT", "2017-01-03"], "M8[ns]")
    data = xarray.Dataset(
        {"t": (("time", "depth"), np.arange(9).reshape(3, 3))},
        {"time": days, "depth": [0, 5, np.nan]},
    )
    encoding = {"time": {"dtype": "i4", "_FillValue": -1}, "depth": {"_FillValue": -9.9}}
    data.to_zarr(tmp_path, zarr_format=zarr_format, encoding=encoding)
    store = damacy.open(tmp_path)
    for axis in data.dims:
        np.testing.assert_array_equal(store.coordinate(axis), data[axis])
    with pytest.raises(InvalidArgument, match="axis 'time'"):
        store.sel(time="2016")


def test_valid_flags_with_other_labels_are_refused(climate):
    array = damacy.open(climate[0] / "t")
    first, second = array.isel(time=slice(15)), array.isel(time=slice(15, 30))
    present = first.coordinate("time").dt.hour != 6

    def count(view, flags):
        return len(loader_for(Windows(view, {"time": 1}, valid={"time": flags}), 1))

    assert count(first, present) == count(second, present.values) == 11
    assert count(first.isel(time=[0]), present[:1]) == 1
    for view, flags in (second, present), (first, present[::-1]), ([first, second], present):
        with pytest.raises(InvalidArgument, match=r"flags in valid run from 201.* other labels"):
            count(view, flags)
    with pytest.raises(InvalidArgument, match="flags in valid"):
        count({"static": first.isel(time=0), "t": second}, present)


def test_a_window_longer_than_its_view_is_refused(climate):
    view = damacy.open(climate[0]).sel(time="2017")["t"]
    with pytest.raises(
        InvalidArgument, match=r"axis 'time' of a view of .*, of shape \(12, 5, 7\)"
    ):
        loader_for(RandomCrops(view, {"time": 13}, 1))


def test_sel_without_xarray_says_what_to_install(climate, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    store = damacy.open(climate[0])
    assert store.isel(time=slice(3))["t"].shape == (3, 5, 7)
    with pytest.raises(InvalidArgument, match=r"damacy\[xarray\]"):
        store.sel(time="2018")


def test_a_coordinate_that_would_run_code_is_refused(tmp_path):
    group = zarr.create_group(tmp_path, zarr_format=2)
    group.create_array("v", data=np.arange(3), attributes={"_ARRAY_DIMENSIONS": ["x"]})
    group.create_array("x", data=np.arange(3))
    document = tmp_path / "x/.zarray"
    document.write_text(
        document.read_text().replace('"filters": null', '"filters": [{"id": "pickle"}]')
    )
    with pytest.raises(damacy.DecodeError, match=r"pickle.* is refused"):
        damacy.open(tmp_path / "v").sel(x=1)


def test_with_dims_names_axes_and_finds_their_dates(tmp_path):
    group = zarr.create_group(tmp_path, zarr_format=2)
    values = np.arange(24).reshape(6, 4)
    group.create_array("data", data=values)
    group.create_array("dates", data=np.arange("2015", "2021", dtype="M8[Y]").astype("M8[s]"))
    unnamed = damacy.open(tmp_path)["data"]
    with pytest.raises(InvalidArgument, match="no axis names; see with_dims"):
        unnamed.isel(dates=0)
    for dims in ["dates"], ["a", "a"], "ab":
        with pytest.raises(InvalidArgument, match="a name of its own for each axis"):
            unnamed.with_dims(dims)
    data = unnamed.with_dims(("dates", "cell"))
    np.testing.assert_array_equal(
        data.sel(dates=slice("2016", "2018"), cell=2).read(), values[1:4, 2]
    )
    assert data.with_dims(("time", "x")).sel(time=slice("2019", None)).shape == (2, 4)


def test_a_tree_has_the_coordinates_of_the_groups_above(tmp_path):
    child = xarray.Dataset({"v": ("x", [1, 2, 3])})
    own = xarray.Dataset({"v": ("y", [4, 5, 6])}, {"y": [30, 20, 10]})
    other = xarray.Dataset({"v": ("y", [7, 8])}, {"y": [10, 20]})
    nodes = {"/": xarray.Dataset(coords={"x": [10, 20, 30]}), "a": child, "b": own, "c": other}
    xarray.DataTree.from_dict(nodes).to_zarr(tmp_path)
    view = damacy.open(tmp_path).sel(x=10, y=10)
    assert [view[f"{name}/v"].read() for name in "abc"] == [1, 6, 7]
    assert damacy.open(tmp_path / "a/v").sel(x=20).read() == 2


def test_a_view_of_a_plate_has_images_levels_and_labels(tmp_path):
    truth = write_plate(tmp_path)
    plate = damacy.open(tmp_path).isel(z=slice(2, 9)).sel(c=["Phase", "DAPI"])
    for image, stored in zip(plate.images, truth, strict=True):
        assert image.levels[1].channels == ("Phase", "DAPI")
        np.testing.assert_array_equal(image.levels[0].read()[0, 1], stored["DAPI"][2:9])
        label = image.labels["nuclei"].levels[0]
        np.testing.assert_array_equal(label.read()[0, 0], stored["label"][2:9])
    half = plate["A/1/0"].isel(y=slice(24))
    assert half.labels["nuclei"].levels[0].shape == (1, 1, 7, 24, 56)
    with pytest.raises(InvalidArgument, match=r"axis 'y'.* length 24, but .* one of 48"):
        half.levels[1]


def test_many_episodes_share_their_arrays(device, tmp_path):
    group = zarr.create_group(tmp_path)
    steps = np.arange(4000, dtype="i4")
    group.create_array("frames", data=np.tile(steps[:, None, None], (1, 2, 3)), chunks=(2000, 2, 3))
    group.create_array("actions", data=np.tile(steps[:, None], (1, 7)), chunks=(4000, 7))
    group.create_array("ends", data=steps[3::4])
    buffer = damacy.open(tmp_path)
    episodes = [buffer.isel({0: slice(start, start + 4)}) for start in range(0, 4000, 4)]
    fields = {
        "frames": Field(offsets={0: [-1, 0]}, pad="edge"),
        "actions": Field(offsets={0: range(3)}, pad="edge"),
    }
    with loader_for(RandomCrops(episodes, {0: 1}, 64), 64, device, fields=fields) as loader:
        (batch,) = loader
        assert loader.stats().array_meta_misses == 2
    first, at = 4 * batch.source[:, None], batch.origin[:, :1]
    np.testing.assert_array_equal(
        batch["frames"][..., 0, 0], first + (at + np.arange(-1, 1)).clip(0)
    )
    np.testing.assert_array_equal(batch["actions"][..., 0], first + (at + np.arange(3)).clip(0, 3))
    with pytest.raises(InvalidArgument, match=r"length 1000, but .* one of 4000"):
        episodes[0]["ends"]


def test_an_episode_as_long_as_its_frames_are_wide_is_cropped_in_time(tmp_path):
    frames, actions = np.zeros((20, 6, 8, 3), "u1"), np.arange(60).reshape(20, 3)
    arrays = {"frames": save(tmp_path / "f", frames), "actions": save(tmp_path / "a", actions)}
    episode = {name: damacy.open(uri).isel({0: slice(4, 12)}) for name, uri in arrays.items()}
    (batch,) = loader_for(Tiles(episode, {0: 1}), 8)
    np.testing.assert_array_equal(batch["actions"][:, 0], actions[4:12])


def test_a_listed_sample_counts_in_its_view_and_stays_in_it(tmp_path):
    uri, values = numbered(tmp_path)
    view = damacy.open(uri).isel({0: slice(5, 10)})
    samples = [Sample(uri, [(3, 5), (0, 2)]), Sample(uri, [(4, 6), (0, 2)])]
    batches = iter(loader_for(samples, 1, sources=view))
    np.testing.assert_array_equal(next(batches)["image"][0], values[8:10, :2])
    with pytest.raises(InvalidArgument, match=r"outside the view of .*, of shape \(5, 30\)"):
        next(batches)
    with pytest.raises(InvalidArgument, match="exactly one of the sources"):
        list(loader_for(samples, 1, sources=[view, damacy.open(uri)]))


def test_a_state_knows_its_views(tmp_path):
    array = damacy.open(numbered(tmp_path)[0])

    def loader(part):
        return loader_for(RandomCrops(array.isel({0: part}), (2, 2), 8))

    loader(np.s_[0:10]).load_state_dict(loader(list(range(10))).state_dict())
    assert loader(np.s_[:]).state_dict() == loader_for(RandomCrops(array, (2, 2), 8)).state_dict()
    with pytest.raises(InvalidArgument, match="another data set"):
        loader(np.s_[10:]).load_state_dict(loader(np.s_[:10]).state_dict())


@pytest.mark.parametrize("part", [np.s_[3:], np.s_[36::-2]], ids=str)
def test_the_regions_of_a_view_are_the_stored_chunks(tmp_path, part):
    view = damacy.open(numbered(tmp_path, (40,), chunks=(8,))[0]).isel({0: part})
    (batch,) = loader_for(RandomCrops(view, (1,), 400, crops_per_region=4), 400)
    assert (np.ptp(batch["image"].reshape(-1, 4) // 8, axis=1) == 0).all()
    assert len(np.unique(batch["image"])) == view.shape[0]


def test_placed_views_are_read_at_the_same_place(tmp_path):
    values = np.arange(20 * 24, dtype="i4").reshape(20, 24)
    image = damacy.open(ome_image(tmp_path / "a", values, "yx", scale=[2, 3])).levels[0]
    part = ome_image(tmp_path / "b", values[4:, 6:], "yx", scale=[2, 3], translation=[8, 18])
    source = {
        "image": image.isel(y=np.s_[2:12], x=np.s_[::-2]),
        "label": damacy.open(part).levels[0].isel(y=np.s_[1:], x=np.s_[15::-2]),
    }
    assert source["image"].placement[:2] == ((2, -6), (4, 69))
    (batch,) = loader_for(Tiles(source, (1, 1)), 99)
    np.testing.assert_array_equal(batch["image"], batch["label"])
    np.testing.assert_array_equal(batch["image"].ravel(), values[5:12, 21:5:-2].ravel())
    with pytest.raises(InvalidArgument, match="uneven list"):
        loader_for(Tiles({name: a.isel(y=[0, 1, 4]) for name, a in source.items()}, (1, 1)))
    with pytest.raises(InvalidArgument, match="no coordinate; use isel"):
        image.sel(y=4)


def test_a_label_with_a_default_scale_stays_on_a_view_of_its_image(tmp_path):
    values = np.arange(64, dtype="i4").reshape(8, 8)
    ome_image(tmp_path, values, "yx", scale=[0.5, 0.5], translation=[900, 3])
    zarr.create_group(tmp_path / "labels", zarr_format=2)
    ome_image(tmp_path / "labels/cells", values, "yx")
    view = damacy.open(tmp_path).isel(y=slice(3, 7), x=[0, 1, 5])
    (batch,) = loader_for(Tiles(view, (4, 3)), fields={"image": Field(), "cells": Field()})
    np.testing.assert_array_equal(batch["cells"][0], values[3:7, [0, 1, 5]])
    np.testing.assert_array_equal(batch["image"], batch["cells"])


@pytest.mark.parametrize("is_placed", [False, True])
def test_a_coarse_mask_lies_on_a_view_or_is_refused(tmp_path, is_placed):
    mask = np.zeros((32, 32), "u1")
    mask[4, 4] = mask[20, 12] = 1
    if is_placed:
        image, _, coarse = damacy.open(ome_image(tmp_path, mask, "yx", levels=3)).levels
    else:
        image, coarse = damacy.open([save(tmp_path / str(n), mask[::n, ::n]) for n in (1, 4)])

    def origins(mask):
        source = {"image": image.isel({0: slice(16, None)}), "mask": mask}
        crops = RandomCrops(source, (1, 1), 300, foreground="mask")
        return {each[2:] for each in places(loader_for(crops, 300, fields={"image": Field()}))}

    expected = {(y, x) for y in range(4, 8) for x in range(12, 16)}
    assert origins(coarse.isel({0: slice(4, None)})) == expected
    if is_placed:
        assert origins(coarse) == expected
    else:
        with pytest.raises(InvalidArgument, match="different parts of axis 0"):
            origins(coarse)


def test_coordinates_that_disagree_are_aligned_or_refused(tmp_path):
    data = write_weather(tmp_path / "a").drop_encoding()
    data = data.assign_coords(latitude=np.linspace(60, 3, 20))[["wind"]]
    data.to_zarr(tmp_path / "b")
    flipped = data.isel(latitude=slice(None, None, -1))
    flipped = flipped.assign_coords(latitude=flipped["latitude"].astype("f4") + 1e-4)
    flipped.to_zarr(tmp_path / "c", encoding={"time": {"units": "minutes since 1990-01-01"}})
    first, other = damacy.open([tmp_path / "b/wind", tmp_path / "c/wind"])

    def batch(other, **options):
        fields = {"a": Field(), "b": Field(**options)}
        return next(iter(loader_for(Tiles({"a": first, "b": other}, {"time": 2}), fields=fields)))

    bare = save(tmp_path / "d/bare", np.zeros(first.shape), dims=first.dims)
    with pytest.raises(InvalidArgument, match=r"'latitude' .* from 60.0 to 3.0, .* from 3.0"):
        loader_for(Tiles({"bare": bare, "a": first, "b": other}, {"time": 2}))
    aligned = other.sel(latitude=first.coordinate("latitude"), method="nearest")
    for each in (
        batch(other),
        batch(aligned),
        batch(other, select={"latitude": slice(None, None, -1)}),
    ):
        np.testing.assert_array_equal(each["a"], each["b"])
    by_index = batch(other.without_placement())
    np.testing.assert_array_equal(by_index["a"], by_index["b"][:, :, :, ::-1])
    assert batch(first.sel(level=[850, 250]))["b"].shape[2] == 2
    with pytest.raises(InvalidArgument, match=r"'time' .* other labels, from 20\d\d-"):
        batch(first.isel(time=slice(None, None, -1)))
