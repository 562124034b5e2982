"""Windows, fixed samples and padded batches."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import zarr
from training_data import loader_for, numbered, ome_image, places

import damacy
from damacy import Field, InvalidArgument, RandomCrops, Sample, Tiles, Windows
from damacy.training.binding import bind


def all_drawn(sampler, fields=None, epoch=0):
    """(source, *origin) of each sample, without reading it."""
    draws = bind(sampler, None, fields, 1, None).draws
    drawn = draws.draw(epoch, np.arange(draws.total))
    return list(map(tuple, np.column_stack([drawn.source, drawn.origin]).tolist()))


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Two arrays, whose voxels tell their source and time."""
    folder = tmp_path_factory.mktemp("series")
    uris = [
        numbered(folder / str(n), (length, 5), 1000 * n, dims=["time", "x"])[0]
        for n, length in enumerate([30, 21])
    ]
    return damacy.open(uris)


def test_each_origin_comes_once_in_an_order_of_the_seed_and_the_epoch(series):
    shape, stride = {"time": 4, "x": 2}, {"time": 3}
    expected = [
        (source, time, x)
        for source, array in enumerate(series)
        for time, x in itertools.product(range(0, array.shape[0] - 3, 3), range(4))
    ]
    assert all_drawn(Windows(series, shape, stride, shuffle=False), epoch=5) == expected
    orders = [
        all_drawn(Windows(series, shape, stride, seed=s), epoch=e) for s in (0, 1) for e in (0, 1)
    ]
    assert all(sorted(order) == expected for order in orders)
    assert len({tuple(order) for order in [expected, *orders]}) == 5
    assert all_drawn(Windows(series, shape, stride, fixed=True), epoch=7) == orders[0]


def test_the_order_is_the_one_that_stored_states_count_in(series):
    times = [time for _, time, _ in all_drawn(Windows(series[0], {"time": 23}), epoch=2)]
    assert times[:6] == [6, 7, 4, 5, 1, 2]


@pytest.mark.parametrize("total", [3, 5])
def test_all_orders_are_about_equally_likely(series, total):
    draws = bind(Windows(series[0], {"time": 31 - total}), None, None, 1, None).draws
    starts = Counter(tuple(draws.draw(e, np.arange(2)).origin[:, 0]) for e in range(1500))
    expected = 1500 / (total * (total - 1))
    assert len(starts) == total * (total - 1)
    assert all(abs(count - expected) < 4 * expected**0.5 for count in starts.values())


def test_a_billion_windows_need_no_table(tmp_path):
    zarr.create_array(tmp_path, shape=(10**5, 103, 103), chunks=(10, 103, 103), dtype="u1")
    windows = Windows(damacy.open(tmp_path), (1, 4, 4), valid={0: np.full(10**5, True)})
    tracemalloc.start()
    draws = bind(windows, None, None, 1, None).draws
    origins = draws.draw(0, np.arange(10**9 - 5000, 10**9)).origin
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert draws.total == 10**9 and peak < 16 << 20
    assert len(np.unique(origins, axis=0)) == 5000
    np.testing.assert_allclose(origins.mean(axis=0) / [10**5, 100, 100], 0.5, atol=0.03)
    assert abs(np.corrcoef(origins[:-1, 0], origins[1:, 0])[0, 1]) < 0.06


@pytest.mark.parametrize("seed", range(25))
def test_no_field_touches_an_index_that_is_not_valid(series, seed):
    rng = np.random.default_rng(seed)
    flags = [rng.random(array.shape[0]) > 0.08 for array in series]
    pad, stride = [None, -1, "edge", "reflect", "wrap"][seed % 5], int(rng.integers(1, 4))
    history = range(-int(rng.integers(1, 5)), 1, int(rng.integers(1, 3)))
    fields = {
        "input": Field("image", offsets={"time": history}, pad=pad),
        "target": Field("image", offsets={"time": rng.integers(1, 6, 2).tolist()}, pad=pad),
    }
    expected = []
    (batch,) = loader_for(Windows(series, {"time": 1}, stride), 99, fields=fields)
    for row, (_, source, *origin) in enumerate(places([batch])):
        voxels = np.concatenate([batch[name][row, :, 0] for name in fields])
        if flags[source][voxels[voxels >= 0] % 1000 // 5].all():
            expected.append((source, *origin))
    found = all_drawn(Windows(series, {"time": 1}, stride, valid={"time": flags}), fields)
    assert sorted(found) == sorted(expected)


def test_flags_count_on_the_array_that_origins_count_on(tmp_path):
    values = np.zeros((10, 2), "u1")
    source = {
        "image": ome_image(tmp_path / "a", values, "yx"),
        "part": ome_image(tmp_path / "b", values[3:], "yx", translation=[3, 0]),
    }
    fields = {"image": Field(), "part": Field(offsets={"y": 1})}
    windows = Windows(source, {"y": 1}, valid={"y": np.arange(10) != 6}, shuffle=False)
    assert [y for _, y, _ in all_drawn(windows, fields)] == [2, 3, 4, 7, 8]


@pytest.mark.parametrize(
    ("shape", "valid", "fields", "message"),
    [
        ({"time": 22}, None, None, r"no sample fits on axis 'time' .* \(21, 5\)"),
        ({"time": 1}, {"time": [True] * 30}, None, "30 flags for axis 'time'.* length 21"),
        ({"time": 1}, {"day": [True]}, None, "axis 'day'"),
        ({"time": 1, "x": 3}, {"x": [1, 1, 0, 1, 1]}, None, "axis 'x', where 4 of 5 are"),
        ({"time": 1}, {"x": [1, 1, 0, 1, 1]}, {"image": Field(select={"x": 2})}, "axis 'x'"),
    ],
)
def test_windows_that_do_not_fit_are_refused(series, shape, valid, fields, message):
    with pytest.raises(InvalidArgument, match=message):
        loader_for(Windows(series, shape, valid=valid), fields=fields)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 0},
        {"stride": {"x": 1.5}},
        {"valid": [True]},
        {"valid": {"x": [3, 17]}},
        {"valid": {"x": True}},
        {"valid": {"x": [[True]] * 3}},
    ],
    ids=str,
)
def test_malformed_windows_are_refused(series, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Windows(series, {"time": 1}, **options)


def ranks_of(sampler, size, world, **options):
    return [loader_for(sampler, size, rank=n, world_size=world, **options) for n in range(world)]


def test_windows_resume_at_another_world_size(series):
    windows = Windows(series, {"time": 2, "x": 4}, valid={"x": [1, 1, 1, 1, 1]}, seed=3)
    seen = []
    for loader in ranks_of(windows, 4, 2):
        loader.set_epoch(1)
        seen += places(itertools.islice(loader, 3))
    state = loader.state_dict()
    for loader in ranks_of(windows, 5, 3):
        loader.load_state_dict(state)
        seen += places(loader)
    assert [each[1:] for each in sorted(seen)] == all_drawn(windows, epoch=1)
    other = Windows(series, {"time": 2, "x": 4}, valid={"x": [1, 1, 1, 1, 0]}, seed=3)
    with pytest.raises(InvalidArgument, match="another data set or sampler"):
        loader_for(other).load_state_dict(state)


def test_fixed_crops_are_the_same_in_every_epoch(series):
    options = {"sources": series, "shape": (3, 3), "n": 16, "flip": "x", "turn": (0, 1)}
    fixed, fresh = (loader_for(RandomCrops(**options, fixed=f), 16) for f in (True, False))
    (first,), (second,), (start,), (later,) = fixed, fixed, fresh, fresh
    np.testing.assert_array_equal(first["image"], second["image"])
    np.testing.assert_array_equal(first["image"], start["image"])
    assert places([later]) != places([start])
    with pytest.raises(InvalidArgument, match="another data set or sampler"):
        fresh.load_state_dict(fixed.state_dict())


@pytest.mark.parametrize(("total", "size", "world"), [(13, 4, 3), (2, 1, 3), (7, 3, 1), (8, 2, 2)])
@pytest.mark.parametrize("kind", ["crops", "tiles", "generator"])
def test_pad_last_gives_equal_batches_and_each_sample_once(
    series, caplog, kind, total, size, world
):
    array, options = series[0].isel(time=slice(total)), {"pad_last": True}
    seen = []
    for rank in range(world):
        if kind == "generator":
            sampler = (Sample(array.uri, [(n, n + 1), (0, 5)]) for n in range(total))
            options["sources"] = array
        else:
            sampler = Tiles(array, (1, 5)) if kind == "tiles" else RandomCrops(array, (1, 5), total)
        with loader_for(sampler, size, rank=rank, world_size=world, **options) as loader:
            batches = list(loader)
            assert len(batches) == -(-total // (size * world))
            assert kind == "generator" or len(loader) == len(batches)
            assert (loader.state_dict()["position"], loader.state_dict()["finished"]) == (
                total,
                True,
            )
        for batch in batches:
            assert batch["image"].shape == (size, 1, 5) and batch.valid.shape == (size,)
            np.testing.assert_array_equal(batch["image"][:, 0, 0], 5 * batch.origin[:, 0])
            seen += batch.index[batch.valid].tolist()
    assert sorted(seen) == list(range(total))
    assert not caplog.text


def test_a_repeat_of_an_unreadable_sample_is_not_listed_as_skipped(tmp_path):
    uri, _ = numbered(tmp_path, (5, 2), chunks=(1, 2))
    (tmp_path / "c/4/0").write_bytes(b"damaged")
    _, last = loader_for(Tiles(uri, (1, 2)), 4, pad_last=True, on_error="skip")
    assert last.valid.tolist() == [True, False, False, False]
    assert {each.row for each in last.skipped} == {0}


def test_without_pad_last_all_rows_are_valid(series):
    batches = loader_for(RandomCrops(series, (1, 1), 6), 4)
    assert [batch.valid.tolist() for batch in batches] == [[True] * 4, [True] * 2]
    with pytest.raises(ValueError, match="pad_last"):
        loader_for(RandomCrops(series, (1, 1), 6), pad_last=True, drop_last=True)
