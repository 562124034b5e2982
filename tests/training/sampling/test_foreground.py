"""Crops on masks: where those lie, their classes and weights, and scans that are kept."""

import os
import time

import numpy as np
import pytest
import zarr
from training_data import loader_for, ome_image, places, save

import damacy
from damacy import Field, Foreground, RandomCrops
from damacy.engine import whole_arrays as slabs
from damacy.plugins.disk.results import KeptResults
from damacy.training.binding import bind
from damacy.training.sampling.foreground import scan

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


def placed_by(foreground, sources, n=6000, shape=None, fields=IMAGE, results=None, **options):
    crops = RandomCrops(sources, shape or (1, 1), n, foreground=foreground, **options)
    return bind(crops, None, fields, 1, None, results).draws.draw(0, np.arange(n))


def labelled(folder, masks, **options):
    uris = [save(folder / str(number), mask, **options) for number, mask in enumerate(masks)]
    return [dict.fromkeys(["image", "mask"], uri) for uri in uris]


def shares_at(samples, masks):
    """The share of the samples that have each value of the masks at their origin."""
    values = np.array(masks)[samples.source, *samples.origin.T]
    found, counts = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), counts / len(values), strict=True))


@pytest.fixture
def few_kept(monkeypatch):
    monkeypatch.setattr(scan, "_VOXELS", 0)
    monkeypatch.setattr(scan, "_LEAST_VOXELS", 400)
    monkeypatch.setattr(scan, "_PIECE", 700)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "f4"])
@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("balanced", {1: 1 / 3, 2: 1 / 3, 7: 1 / 3}),
        ([7, 1], {1: 0.5, 7: 0.5}),
        ({0: 1, 2: 3, 1: 0, 7: 6}, {0: 0.1, 2: 0.3, 7: 0.6}),
    ],
    ids=str,
)
def test_classes_get_their_shares_even_one_of_one_voxel(
    tmp_path, few_kept, dtype, classes, expected
):
    masks = np.ones((2, 100, 100), dtype)
    masks[0, :10], masks[0, 50:53], masks[1, 50], masks[1, 99, 98] = 0, 2, 2, 7
    samples = placed_by(Foreground("mask", classes=classes), labelled(tmp_path, masks))
    assert shares_at(samples, masks) == pytest.approx(expected, abs=0.025)
    if 2 in expected:  # by how much of it a source has
        of_class = masks[samples.source, *samples.origin.T] == 2
        assert samples.source[of_class].mean() == pytest.approx(0.25, abs=0.04)


def test_large_ids_and_negative_labels_are_exact(tmp_path):
    ids = np.array([[2**64 - 1, 2**63 + 1, 2**63, 2**53 + 1, 2**53, 0]], "u8")
    sources = labelled(tmp_path / "ids", [ids])
    wanted = Foreground("mask", classes=[2**63 + 1, 2**53 + 1])
    assert set(placed_by(wanted, sources).origin[:, 1]) == {1, 3}
    assert len(set(placed_by(Foreground("mask", classes="balanced"), sources).origin[:, 1])) == 5
    sources = labelled(tmp_path / "signed", [np.array([[-1, 0, 3]], "i1")])
    assert set(placed_by(Foreground("mask", classes="balanced"), sources).origin[:, 1]) == {2}
    assert set(placed_by(Foreground("mask", classes=[-1]), sources).origin[:, 1]) == {0}


def test_sources_keep_their_weights_among_classes(tmp_path):
    masks = np.array([[[1, 1, 2]], [[1, 0, 0]], [[0, 0, 0]]], "u1")
    foreground = Foreground("mask", classes={1: 1, 2: 3})
    samples = placed_by(foreground, labelled(tmp_path, masks), weights=[4, 5, 1])
    assert shares_at(samples, masks) == pytest.approx({0: 0.1, 1: 0.6, 2: 0.3}, abs=0.025)
    assert set(samples.origin[samples.source == 2, 1]) == {0, 1, 2}


def test_weighted_voxels_come_in_proportion_to_their_values(tmp_path, few_kept):
    masks = np.zeros((2, 100, 100), "f4")
    masks[0, :50], masks[0, 50:], masks[0, 0, 0] = 0.125, 0.5, 0.125
    masks[1, 0, :3] = 1875, np.nan, -4
    samples = placed_by(Foreground("mask", weighted=True), labelled(tmp_path, masks))
    expected = {0.125: 625 / 5000, 0.5: 2500 / 5000, 1875: 1875 / 5000}
    assert shares_at(samples, masks) == pytest.approx(expected, abs=0.04)
    assert len(np.unique(samples.origin, axis=0)) < 500


def test_classes_do_not_depend_on_the_boxes_that_a_mask_is_read_in(tmp_path, few_kept, monkeypatch):
    mask = np.random.default_rng(0).integers(0, 30, (90, 90)).cumsum(axis=0) // 60
    sources = labelled(tmp_path, [mask], chunks=(20, 7))
    balanced = Foreground("mask", classes="balanced")
    whole = placed_by(balanced, sources).origin
    monkeypatch.setattr(slabs, "_SLAB_CHUNKS", 3)
    np.testing.assert_array_equal(placed_by(balanced, sources).origin, whole)


def test_a_class_counts_only_where_a_crop_can_cover_it(tmp_path):
    sources = labelled(tmp_path, [np.array([[3, 0, 1, 2, 2, 0]], "u1")])
    fields = {"image": Field(offsets={1: [-1, 0]})}
    samples = placed_by(Foreground("mask", classes="balanced"), sources, fields=fields)
    assert set(samples.origin[:, 1]) == {2, 3, 4}
    with pytest.raises(damacy.InvalidArgument, match=r"the classes 3, 9 .* they have 1\."):
        placed_by(Foreground("mask", classes=[1, 3, 9]), sources, fields=fields)


@pytest.mark.parametrize(
    ("image", "dims", "select", "expected"),
    [
        ((3, 8), "ktx", {"k": 1}, {(0, 3), (1, 4), (2, 5)}),
        ((3, 8), "ktx", {"k": [1, 0], "t": slice(1, None)}, {(1, 1), (2, 2), (1, 4), (2, 5)}),
        ((3, 8), None, {0: -1, 1: 2}, {(2, 5)}),
        ((2, 3, 8), "ctx", {"c": 1, "t": [2, 0]}, {(0, 3), (2, 5)}),
    ],
)
def test_select_takes_a_part_of_the_mask(tmp_path, image, dims, select, expected):
    mask = marked((2, 3, 8), *((k, t, 3 * k + t) for k in range(2) for t in range(3)))
    source = {
        "image": save(tmp_path / "a", marked(image), dims=dims and list(dims[-len(image) :])),
        "mask": save(tmp_path / "m", mask, (1, 1, 8), dims=dims and list(dims)),
    }
    if "t" in select or 1 in select:
        unread = 1 if dims == "ctx" else 0
        (tmp_path / f"m/c/1/{unread}/0").write_bytes(b"never read")
    for classes in None, "balanced":
        foreground = Foreground("mask", select=select, classes=classes)
        samples = placed_by(foreground, source, 200, shape=[1] * len(image))
        assert set(map(tuple, samples.origin[:, -2:].tolist())) == expected


def test_select_takes_a_channel_by_name(tmp_path):
    image = ome_image(tmp_path, marked((2, 4), (0, 1), (1, 3)), "cx", channels=["DAPI", "GFP"])
    samples = placed_by(Foreground("image", select={"c": "GFP"}), image, shape={"x": 1})
    assert set(samples.origin[:, 1]) == {3}
    with pytest.raises(damacy.InvalidArgument, match=r"'RFP', but axis 'c' .* 'DAPI', 'GFP'"):
        placed_by(Foreground("image", select={"c": "RFP"}), image, shape={"x": 1})


def test_crops_hold_their_classes(device, tmp_path):
    mask = marked((20, 24), np.s_[:9])
    mask[15, 20] = 2
    view = damacy.open(save(tmp_path, mask)).isel({0: slice(None, 2, -1)})
    crops = RandomCrops(view, (3, 3), 64, foreground=Foreground("image", classes="balanced"))
    (batch,) = loader_for(crops, 64, device)
    assert 20 < (batch["image"].max(axis=(1, 2)) == 2).sum() < 44
    assert batch["image"].any(axis=(1, 2)).all()


def test_a_state_knows_the_shares(tmp_path):
    def loader(classes):
        foreground = Foreground("mask", classes=classes)
        return loader_for(RandomCrops(sources, (1, 1), 8, foreground=foreground))

    sources = labelled(tmp_path, [np.array([[1, 2]], "u1")])
    loader([2, 1]).load_state_dict(loader({1: 1, 2: 1.0}).state_dict())
    with pytest.raises(damacy.InvalidArgument, match="another data set or sampler"):
        loader({1: 1, 2: 2}).load_state_dict(loader([1, 2]).state_dict())


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [(0.5, {"classes": "balanced"}, "0.5, which is no class"), (np.inf, {"weighted": True}, "inf")],
)
def test_a_value_that_is_no_class_or_weight_is_refused(tmp_path, value, options, message):
    with pytest.raises(damacy.InvalidArgument, match=message):
        placed_by(Foreground("mask", **options), labelled(tmp_path, [np.array([[1, value]])]))


def test_too_many_classes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_MAX_GROUPS", 9)
    sources = labelled(tmp_path, np.arange(12).reshape(2, 2, 3))
    with pytest.raises(damacy.BudgetExceeded, match="more than 9 classes"):
        placed_by(Foreground("mask", classes="balanced"), sources)


@pytest.mark.parametrize(
    "options",
    [
        {"classes": "even"},
        {"classes": []},
        {"classes": [1.5]},
        {"classes": {1: -1, 2: 2}},
        {"classes": {1: 0}},
        {"classes": [1], "weighted": True},
        {"select": 1},
    ],
    ids=str,
)
def test_a_malformed_foreground_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Foreground("mask", **options)


@pytest.fixture
def scans(monkeypatch):
    """Counts the scans. A function that is added to the list runs after the next one's reads."""
    counted = []

    def read_boxes(*arguments):
        yield from slabs.read_boxes(*arguments)
        if counted and callable(counted[-1]):
            counted.pop()()
        counted.append(1)

    monkeypatch.setattr(scan, "read_boxes", read_boxes)
    return counted


@pytest.mark.parametrize("options", [{}, {"classes": "balanced"}], ids=str)
def test_a_scan_is_kept_until_its_mask_or_its_options_change(tmp_path, scans, options):
    uri = save(tmp_path / "mask", marked((8, 8), (1, 1), (7, 1)), (4, 4))
    stored = zarr.open_array(uri)

    def found(source=uri, fields=None, **more):
        time.sleep(0.02)  # a version that is as young as the file system's clock is not trusted
        crops = RandomCrops(source, (1, 1), 64, foreground=Foreground("image", **options | more))
        with loader_for(crops, 64, disk_cache=tmp_path / "cache", fields=fields) as loader:
            return {each[2:] for each in places(loader)}, loader.state_dict()

    assert found() == found() and len(scans) == 1
    assert found(select={0: slice(4)})[0] == {(1, 1)}
    assert found(damacy.open(uri).isel({0: slice(2, None)}))[0] == {(5, 1)}
    assert found(fields={"image": Field(offsets={0: [0, 1]})})[0] == {(1, 1)}
    stored[1, 6] = 1  # a chunk that was absent
    assert found()[0] == {(1, 1), (7, 1), (1, 6)}
    before = os.stat(chunk := f"{uri}/c/0/0")
    stored[1:3, 1] = 0, 1
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert found()[0] == {(2, 1), (7, 1), (1, 6)}
    stored.attrs["missing_value"] = 1
    with pytest.raises(damacy.InvalidArgument, match="no foreground mask"):
        found()


def test_a_scan_during_which_its_mask_changed_is_not_kept(tmp_path, scans):
    sources = labelled(tmp_path / "masks", [marked((8, 8), (1, 1))], chunks=(4, 4))
    results, chunk = KeptResults(str(tmp_path / "cache"), None), tmp_path / "masks/0/c/0/1"
    time.sleep(0.02)
    scans.append(lambda: chunk.write_bytes(b""))
    placed_by("mask", sources, results=results)
    chunk.unlink()
    placed_by("mask", sources, results=results)
    placed_by("mask", sources, results=results)
    assert len(scans) == 2
