"""Arrays with one voxel on an axis: one slice of it, or the same for all of it."""

import numpy as np
import pytest
import xarray
from training_data import loader_for, ome_image

import damacy
from damacy import Field, InvalidArgument, RandomCrops, Tiles

WORLD = np.arange(12 * 20 * 24, dtype="i4").reshape(12, 20, 24)


def only_batch(sampler, **options):
    (batch,) = loader_for(sampler, 512, **options)
    return batch


def pair(folder, label, at, image_at=(0, 0, 0), **placement):
    return {
        "image": ome_image(folder / "image", WORLD, translation=image_at),
        "label": ome_image(folder / "label", label, translation=at, **placement),
    }


@pytest.mark.parametrize("corner", [0, 40])
def test_the_first_slice_is_a_slice_where_other_sources_have_later_ones(tmp_path, corner):
    sources = [
        pair(tmp_path / str(z), WORLD[z : z + 1], [corner + z, 0, 0], [corner, 0, 0])
        for z in (0, 7)
    ]
    batch = only_batch(RandomCrops(sources, (1, 4, 4), 50))
    np.testing.assert_array_equal(batch["label"], batch["image"])
    assert set(batch.origin[:, 0]) == {0, 7}


@pytest.mark.parametrize(
    ("label", "at", "image_at", "thickness"),
    [
        (WORLD[:1, 4:12, 8:20], [0, 4, 8], [0, 0, 0], 1),
        (WORLD[5:6], [0, 0, 0], [-5, 0, 0], 1),
        (WORLD[7:8], [7, 0, 0], [0, 0, 0], 0.25),
        (WORLD[7:8], [7, 0, 0], [0, 0, 0], 1.5),
    ],
    ids=["a box", "zero is inside", "thinner", "thicker"],
)
@pytest.mark.parametrize("spacing", [None, {"z": 1}], ids=["plain", "spacing"])
def test_samples_fall_on_a_slice(tmp_path, label, at, image_at, thickness, spacing):
    source = pair(tmp_path, label, at, image_at, scale=[thickness, 1, 1])
    batch = only_batch(RandomCrops(source, (1, 4, 4), 50, spacing=spacing))
    np.testing.assert_array_equal(batch["label"], batch["image"])


def test_a_view_of_the_first_slice_is_a_slice(tmp_path):
    image = damacy.open(ome_image(tmp_path, WORLD)).levels[0]
    batch = only_batch(RandomCrops({"a": image, "b": image.isel(z=slice(1))}, (1, 4, 4), 50))
    np.testing.assert_array_equal(batch["b"], batch["a"])


def test_a_label_that_is_one_output_voxel_thick_is_a_slice(tmp_path):
    source = pair(tmp_path, np.ones((3, 20, 24), "u1"), [0, 0, 0], scale=[1.01, 1, 1])
    batch = only_batch(RandomCrops(source, (1, 4, 4), 50, spacing={"z": 3}))
    assert set(batch.origin[:, 0]) == {0}


def test_foreground_falls_on_the_slice_of_its_mask(tmp_path):
    source = pair(tmp_path, np.ones((1, 8, 12), "u1"), [0, 4, 8])
    crops = RandomCrops(source, (1, 4, 4), 50, foreground="label")
    assert set(only_batch(crops, fields={"image": Field()}).origin[:, 0]) == {0}


@pytest.mark.parametrize(
    ("at", "thickness"), [(0, 1), (0, 12), (5.5, 12)], ids=["at zero", "thick", "centred"]
)
def test_a_projection_goes_with_every_slice(tmp_path, at, thickness):
    source = pair(tmp_path, WORLD[:1], [at, 0, 0], scale=[thickness, 1, 1])
    batch = only_batch(Tiles(source, (1, 20, 24)))
    np.testing.assert_array_equal(batch["label"], [WORLD[:1]] * 12)


def test_a_projection_with_its_images_translation_is_refused_if_that_axis_is_cropped(tmp_path):
    source = pair(tmp_path, WORLD[:1], [40, 0, 0], [40, 0, 0])
    with pytest.raises(InvalidArgument, match="unclear whether it goes with the others"):
        loader_for(Tiles(source, (1, 20, 24)))
    assert only_batch(Tiles(source, {"y": 20}))["image"].shape == (1, 12, 20, 24)
    selected = {"image": Field(), "label": Field(select={"z": 0})}
    assert len(only_batch(Tiles(source, (1, 20, 24)), fields=selected).origin) == 12
    source["label"] = damacy.open(source["label"]).levels[0].without_placement()
    assert len(only_batch(Tiles(source, (1, 20, 24))).origin) == 12


@pytest.mark.parametrize(
    ("axis", "label", "is_refused"),
    [("z", 14.0, True), ("z", 0.0, False), ("z", 15.0, False), ("time", 14.0, False)],
)
def test_one_label_from_inside_an_axis_of_space_is_refused(tmp_path, axis, label, is_refused):
    source = {}
    for name, values, labels in ("a", WORLD, np.arange(12.0) * 2), ("b", WORLD[7:8], [label]):
        data = xarray.Dataset({"v": ((axis, "y", "x"), values)}, {axis: labels})
        data.to_zarr(tmp_path / name, consolidated=False)
        source[name] = str(tmp_path / name / "v")
    tiles = Tiles(source, (1, 20, 24))
    if is_refused:
        with pytest.raises(InvalidArgument, match="one voxel on axis 'z'"):
            loader_for(tiles)
    else:
        np.testing.assert_array_equal(only_batch(tiles)["b"], [WORLD[7:8]] * 12)


@pytest.mark.parametrize(
    ("values", "at", "z"),
    [
        (WORLD[7:8], [7, 0, 0], 7),
        (np.roll(WORLD, -3, axis=0), [3, 0, 0], 7),
        (WORLD[:1, 4:], [0, 4, 0], 0),
    ],
    ids=["one slice", "shifted", "a box"],
)
def test_one_index_of_an_image_takes_the_same_place_of_its_label(tmp_path, values, at, z):
    ome_image(tmp_path, WORLD)
    ome_image(tmp_path / "labels/cells", values, translation=at)
    image = damacy.open(str(tmp_path))
    label = image.isel(z=z).labels["cells"].levels[0]
    np.testing.assert_array_equal(label.read(), WORLD[z, at[1] :])
    with pytest.raises(InvalidArgument, match="has no voxel at index 2"):
        image.isel(z=2).labels["cells"].levels[0]


def test_a_label_without_its_images_translation_goes_by_index_in_a_view_of_a_view(tmp_path):
    ome_image(tmp_path, WORLD, translation=[500, 0, 0])
    ome_image(tmp_path / "labels/cells", WORLD)
    view = damacy.open(str(tmp_path)).isel(z=slice(2, 8)).isel(z=1)
    np.testing.assert_array_equal(view.labels["cells"].levels[0].read(), WORLD[3])
