"""The axes, channels and placement that OME-Zarr 0.1 to 0.6 give a level."""

import numpy as np
import pytest
from ome_data import opener, rewrite, write_group, write_image

import damacy

OMERO = {"channels": [{"label": "DAPI"}, {"label": "Gru\u0308n"}]}
TYPED = [{"name": "stain", "type": "channel"}, {"name": "y", "unit": "meter"}, {"name": "x"}]


def level(path, *steps):
    return {"path": path, "coordinateTransformations": list(steps)}


def scale(*values, **ends):
    return {"type": "scale", "scale": values, **ends}


def translation(*values, **ends):
    return {"type": "translation", "translation": values, **ends}


def written(path, pyramids, shapes, zarr_format=2):
    group = write_group(path, zarr_format, multiscales=pyramids, omero=OMERO)
    for name, shape in shapes.items():
        group.create_array(name, shape=shape, dtype="u1")
    return damacy.open(path)


def in_systems(output):
    """The levels lead to a system that is not the first."""
    systems = [{"name": "atlas", "axes": TYPED[::-1]}, {"name": "own", "axes": TYPED}]
    return {"coordinateSystems": systems, "datasets": [level("s/0", scale(1, 1, 1, output=output))]}


@pytest.mark.parametrize(
    ("zarr_format", "pyramid", "dims"),
    [
        pytest.param(2, {}, "t c z y x", id="0.1 and 0.2"),
        pytest.param(2, {"axes": ["c", "y", "x"]}, "c y x", id="0.3"),
        pytest.param(2, {"axes": TYPED}, "stain y x", id="0.4"),
        pytest.param(3, {"axes": TYPED}, "stain y x", id="0.5"),
        pytest.param(3, in_systems("own"), "stain y x", id="draft of 0.6"),
        pytest.param(3, in_systems({"name": "own"}), "stain y x", id="0.6"),
    ],
)
def test_each_version_names_axes_and_channels(tmp_path, zarr_format, pyramid, dims):
    shape = [2 if name in ("c", "stain") else 3 for name in dims.split()]
    pyramids = [{"datasets": [{"path": "s/0"}]} | pyramid]
    image = written(tmp_path, pyramids, {"s/0": shape}, zarr_format)
    for array in image.levels[0], damacy.open(tmp_path / "s/0"), damacy.open(tmp_path / "s")["0"]:
        assert (array.dims, array.channels) == (tuple(dims.split()), ("DAPI", "Grün"))


def test_each_pyramid_has_its_own_axes_and_placement(tmp_path):
    first = {
        "axes": TYPED,
        "datasets": [level("0", scale(1, 2, 3)), level("1", scale(1, 4, 6), translation(0, 1, 2))],
        "coordinateTransformations": [scale(1, 10, 10)],
    }
    second = {"axes": TYPED[::-1], "datasets": [{"path": "other"}]}
    image = written(tmp_path, [first, second], {"0": (2, 4, 4), "1": (2, 2, 2), "other": (4, 4, 2)})
    assert len(image.levels) == 2
    placement = image.levels[1].placement
    assert placement[:3] == ((1, 40, 60), (0, 10, 20), (None, "meter", None))
    assert placement.finest_scale == (1, 20, 30)
    assert image.levels[1].without_placement().placement is None
    for other in image["other"], damacy.open(tmp_path / "other"):
        assert (other.dims, other.channels) == (("x", "y", "stain"), ("DAPI", "Grün"))
        assert other.placement is None


def test_label_of_0_6_is_placed_by_its_image(tmp_path):
    def pyramid(*onward):
        datasets = [level("0", scale(1, 2, 2, output={"name": "own"}))]
        systems = [{"name": "own", "axes": TYPED}]
        fields = {"datasets": datasets, "coordinateTransformations": list(onward)}
        return [{"coordinateSystems": systems, **fields}]

    ends = {"input": {"name": "own", "path": "labels/a"}, "output": {"name": "own"}}
    written(tmp_path, pyramid(translation(0, 5, 7, **ends)), {"0": (2, 4, 4)}, 3)
    write_group(tmp_path / "labels", 3, labels=["a"])
    alone = written(tmp_path / "labels/a", pyramid(), {"0": (1, 4, 4)}, 3)
    image = damacy.open(tmp_path)
    assert image.levels[0].placement.translation == (0, 0, 0)
    for label in alone, image.labels["a"]:
        assert label.levels[0].placement[:2] == ((1, 2, 2), (0, 5, 7))


@pytest.mark.parametrize("store", ["files", "web", "s3"])
@pytest.mark.parametrize("path", ["0", "s/0"])
def test_axes_are_not_lost_with_a_damaged_parent(tmp_path, store, path):
    root = tmp_path / "data"
    write_image(root, axes="xy", levels=[path])
    with opener(store, root) as open_:
        assert open_(path).dims == ("x", "y")
        (root / ".zattrs").write_text('{"multiscales": [')
        array = open_(path)
    assert array.shape == (2, 2)
    for name in "dims", "channels", "placement":
        with pytest.raises(damacy.DecodeError, match=r"a group above it.*\.zattrs"):
            getattr(array, name)


def test_link_to_a_level_has_its_axes(tmp_path):
    write_image(tmp_path / "image", axes="xy")
    write_group(tmp_path / "set")
    (tmp_path / "set/raw").symlink_to("../image/0")
    for array in damacy.open(tmp_path / "set/raw"), damacy.open(tmp_path / "set")["raw"]:
        assert array.dims == ("x", "y")
    (tmp_path / "image/.zattrs").write_text("")
    with pytest.raises(damacy.DecodeError, match="a group above it"):
        damacy.open(tmp_path / "set")["raw"].dims  # noqa: B018


def test_array_under_a_damaged_parent_keeps_its_voxels_and_own_names(tmp_path):
    write_image(tmp_path)
    rewrite(tmp_path / "0/.zattrs", _ARRAY_DIMENSIONS=["y", "x"])
    (tmp_path / ".zattrs").write_text("")
    array = damacy.open(tmp_path / "0")
    assert array.dims == ("y", "x")
    np.testing.assert_array_equal(array.read(), np.ones((2, 2)))
