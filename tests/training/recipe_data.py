"""Seeded stores for the recipes in docs/examples. Each writer gives back what it stored."""

import numpy as np
import zarr
from training_data import AXES


def write_years(path, seed, steps=(40, 12)):
    """Waves that travel east, with so many steps before 2018 and in it. Some dates are missing."""
    import xarray

    rng = np.random.default_rng(seed)
    numbers = np.arange(-steps[0], steps[1])
    times = np.datetime64("2018-01-01", "ns") + numbers * np.timedelta64(6, "h")
    time, level, y, x = np.ogrid[: len(times), :4, :16, : 24 + 4 * (seed % 3)]
    wave = np.sin((x - time) * 2 * np.pi / 12 + y / 3 + level) + rng.normal(0, 0.01, x.shape)
    absent = [rng.integers(steps[0]), steps[0] + rng.integers(steps[1])]
    wave[absent] = np.nan
    sea = 290 + 3 * wave[:, 0]
    sea[:, 4:8, 5:9] = np.nan
    levels = rng.permutation([250, 500, 700, 850])
    dims = "time", "level", "latitude", "longitude"
    variables = {
        "temperature": (dims, 255 + (levels[level] - 500) / 14 + 5 * wave),
        "wind": (dims, (10 * wave).astype(np.float32)),
        "sea_temperature": (("time", *dims[2:]), sea),
    }
    labels = {"time": times, "level": levels, "latitude": np.linspace(75, -75, 16)}
    data = xarray.Dataset(variables, labels, {"missing_dates": times[absent].astype(str).tolist()})
    packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 270.0, "_FillValue": -32767}
    encoding = {
        "temperature": packed | {"chunks": (int(rng.integers(3, 9)), 3, 16, 20)},
        "sea_temperature": packed | {"chunks": (9, 16, 32)},
    }
    data.to_zarr(path, encoding=encoding, zarr_format=2 + seed % 2, consolidated=False)
    return xarray.open_zarr(path, consolidated=False, chunks=None).load()


def write_episodes(path, seed, count=10):
    """A dot that moves at its episode's speed. Gives the arrays, and where episodes start."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 16, count)
    place = np.concatenate([rng.random() + rng.uniform(-0.1, 0.1) * np.arange(n) for n in lengths])
    glow = 200 * np.exp(-((np.linspace(-1, 2, 8) - place[:, None]) ** 2))
    camera = (glow[:, None, :, None] + rng.integers(0, 9, (len(place), 6, 8, 3))).astype("u1")
    arrays = {"camera": camera, "action": np.outer(place, [1, -1, 0.5]).astype("f4")}
    group = zarr.create_group(path, zarr_format=2 + seed % 2)
    for name, values in arrays.items():
        steps = int(rng.integers(5, 40))
        group.create_array(f"data/{name}", data=values, chunks=(steps, *values.shape[1:]))
    group.create_array("meta/episode_ends", data=lengths.cumsum())
    return arrays, [0, *lengths.cumsum()]


def write_cases(path, seed, count=3):
    """Volumes of different sizes, with a large soft organ and a small dense lesion."""
    rng, group, cases = np.random.default_rng(seed), zarr.create_group(path), []
    for number in range(count):
        seg = np.zeros(rng.integers([16, 36, 36], [22, 44, 44]), "u1")
        seg[:8, :14, :14] = 1
        seg[-3:, -4:, -4:] = 2
        ct = (np.array([-900, 60, 700])[seg] + rng.normal(0, 30, seg.shape)).astype("i2")
        cases.append({"ct": ct, "seg": seg})
        for name, values in cases[-1].items():
            group.create_array(f"case{number}/{name}", data=values, chunks=(12, 24, 24))
    return cases


def write_wells(path, seed, wells=("A/1", "A/2", "B/2")):
    """Two images in each well, whose channels have any order. Gives them by well, at time 0."""
    rng, truth = np.random.default_rng(seed), {}

    def group(name, **fields):
        return zarr.create_group(f"{path}/{name}", attributes={"ome": {"version": "0.5", **fields}})

    group("", plate={"wells": [{"path": well} for well in wells]})
    for well in wells:
        group(well, well={"images": [{"path": "0"}, {"path": "1"}]})
        for image in "01":
            cells = rng.random((2, int(rng.integers(5, 8)), 26, 50))
            signals = {"DAPI": 100 + 400 * cells, "GFP": 100 * cells**2, "Phase": 950 - 99 * cells}
            names = rng.permutation(list(signals)).tolist()
            values = np.stack([signals[name] for name in names], axis=1).astype("u2")
            omero = {"channels": [{"label": name} for name in names]}
            pyramid = {"axes": AXES, "datasets": [{"path": "0"}]}
            holder = group(f"{well}/{image}", multiscales=[pyramid], omero=omero)
            holder.create_array("0", data=values, chunks=(1, 2, 4, 26, 32))
            truth.setdefault(well, []).append(dict(zip(names, values[0], strict=True)))
    return truth
