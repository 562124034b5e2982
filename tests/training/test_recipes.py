"""The recipes in docs/examples: their batches, against xarray and NumPy, and their training."""

import itertools
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from pipeline_helpers import CPU, MiB
from recipe_data import write_cases, write_episodes, write_wells, write_years

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SEEDS = 0, 1


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def loaders_of(script, device, *arguments):
    settings = {"output": "numpy", "max_gpu_memory_bytes": 32 * MiB, "pop_timeout_s": 60}
    make_loaders = runpy.run_path(str(EXAMPLES / script))["make_loaders"]
    return make_loaders(*arguments, device=device.setting, **settings)


def samples_of(batches):
    """Each real row: its fields, with its source, origin, flips and turns."""
    return [
        {name: values[row].copy() for name, values in batch.items()}
        | {name: getattr(batch, name)[row] for name in ("source", "origin", "flips", "turns")}
        for batch in batches
        for row in np.flatnonzero(batch.valid)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_forecasting_takes_each_whole_window_of_its_years(device, tmp_path, seed):
    data = write_years(tmp_path, seed, steps=(9, 7)).sel(level=[500, 850])
    missing = np.array(data.attrs["missing_dates"], "M8[ns]")
    mean, std = np.reshape([[255, 280, 0, 0, 290], [5, 5, 10, 10, 3]], (2, 5, 1, 1))
    loaders = loaders_of("forecasting.py", device, tmp_path)
    for loader, years in zip(loaders, [slice("1979", "2017"), "2018"], strict=True):
        part = data.sel(time=years)
        stacked = np.hstack(
            [part["temperature"], part["wind"], part["sea_temperature"].values[:, None]]
        )
        values = np.pad(
            np.nan_to_num((stacked - mean) / std), [(0, 0)] * 2 + [(2, 2), (0, 0)], "edge"
        )
        samples, present = samples_of(loader), ~np.isin(part["time"], missing)
        for sample in samples:
            time, _, _, x = sample["origin"]
            context = values[time].take(range(x - 2, x + 18), axis=2, mode="wrap")
            target = values[time + 2, :, 2:-2].take(range(x, x + 16), axis=2, mode="wrap")
            np.testing.assert_allclose(sample["input"], context, atol=1e-5)
            np.testing.assert_allclose(sample["target"], target, atol=1e-5)
        times = np.flatnonzero(present[:-2] & present[2:])
        origins = sorted(tuple(sample["origin"][[0, 3]]) for sample in samples)
        assert origins == list(itertools.product(times, [0, 16]))


@pytest.mark.parametrize("seed", SEEDS)
def test_robot_windows_stay_in_their_episodes(device, tmp_path, seed):
    arrays, edges = write_episodes(tmp_path, seed)
    seen = []
    for loader, first in zip(
        loaders_of("robot_episodes.py", device, tmp_path), [0, 9], strict=True
    ):
        for sample in samples_of(loader):
            start, stop = edges[first + sample["source"] :][:2]
            step = sample["origin"][0]
            camera = arrays["camera"][start:stop].take([max(step - 1, 0), step], axis=0)
            action = arrays["action"][start:stop].take(range(step, step + 4), axis=0, mode="clip")
            np.testing.assert_allclose(sample["camera"], camera / 255, atol=1e-6)
            np.testing.assert_array_equal(sample["action"], action)
            seen.append(start + step)
    assert sorted(seen) == list(range(edges[-1]))


@pytest.mark.parametrize("seed", SEEDS)
def test_segmentation_sees_the_rare_class_and_validates_on_fixed_crops(device, tmp_path, seed):
    cases = write_cases(tmp_path, seed)
    training, validation = loaders_of("balanced_classes.py", device, tmp_path)
    trained, validated = samples_of(training), samples_of(validation)
    for samples, first in (trained, 1), (validated, 0):
        for sample in samples:
            box = tuple(map(slice, sample["origin"], np.add(sample["origin"], (8, 16, 16))))
            flipped = np.flatnonzero(sample["flips"])
            ct, seg = (
                np.flip(each[box], flipped) for each in cases[first + sample["source"]].values()
            )
            np.testing.assert_allclose(sample["ct"][0], (ct.clip(-160, 240) - 40) / 100, atol=1e-6)
            np.testing.assert_array_equal(sample["seg"], seg)
    assert 20 <= sum(2 in sample["seg"] for sample in trained) <= 46  # a third of 96
    assert len(validated) == 10 and all(sample["seg"].any() for sample in validated)
    np.testing.assert_equal(samples_of(validation), validated)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_plate_is_split_by_well(device, tmp_path, seed):
    wells = write_wells(tmp_path, seed)
    held_out = wells.pop(well := list(wells)[seed])
    training, validation = loaders_of("plate_split.py", device, tmp_path, [well])
    trained, validated = samples_of(itertools.islice(training, 4)), samples_of(validation)
    for samples, images in (trained, [*itertools.chain(*wells.values())]), (validated, held_out):
        for sample in samples:
            image, (_, z, y, x) = images[sample["source"]], sample["origin"]
            signals = (
                (image["Phase"] - 900.0) / 50,
                (image["GFP"] - 50.0) / 50,
                (image["DAPI"] - 300.0) / 200,
            )
            crop = np.array(signals)[:, z : z + 5, y : y + 24, x : x + 24]
            crop = np.rot90(np.flip(crop, np.flatnonzero(sample["flips"])), sample["turns"], (2, 3))
            np.testing.assert_allclose(sample["input"], crop[:2], atol=1e-6)
            np.testing.assert_allclose(sample["target"], crop[2:, 2], atol=1e-6)
    assert len(validated) == sum(2 * (len(image["DAPI"]) - 4) for image in held_out)


@pytest.mark.parametrize(
    ("script", "write", "arguments"),
    [
        ("robot_episodes.py", lambda path, seed: write_episodes(path, seed, 30), []),
        ("balanced_classes.py", write_cases, []),
        ("plate_split.py", write_wells, ["B/2"]),
    ],
    ids=["episodes", "classes", "plate"],
)
def test_a_recipe_learns(real_device, tmp_path, monkeypatch, capsys, script, write, arguments):
    import torch

    write(tmp_path, 0)
    if real_device is CPU:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path), *arguments])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more only spin, on models this small
    try:
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    finally:
        torch.set_num_threads(threads)
    errors = [float(each) for each in re.findall(r"samples: (\S+)", capsys.readouterr().out)]
    assert errors[-1] < 0.7 * errors[0]
