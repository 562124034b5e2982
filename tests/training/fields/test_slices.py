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
        (WORLD[7:8], [7, 0, 0], [0, 0, 0], 0.25),
        (WORLD[7:8], [7, 0, 0], [0, 0, 0], 1.5),
    ],
    ids=["a box", "thinner", "thicker"],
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
@pytest.mark.parametrize("y", [0, 4])
def test_a_projection_goes_with_every_slice(tmp_path, at, thickness, y):
    source = pair(tmp_path, WORLD[:1], [at, 0, 0], scale=[thickness, 1, 1])
    source = {name: damacy.open(uri).isel(y=slice(y, None)) for name, uri in source.items()}
    batch = only_batch(Tiles(source, (1, 20 - y, 24)))
    np.testing.assert_array_equal(batch["label"], [WORLD[:1, y:]] * 12)


@pytest.mark.parametrize(("first", "last"), [(3, 7), (2, 9), (5, 11)])
def test_samples_and_foreground_fall_in_a_thick_slab(tmp_path, first, last):
    at, scale = [(first + last) / 2, 0, 0], [last - first + 1, 1, 1]
    source = pair(tmp_path, np.ones((1, 20, 24), "u1"), at, scale=scale)
    masked = RandomCrops(source, (1, 4, 4), 200, foreground="label")
    for batch in (
        only_batch(RandomCrops(source, (1, 4, 4), 200)),
        only_batch(masked, fields={"image": Field()}),
    ):
        assert set(batch.origin[:, 0]) == set(range(first, last + 1))


@pytest.mark.parametrize(
    ("at", "image_at", "thickness", "z"), [(0, -5, 1, 5), (1, 0, 3, 1)], ids=["0 is inside", "slab"]
)
def test_what_may_be_a_slice_goes_only_with_that_slice(tmp_path, at, image_at, thickness, z):
    label = WORLD[z : z + 1]
    source = pair(tmp_path, label, [at, 0, 0], [image_at, 0, 0], scale=[thickness, 1, 1])
    image = damacy.open(source["image"])
    for taken, message in (np.s_[:], "unclear"), (np.s_[7:], "unclear"), (np.s_[7:8], "voxel"):
        with pytest.raises(InvalidArgument, match=message):
            loader_for(Tiles(source | {"image": image.isel(z=taken)}, (1, 20, 24)))
    batch = only_batch(Tiles(source | {"image": image.isel(z=slice(z, z + 1))}, (1, 20, 24)))
    np.testing.assert_array_equal(batch["label"], batch["image"])


def test_no_translation_is_refused_where_other_sources_have_slices(tmp_path):
    sources = [pair(tmp_path / str(z), WORLD[z : z + 1], [z, 0, 0]) for z in (0, 7)]
    sources[0]["label"] = ome_image(tmp_path / "bare", WORLD[:1])
    with pytest.raises(InvalidArgument, match="bare/0 has one voxel"):
        loader_for(Tiles(sources, (1, 20, 24)))


def test_the_one_slice_of_a_flat_image_keeps_its_labels(tmp_path):
    ome_image(tmp_path, WORLD[:1], translation=[40, 0, 0])
    ome_image(tmp_path / "labels/cells", WORLD[:1, 4:], translation=[0, 4, 0])
    label = damacy.open(str(tmp_path)).isel(z=0).labels["cells"].levels[0]
    np.testing.assert_array_equal(label.read(), WORLD[0, 4:])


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
    with pytest.raises(InvalidArgument, match="has no voxel at 2 of"):
        image.isel(z=2).labels["cells"].levels[0]


def test_a_label_without_its_images_translation_goes_by_index_in_a_view_of_a_view(tmp_path):
    ome_image(tmp_path, WORLD, translation=[500, 0, 0])
    ome_image(tmp_path / "labels/cells", WORLD)
    view = damacy.open(str(tmp_path)).isel(z=slice(2, 8)).isel(z=1)
    np.testing.assert_array_equal(view.labels["cells"].levels[0].read(), WORLD[3])


def test_one_index_is_refused_for_a_label_that_may_or_may_not_be_shifted(tmp_path):
    ome_image(tmp_path, WORLD, translation=[-3, 0, 0])
    ome_image(tmp_path / "labels/cells", WORLD)
    view = damacy.open(str(tmp_path)).isel(z=8)
    np.testing.assert_array_equal(view.levels[0].read(), WORLD[8])
    with pytest.raises(InvalidArgument, match="unclear whether the second is shifted"):
        view.labels["cells"].levels[0]


@pytest.mark.parametrize("taken", [np.s_[2:8], np.s_[::2], np.s_[10::-3]], ids=str)
@pytest.mark.parametrize("length", [5, 12])
def test_a_slice_of_an_image_takes_the_same_places_of_its_label(tmp_path, taken, length):
    ome_image(tmp_path, WORLD)
    ome_image(tmp_path / "labels/cells", np.roll(WORLD, -3, axis=0)[:length], translation=[3, 0, 0])
    view = damacy.open(str(tmp_path)).isel(z=taken)
    batch = only_batch(Tiles(view, (1, 20, 24)), fields={"image": Field(), "cells": Field()})
    shared = [z for z in range(12)[taken] if 3 <= z < 3 + length]
    np.testing.assert_array_equal(batch["image"][:, 0], WORLD[shared])
    np.testing.assert_array_equal(batch["cells"], batch["image"])


def test_a_mask_with_its_images_first_time_goes_with_every_frame(tmp_path):
    source = {
        name: ome_image(tmp_path / name, values, "tyx", translation=[120, 0, 0])
        for name, values in [("image", WORLD), ("mask", WORLD[:1])]
    }
    np.testing.assert_array_equal(only_batch(Tiles(source, (1, 20, 24)))["mask"], [WORLD[:1]] * 12)
