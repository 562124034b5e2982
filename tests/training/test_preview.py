"""`Loader.preview` and `damacy preview`."""

import sys

import numpy as np
import pytest
import zarr
from cli_support import call_damacy, error_of
from matplotlib.image import imread
from training_data import loader_for, numbered, places, save, write_plate, write_weather

import damacy
from damacy import Field, RandomCrops, Sample, Windows
from damacy.training.preview import figure


@pytest.fixture
def shown(monkeypatch):
    """What each preview was about to draw."""
    drawn, draw_figure = [], figure.draw_figure
    monkeypatch.setattr(figure, "draw_figure", lambda each: drawn.append(each) or draw_figure(each))
    return drawn


def test_a_preview_shows_the_next_samples_and_moves_nothing(device, tmp_path, shown):
    rng = np.random.default_rng(0)
    cells = np.zeros((6, 20, 20), "u8")
    cells[4, 3:, 5:] = 2**60
    source = {
        "cells": save(tmp_path / "a", cells, dims=list("zyx")),
        "$raw_": save(tmp_path / "b", rng.integers(0, 999, cells.shape), dims=list("zyx")),
    }
    crops = RandomCrops(source, {"y": 12, "x": 10}, 12, flip="x")
    fields = {"cells": Field(), "$raw_$": Field("$raw_", mean=500, std=100)}
    with loader_for(crops, 4, device, fields=fields) as loader:
        batches = iter(loader)
        next(batches)
        state, picture = loader.state_dict(), loader.preview(2)
        assert loader.state_dict() == state
        batch, last = batches
    assert last.index.tolist() == [8, 9, 10, 11]
    plain, overlaid = shown[0].panels
    assert overlaid.title == "cells over $raw_$"
    np.testing.assert_array_equal(plain.values, batch["$raw_$"][:2, 4])
    np.testing.assert_array_equal(overlaid.labels, batch["cells"][:2, 4])
    for axes, (_, y, x), labels in zip(
        picture.axes[2:], batch.origin, overlaid.labels, strict=False
    ):
        assert f"y={y} x={x}\nslice 4 of z" in axes.get_xlabel()
        np.testing.assert_array_equal(axes.images[1].get_array()[..., 3] > 0, labels > 0)
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_a_preview_loses_no_sample_of_a_generator(tmp_path, shown):
    uri, values = numbered(tmp_path)
    samples = (Sample(uri, [(n, n + 5), (0, 5)]) for n in range(3))
    loader = loader_for(samples, 2, sources=uri)
    loader.preview()
    np.testing.assert_array_equal(
        shown[0].panels[0].values, [values[n : n + 5, :5] for n in range(3)]
    )
    assert [origin for _, _, origin, _ in places(loader)] == [0, 1, 2]


def test_a_preview_has_colours_curves_and_numbers(tmp_path, shown):
    steps = np.arange(9)
    arrays = {
        "camera": np.ones((9, 6, 8, 3), "u1"),
        "action": np.outer(steps, [1, 2]),
        "gain": steps,
    }
    source = {name: save(tmp_path / name, values) for name, values in arrays.items()}
    fields = {"camera": Field(), "action": Field(), "gain": Field(offsets={0: 1})}
    picture = loader_for(Windows(source, {0: 3}, shuffle=False), fields=fields).preview(1)
    camera, action, gain = picture.axes
    assert camera.images[0].get_array().shape == (6, 8, 3)
    assert [line.get_ydata().tolist() for line in action.lines] == [[0, 1, 2], [0, 2, 4]]
    assert gain.texts[0].get_text() == "1"


def test_a_preview_without_matplotlib_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, figure.__name__)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    message = error_of(call_damacy("preview", numbered(tmp_path)[0], "-o", tmp_path / "a.png"))
    assert "damacy[preview]" in message


def test_the_command_lays_a_plates_labels_over_its_images(tmp_path, monkeypatch, shown):
    truth = write_plate(tmp_path / "plate.zarr")
    monkeypatch.chdir(tmp_path)
    finished = call_damacy("preview", "plate.zarr", "--count", 2, "--foreground")
    assert finished.returncode == 0 and "source 1: " in finished.stdout, finished.stderr
    *channels, overlaid = shown[0].panels
    assert [panel.title for panel in channels] == ["image: DAPI", "image: GFP", "image: Phase"]
    for caption, image, labels in zip(
        shown[0].captions, overlaid.values, overlaid.labels, strict=True
    ):
        source, z = int(caption.split()[1]), int(caption.split("z=")[1].split()[0])
        np.testing.assert_array_equal(image, truth[source]["DAPI"][z])
        np.testing.assert_array_equal(labels, truth[source]["label"][z])
    assert (np.ptp(imread("preview.png")[..., :3], axis=2) > 0.3).mean() > 0.001  # coloured


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_the_command_decodes_a_groups_variables(tmp_path, shown):
    write_weather(tmp_path / "w")
    options = "--crop", "10,24", "--count", 1, "-o", tmp_path / "w.png"
    assert call_damacy("preview", tmp_path / "w", *options).returncode == 0
    panels = {panel.title: panel.values[0] for panel in shown[0].panels}
    assert list(panels) == ["temperature", "wind", "sea_temperature"]
    assert panels["temperature"].shape == (10, 24) and 200 < panels["temperature"].mean() < 300


def test_the_command_takes_labels_and_names_its_mistakes(tmp_path, shown):
    uri, values = numbered(tmp_path / "image")
    labels, output = save(tmp_path / "ids", values // 100), ("-o", tmp_path / "a.png")
    assert call_damacy("preview", uri, "--labels", labels, "--count", 1, *output).returncode == 0
    np.testing.assert_array_equal(shown[0].panels[1].labels[0], values // 100)
    zarr.create_group(tmp_path / "empty")
    for arguments, message in [
        ([tmp_path / "empty"], "has no array of its own"),
        ([uri, "--foreground"], "has no labels"),
        ([uri, "--crop", "40,4"], "no sample fits on axis 0"),
        ([uri, "--labels", save(tmp_path / "small", values[::2])], "would not be aligned"),
    ]:
        assert message in error_of(call_damacy("preview", *arguments, *output))
    with pytest.raises(ValueError, match="count"):
        damacy.Loader(RandomCrops(uri, (2, 2), 1), 1, output="numpy").preview(0)
