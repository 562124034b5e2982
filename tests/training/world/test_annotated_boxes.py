"""The example that trains on a pyramid with label boxes, and its preview."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from cli_support import call_damacy
from world_data import pyramid

EXAMPLE = Path(__file__).parents[3] / "docs/examples/annotated_boxes.py"


def cells(shape, size, first):
    """Whether the centre of each voxel lies in a cell. All are in nanometres."""
    z, y, x = np.indices(shape) * size + np.reshape(first, (3, 1, 1, 1))
    return np.sin(z / 41) + np.sin(y / 23) + np.sin(x / 29) > 0


@pytest.fixture
def volume(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    for group in "", "boxes":
        zarr.create_group(tmp_path / group, zarr_format=2)
    levels = [cells((96 >> n,) * 3, 4 << n, [2 * 2**n - 2] * 3) for n in range(3)]
    pyramid(
        tmp_path / "em",
        [(70 + 120 * each).astype("u1") for each in levels],
        "zyx",
        [4] * 3,
        chunks=32,
    )
    for name, size, first in ("a", 5, [31, 60.5, 17]), ("b", 3, [200, 111, 190]):
        label = 7 * cells((150 // size,) * 3, size, first).astype("u4")
        pyramid(tmp_path / "boxes" / name, [label], "zyx", [size] * 3, first, chunks=32)
    return tmp_path


def test_labels_lie_on_the_image_in_the_preview(volume, monkeypatch):
    from damacy.training.preview import figure

    monkeypatch.setattr(figure, "draw_figure", lambda shown: shown)
    with runpy.run_path(str(EXAMPLE))["make_loader"](volume, output="numpy") as loader:
        shown = loader.preview(12)
    overlay = shown.panels[-1]
    assert overlay.title.startswith("label over raw")
    raw, label = np.array(overlay.values), np.array(overlay.labels)
    assert set(np.unique(label)) == {-100, 0, 7}
    assert ((raw > 0) == (label > 0))[label >= 0].mean() > 0.96


def test_the_command_shows_a_box_that_is_smaller_than_its_crops(volume):
    picture = volume / "box.png"
    finished = call_damacy("preview", volume / "em", "--labels", volume / "boxes/a", "-o", picture)
    assert finished.returncode == 0, finished.stderr
    assert picture.stat().st_size


def test_it_learns(volume, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(volume), str(volume / "crops.png")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")["loader"].close()
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < min(first, 0.2) and (volume / "crops.png").stat().st_size
