"""Every option of a field, against NumPy on what zarr-python reads."""

import numpy as np
import pytest
import zarr
from format_helpers import BFLOAT16, BIG, LITTLE, NUMPY_TYPES, ZSTD, transpose
from pipeline_helpers import blosc, volume, write
from random_arrays import pick
from training_data import loader_for, numbered, save, write_plate, write_weather

import damacy
from damacy import Field, RandomCrops

DIMS = {"a": "tcyx", "b": "tcyx", "flat": "tyx", "swapped": "txy"}
MARGIN = 64


def random_source(rng, folder, dtype):
    lengths = {
        "t": rng.integers(6, 9),
        "c": 3,
        "y": rng.integers(15, 20),
        "x": rng.integers(15, 20),
    }
    source = {}
    for name, dims in DIMS.items():
        values = volume([int(lengths[dim]) for dim in dims], dtype, rng.integers(1000))
        order = transpose(*rng.permutation(len(dims)).tolist())
        codecs = pick(rng, [[LITTLE], [BIG, ZSTD], [order, LITTLE, ZSTD], [LITTLE, blosc()]])
        chunks = [int(rng.integers(2, length + 1)) for length in values.shape]
        attributes = {"scale_factor": rng.random(), "add_offset": rng.random()}
        attributes["missing_value"] = float(np.nan_to_num(values.flat[-1], posinf=0, neginf=0))
        details = {"dimension_names": list(dims), "attributes": attributes}
        written = np.s_[: min(chunks[0] * rng.integers(1, 4), len(values))]  # not all
        write(folder / name, values, chunks, codecs, [2 * n for n in chunks], written, **details)
        source[name] = str(folder / name)
    return source


def random_indices(rng, count, reach):
    step, start = pick(rng, [1, 1, 2, 3, -1, -2]), int(rng.integers(-reach, reach + 1))
    if rng.random() < 0.3:
        return rng.integers(-reach, reach + 1, count).tolist()
    return range(start, start + step * count, step) if reach > 2 else range(start, start + count)


def random_field(rng, dtype, window, sources):
    arrays = pick(
        rng, ["a", ["a", "b"], ["b", "flat", "a", "swapped"], "flat", ["flat", "swapped"]]
    )
    has_c = arrays not in ("flat", ["flat", "swapped"])
    select, offsets = {}, {}
    ways = [None, 1, "edge", "reflect", "wrap"]
    pad = pick(rng, ways) if rng.random() < 0.5 else {dim: pick(rng, ways) for dim in "yx"}
    if has_c and rng.random() < 0.7:
        select["c"] = pick(rng, [[2, 0], [1, 1, -1], slice(None, None, -1), range(0, 3, 2), [0]])
    if rng.random() < 0.7:
        offsets["t"] = pick(rng, [0, 2, -1, [-1, 0, 2], range(2)])
    elif rng.random() < 0.5:
        select["t"] = pick(rng, [4, [0, 5] if has_c else range(2), slice(1, 6, 2)])
    if rng.random() < 0.8:
        count = int(rng.integers(1, 9))
        for dim in "yx":
            way = pad.get(dim) if isinstance(pad, dict) else pad
            offsets[dim] = random_indices(rng, count, 2 if way is None else 22)
    options = {"arrays": arrays, "select": select, "offsets": offsets, "pad": pad}
    if rng.random() < 0.6:
        names = [arrays] if isinstance(arrays, str) else arrays
        width = len(np.arange(3)[select.get("c", ...)])
        channels = sum(width if "c" in DIMS[name] else 1 for name in names)
        for name in "mean", "std":
            shape = pick(rng, [(), (channels,), (sources, 1), (sources, channels)])
            options[name] = rng.random(shape) * 100 + 0.5
        options |= {"decode_cf": rng.random() < 0.5, "missing": pick(rng, [None, -2.5])}
        options["dtype"] = pick(rng, ["float32", "float64", "float16", BFLOAT16])
    elif dtype.itemsize < 4:
        options["dtype"] = pick(rng, [None, "float32", "float64"])
    return options


def cut(values, dims, options, window, origin):
    """With channels first. Also gives where the padding is constant."""
    inside = np.ones(values.shape, bool)
    for axis, dim in reversed(list(enumerate(dims))):
        length, way = values.shape[axis], options["pad"]
        if dim in options["select"]:
            indices = np.arange(length)[options["select"][dim]]
        else:
            offsets = options["offsets"].get(dim, range(window.get(dim, length)))
            indices = origin["tcyx".index(dim)] + np.array(offsets)
            way = way.get(dim) if isinstance(way, dict) else way
            if way is None:
                assert indices.min() >= 0
            else:
                widths = [(MARGIN * (i == axis),) * 2 for i in range(values.ndim)]
                mode = way if isinstance(way, str) else "constant"
                values, inside = np.pad(values, widths, mode), np.pad(inside, widths, mode)
                indices = indices + MARGIN
        values, inside = values.take(indices, axis), inside.take(indices, axis)
    if dims.endswith("xy"):
        values, inside = values.swapaxes(-1, -2), inside.swapaxes(-1, -2)
    return [np.moveaxis(v, -3, 0) if "c" in dims else v[None] for v in (values, inside)]


def expected_field(arrays, options, window, batch, row):
    names = options["arrays"]
    stacked = not isinstance(names, str)
    channels = []
    for name in names if stacked else [names]:
        values, attributes = arrays[name]
        parts = cut(values, DIMS[name], options, window, batch.origin[row])
        channels += [(*each, attributes) for each in zip(*parts, strict=True)]
    dtype = np.dtype(options.get("dtype") or channels[0][0].dtype)
    results = []
    for channel, (values, inside, attributes) in enumerate(channels):
        if "mean" in options:
            mean, std = (
                np.broadcast_to(options[name], (2, len(channels)))[batch.source[row], channel]
                for name in ("mean", "std")
            )
            cf = attributes if options["decode_cf"] else {}
            stored = values.astype(np.float64)
            scale, offset = cf.get("scale_factor", 1.0), cf.get("add_offset", 0.0)
            values = stored * (scale / std) + (offset - mean) / std
            gone = np.isnan(values) | (stored == cf.get("missing_value", np.nan))
            values = np.where(gone, options["missing"] or np.nan, values)
            values = values if dtype == np.float64 else values.astype(np.float32)
        results.append(np.where(inside, values.astype(dtype), np.ones((), dtype)))
    result = np.stack(results)
    if any("c" in DIMS[name] for name in (names if stacked else [names])):
        result = np.moveaxis(result, 0, -3)
    elif not stacked:
        result = result[0]
    result = np.flip(result, [axis for axis in (-2, -1) if batch.flips[row, axis]])
    return np.rot90(result, batch.turns[row], (-2, -1))


@pytest.fixture(scope="module", params=range(12))
def case(request, tmp_path_factory):
    rng = np.random.default_rng(request.param)
    dtype, folder = np.dtype(NUMPY_TYPES[request.param]), tmp_path_factory.mktemp("fields")
    sources = [random_source(rng, folder / str(number), dtype) for number in range(2)]
    opened = [{name: zarr.open_array(uri) for name, uri in each.items()} for each in sources]
    arrays = [{name: (a[...], dict(a.attrs)) for name, a in each.items()} for each in opened]
    side = int(rng.integers(1, 9))
    window = {"t": int(rng.integers(1, 3)), "y": side, "x": side}
    fields = {f"field{i}": random_field(rng, dtype, window, 2) for i in range(8)}
    fields["frame"] = {"arrays": "a", "select": {}, "offsets": {}, "pad": None}
    return sources, arrays, window, fields


def test_random_fields_equal_numpys(device, case):
    sources, arrays, window, fields = case
    crops = RandomCrops(sources, window, n=10, flip=("y", "x"), turn=("y", "x"))
    given = {name: Field(**options) for name, options in fields.items()}
    with loader_for(crops, 6, device, fields=given) as loader, np.errstate(all="ignore"):
        batches = list(loader)
        assert [len(batch.index) for batch in batches] == [6, 4]
        for batch in batches:
            for name, options in fields.items():
                for row, actual in enumerate(batch[name]):
                    expected = expected_field(
                        arrays[batch.source[row]], options, window, batch, row
                    )
                    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), options
                    exact = "mean" in options or not options.get("dtype")  # else NaNs may differ
                    same = exact and actual.tobytes() == expected.tobytes()
                    assert same or (not exact and np.array_equal(actual, expected, True)), options


@pytest.mark.parametrize("way", [-7, "edge", "reflect", "wrap"])
@pytest.mark.parametrize("shape", [(1, 3), (2, 1500)], ids=str)
def test_a_source_smaller_than_the_crop_is_padded(device, tmp_path, way, shape):
    uri, values = numbered(tmp_path / "a", shape)
    field = Field(pad=way, offsets={0: range(-3, 5), 1: range(-1100, 2700)})
    (batch,) = loader_for(damacy.Tiles(uri, (4, 2000)), 1, device, fields={"image": field})
    mode = {"mode": way} if isinstance(way, str) else {"constant_values": way}
    expected = np.pad(values, [(3, 5 - shape[0]), (1100, 2700 - shape[1])], **mode)
    np.testing.assert_array_equal(batch["image"][0], expected)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_channels_are_taken_by_name_and_labels_stay_exact(device, tmp_path, version):
    truth = write_plate(tmp_path, version)
    fields = {
        "image": Field(select={"c": ["Phase", "DAPI"]}, offsets={"t": 0}),
        "nuclei": Field(select={"t": 0, "c": 0}),
    }
    crops = RandomCrops(damacy.open(tmp_path).images, {"t": 1, "z": 4, "y": 20, "x": 20}, n=12)
    (batch,) = loader_for(crops, 12, device, fields=fields)
    assert set(batch.source) == {0, 1} and batch["nuclei"].any()
    for row, (_, _, z, y, x) in enumerate(batch.origin):
        box, well = np.s_[z : z + 4, y : y + 20, x : x + 20], truth[batch.source[row]]
        np.testing.assert_array_equal(batch["image"][row], [well["Phase"][box], well["DAPI"][box]])
        np.testing.assert_array_equal(batch["nuclei"][row], well["label"][box], strict=True)


@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_cf_values_are_xarrays(device, tmp_path, zarr_format):
    data = write_weather(tmp_path, zarr_format)
    names = ["temperature", "sea_temperature", "wind"]
    field = Field(names, select={"level": [2, 1]}, offsets={"time": 1}, decode_cf=True, pad="wrap")
    crops = RandomCrops(str(tmp_path), {"time": 1, "longitude": 10}, n=64)
    (batch,) = loader_for(crops, 64, device, fields={"x": field})
    assert batch.origin[:, 3].max() > 24 - 10 and np.isnan(batch["x"][:, 4]).any()
    data = data.load()
    for actual, (time, _, _, x) in zip(batch["x"], batch.origin, strict=True):
        part = data.isel(time=(time + 1) % 12, level=[2, 1], longitude=(x + np.arange(10)) % 24)
        expected = np.concatenate([part[name].values.reshape(-1, 20, 10) for name in names])
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_channel_axis_says_where_arrays_are_stacked(device, tmp_path):
    (a_uri, a), (b_uri, b) = numbered(tmp_path / "a", (4, 2)), numbered(tmp_path / "b", (4, 3), 50)
    field = Field(["a", "b"], channel_axis=1, mean=np.arange(5))
    (batch,) = loader_for(
        damacy.Tiles({"a": a_uri, "b": b_uri}, {0: 4}), 1, device, fields={"x": field}
    )
    np.testing.assert_array_equal(batch["x"][0], np.hstack([a, b]) - np.arange(5))


def test_unnamed_axes_align_from_the_last_and_length_one_broadcasts(tmp_path):
    image_uri, image = numbered(tmp_path / "image", (3, 10, 12))
    source = {"image": image_uri, "one": save(tmp_path / "one", image[1:2])}
    source["plane"] = save(tmp_path / "plane", image[2])
    (batch,) = loader_for(RandomCrops(source, (2, 4, 5), n=16), 16)
    assert set(batch.origin[:, 0]) == {0, 1}
    for row, (c, y, x) in enumerate(batch.origin):
        crop = image[:, y : y + 4, x : x + 5]
        for name, expected in {
            "image": crop[c : c + 2],
            "one": crop[1:2],
            "plane": crop[2],
        }.items():
            np.testing.assert_array_equal(batch[name][row], expected, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": {"w": 0}}, "names the axis 'w'"),
        ({"select": {"c": 3}}, "selects 3 of an axis of length 3"),
        ({"select": {"c": [-4]}}, "of an axis of length 3"),
        ({"select": {"c": "DAPI"}}, "selects 'DAPI'"),
        ({"select": {"y": 0}, "offsets": {-2: 1}}, "select and offsets"),
        ({"offsets": {"x": range(13)}}, "no sample fits on axis 'x'"),
        ({"offsets": {"x": range(2)}}, "quarter turn"),
        ({"mean": [1, 2]}, "3 channels"),
        ({"pad": -1, "dtype": "int16"}, "holds int32"),
        ({"pad": 0.5}, "int32 cannot hold"),
        ({"arrays": ["image", "half"]}, "would not be aligned"),
        ({"arrays": "absent"}, "no array named 'absent'"),
    ],
)
def test_a_field_that_does_not_fit_is_refused(tmp_path, options, message):
    source = {
        name: numbered(tmp_path / name, shape, dims=list("cyx"))[0]
        for name, shape in {"image": (3, 10, 12), "half": (3, 5, 6)}.items()
    }
    crops = RandomCrops(source, {"y": 4, "x": 4}, 1, turn=(1, 2) if "turn" in message else ())
    with pytest.raises(damacy.DamacyError, match=message):
        loader_for(crops, fields={"image": Field(**options)})


@pytest.mark.parametrize(
    "options",
    [
        {"std": 0},
        {"mean": [1, np.nan]},
        {"mean": 1, "dtype": "uint8"},
        {"pad": "mirror"},
        {"pad": {0: 1, 1: 2}},
        {"select": {0: []}},
        {"select": {0: [1.5]}},
        {"offsets": {0: "a"}},
        {"offsets": [1, 2]},
        {"arrays": []},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Field(**options)
