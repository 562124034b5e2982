"""Crops on masks that cover a part, are coarser, or hold voxels that no crop can have."""

import numpy as np
import pytest
from training_data import loader_for, ome_image, save

import damacy
from damacy import Field, RandomCrops
from damacy.engine import whole_arrays as slabs
from damacy.training.binding import bind

IMAGE = {"image": Field()}


def drawn(sources, shape, fields=IMAGE, n=2000, **options):
    crops = RandomCrops(sources, shape, n, foreground="mask", **options)
    return bind(crops, None, fields, 1, None).draws.draw(0, np.arange(n))


def origins(*arguments, **options):
    return set(map(tuple, drawn(*arguments, **options).origin.tolist()))


def marked(shape, *places):
    mask = np.zeros(shape, "u1")
    for place in places:
        mask[place] = 1
    return mask


def block(*sides):
    return set(map(tuple, np.mgrid[sides].reshape(len(sides), -1).T.tolist()))


@pytest.mark.parametrize(
    ("mask", "placement", "expected"),
    [
        (marked((4, 4), (1, 2)), {"translation": [20, 40]}, np.s_[11:12, 22:23]),
        (marked((30, 35), (1, 2)), {"translation": [-2, 6]}, np.s_[0:1, 5:6]),
        (marked((4, 4), (1, 2)), {"scale": [6, 6], "translation": [22, 42]}, np.s_[13:16, 26:29]),
        (
            marked((4, 4), (1, 2)),
            {"scale": [1, 1], "translation": [19.5, 39.5]},
            np.s_[10:11, 21:22],
        ),
        (marked((7, 8), (6, 7)), {"scale": [8, 8]}, np.s_[24:28, 28:32]),
        (marked((8, 9), (7, 8)), {"scale": [8, 8]}, np.s_[28:30, 32:35]),
        (marked((4, 4), (0, 0), (3, 3)), {"translation": [58, 68]}, np.s_[29:30, 34:35]),
        (marked((1, 4), (0, 3)), {"translation": [10, 0]}, np.s_[5:6, 3:4]),
    ],
)
def test_a_mask_lies_where_its_metadata_says(tmp_path, mask, placement, expected):
    source = {
        "image": ome_image(tmp_path / "image", marked((30, 35)), "yx", scale=[2, 2]),
        "mask": ome_image(tmp_path / "mask", mask, "yx", **{"scale": [2, 2]} | placement),
    }
    assert origins(source, (1, 1)) == block(*expected)


@pytest.mark.parametrize("label", [{}, {"scale": [0.5, 0.5], "unit": "micrometer"}], ids=str)
def test_a_coarse_label_that_states_no_place_lies_on_its_image(tmp_path, label):
    real = {"scale": [0.5, 0.5], "translation": [900, 1.3], "unit": "micrometer"}
    image = ome_image(tmp_path, marked((32, 32)), "yx", **real)
    mask = ome_image(tmp_path / "labels/a", marked((32, 32), (8, 20)), "yx", levels=3, **label)
    assert origins({"image": image, "mask": f"{mask}/2"}, (1, 1)) == block(
        np.s_[8:12], np.s_[20:24]
    )


def test_a_translated_part_is_not_stretched_over_plain_data(tmp_path):
    image = save(tmp_path / "image", marked((16, 16)))
    mask = ome_image(tmp_path / "a", marked((16, 16), (2, 2)), "yx", levels=2, translation=[7, 9])
    assert origins({"image": image, "mask": f"{mask}/1"}, (1, 1)) == block(np.s_[2:4], np.s_[2:4])
    part = ome_image(tmp_path / "b", marked((4, 4), (2, 2)), "yx", translation=[7, 9])
    with pytest.raises(damacy.InvalidArgument, match="no OME-Zarr scale to place it by"):
        drawn({"image": image, "mask": part}, (1, 1))


def test_a_smaller_mask_with_no_translation_is_refused(tmp_path):
    image = ome_image(tmp_path / "image", marked((32, 32)), "yx")
    mask = ome_image(tmp_path / "mask", marked((16, 16), (3, 3)), "yx")
    with pytest.raises(damacy.InvalidArgument, match="does not span its source on axis 'y'"):
        drawn({"image": image, "mask": mask}, (1, 1))


@pytest.mark.parametrize(
    ("image", "mask", "place", "expected"),
    [
        ((16, 20, 3), (4, 5), (1, 2), np.s_[4:8, 8:12, 0:3]),
        ((9, 2, 3, 3), (9,), (4,), np.s_[4:5, 0:2, 0:3, 0:3]),
        ((5, 2, 8, 8), (5, 4, 4), (3, 1, 2), np.s_[3:4, 0:2, 2:4, 4:6]),
        ((2, 8, 8, 8), (2, 2, 2), (1, 0, 1), np.s_[0:2, 4:8, 0:4, 4:8]),
    ],
)
def test_an_unnamed_mask_lies_on_the_axes_that_it_fits(tmp_path, image, mask, place, expected):
    source = {
        "image": save(tmp_path / "a", marked(image)),
        "mask": save(tmp_path / "m", marked(mask, place)),
    }
    assert origins(source, [1] * len(image)) == block(*expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"image": Field(select={"t": 2})}, {2, 6}),
        ({"image": Field(select={"t": [0, 3]})}, {0, 3, 4, 7}),
        ({"image": Field(select={"t": 1, "c": 0})}, {1, 5}),
        ({"image": Field(), "mask": Field(select={"t": 1, "c": 1})}, {5}),
        ({"image": Field(select={"t": 1}), "other": Field("image")}, set(range(8))),
    ],
)
def test_only_selected_frames_count(tmp_path, fields, expected):
    mask = marked((4, 2, 8), *((t, c, t + 4 * c) for t in range(4) for c in range(2)))
    source = {name: save(tmp_path / name, mask, dims=list("tcx")) for name in ("image", "mask")}
    assert {x for _, _, x in origins(source, {"x": 1}, fields)} == expected


def test_voxels_out_of_reach_are_drawn_again_and_the_others_stay(tmp_path):
    masks = marked((40,), 1, 10, 38), marked((40,), 0), marked((40,), 20, 30)
    sources = [
        dict.fromkeys(["image", "mask"], save(tmp_path / str(n), m)) for n, m in enumerate(masks)
    ]
    plain = drawn(sources, (1,), n=6000)
    wide = drawn(sources, (1,), {"image": Field(offsets={0: range(-4, 5)})}, n=6000)
    places, counts = np.unique(100 * wide.source + wide.origin[:, 0], return_counts=True)
    assert places.tolist() == [10, 220, 230]
    np.testing.assert_allclose(counts, 2000, atol=150)
    same = np.isin(plain.origin[:, 0], [10, 20, 30])
    np.testing.assert_array_equal(wide.origin[same], plain.origin[same])


def test_a_source_without_foreground_keeps_its_weight_or_is_named(tmp_path, caplog):
    masks = {"empty": marked((9,)), "full": marked((9,), 4), "also empty": marked((9,))}
    sources = [dict.fromkeys(["image", "mask"], save(tmp_path / n, m)) for n, m in masks.items()]
    samples = drawn(sources, (1,), weights=[6, 1, 3])
    np.testing.assert_allclose(np.bincount(samples.source), [1200, 200, 600], atol=80)
    assert [len(set(samples.origin[samples.source == n, 0])) for n in range(3)] == [9, 1, 9]
    caplog.clear()
    assert set(drawn(sources, (1,)).source) == {1}
    assert "2 of 3 masks" in caplog.text and "also empty" in caplog.text


def test_the_samples_do_not_depend_on_the_boxes_that_a_mask_is_read_in(tmp_path, monkeypatch):
    mask = np.random.default_rng(0).random((9, 10, 11)) < 0.1
    source = dict.fromkeys(["image", "mask"], save(tmp_path, mask, chunks=(4, 3, 5)))
    whole = drawn(source, (1, 1, 1)).origin
    assert set(map(tuple, whole.tolist())) == set(map(tuple, np.argwhere(mask).tolist()))
    for chunks in 1, 2, 7:
        monkeypatch.setattr(slabs, "_SLAB_CHUNKS", chunks)
        np.testing.assert_array_equal(drawn(source, (1, 1, 1)).origin, whole)
        np.testing.assert_array_equal(damacy.open(tmp_path).read(), mask)


def test_boxes_hold_whole_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 200)
    array = damacy.open(save(tmp_path, marked((9, 10, 11)), chunks=(4, 3, 5)))
    boxes = [box for _, box, _ in slabs.read_boxes([array], None)]
    assert len(boxes) == 12
    assert all(
        side.start % n == 0 for box in boxes for side, n in zip(box, array.chunks, strict=True)
    )


def test_crops_hold_foreground_of_a_shifted_label(device, tmp_path):
    label = marked((8, 8), (0, 0), (7, 3))
    source = {
        "image": ome_image(tmp_path / "a", np.pad(label, [(10, 6), (5, 9)]), "yx"),
        "mask": ome_image(tmp_path / "m", label, "yx", translation=[10, 5]),
    }
    (batch,) = loader_for(RandomCrops(source, (3, 3), 32, foreground="mask"), 32, device)
    np.testing.assert_array_equal(batch["image"], batch["mask"])
    assert batch["image"].any(axis=(1, 2)).all()
