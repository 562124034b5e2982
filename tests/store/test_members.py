"""Which members and images a group has, in stores with and without listings."""

import shutil

import numpy as np
import pytest
import zarr
from ome_data import opener, paths_of, rewrite, write_group, write_image
from pipeline_helpers import store as write_files

import damacy

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated")
all_stores = pytest.mark.parametrize("store", ["files", "web", "s3"])
both_formats = pytest.mark.parametrize("zarr_format", [2, 3])


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@all_stores
@both_formats
def test_own_documents_overrule_a_consolidated_copy(root, store, zarr_format):
    group = write_group(root, zarr_format)
    group.create_array("g/t", data=np.arange(2, dtype="i2"), attributes={"scale_factor": 2})
    group.create_group("empty")
    zarr.consolidate_metadata(root)
    group = zarr.open_group(root, use_consolidated=False)
    group.create_array("g/t", data=np.arange(3.0), attributes={"units": "K"}, overwrite=True)
    group.create_array("later", data=np.array(7))
    with opener(store, root) as open_:
        opened = open_()
        assert (opened["g/t"].shape, opened["g/t"].attrs) == ((3,), {"units": "K"})
        assert opened["g/t"].dtype == np.float64
        assert opened["later"].shape == ()
        assert "never" not in opened and "g/never" not in opened
        assert list(opened) == ["empty", "g", "later"][: 3 if store == "files" else 2]
        assert (list(opened["g"]), list(opened["empty"])) == (["t"], [])


@both_formats
def test_member_that_only_the_copy_has_is_named_in_a_warning(root, zarr_format, caplog):
    group = write_group(root, zarr_format)
    for name in "ab":
        group.create_array(name, data=np.arange(2))
    zarr.consolidate_metadata(root)
    shutil.rmtree(root / "b")
    assert list(damacy.open(root)) == ["a"]
    assert "'b' is in the consolidated metadata" in caplog.text


@pytest.mark.parametrize("store", ["web", "s3"])
def test_members_that_nothing_names_are_not_taken_for_none(root, store):
    write_group(root)
    write_image(root / "a")
    with opener(store, root) as open_:
        opened = open_()
        assert opened["a"].levels[0].dims == ("y", "x")
        for everything in list, len, lambda group: group.images:
            with pytest.raises(damacy.StorageError, match="pick them by their paths"):
                everything(opened)


@all_stores
@both_formats
@pytest.mark.parametrize("series", [None, ["2", "0", "11"]])
def test_series_come_in_their_order(root, store, zarr_format, series):
    write_group(root, zarr_format, **{"bioformats2raw.layout": 3})
    write_group(root / "OME", zarr_format, **{"series": series} if series else {})
    names = series or [str(n) for n in range(11)]
    for name in names:
        write_image(root / name, zarr_format)
    with opener(store, root) as open_:
        opened = open_()
        assert paths_of(opened.images, opened) == names
        shutil.rmtree(root / "2")
        opened = open_()
        with pytest.raises(damacy.DamacyError, match=r"'2'|/2/"):
            opened.images  # noqa: B018
        assert opened["0"].levels[0].shape == (2, 2)


DAMAGE = {
    "empty attributes": lambda image: (image / ".zattrs").write_text(""),
    "lost attributes": lambda image: (image / ".zattrs").unlink(),
    "unfinished": lambda image: (image / ".zattrs").write_text("{}"),
    "no pyramids": lambda image: rewrite(image / ".zattrs", multiscales=[]),
    "of no kind": lambda image: (image / "zarr.json").write_text('{"zarr_format": 3}'),
    "all metadata lost": lambda image: [(image / n).unlink() for n in (".zattrs", ".zgroup")],
    "cut .zgroup": lambda image: (image / ".zgroup").write_text("{"),
    "no levels": lambda image: rewrite(image / ".zattrs", multiscales=[{"datasets": []}]),
    "broken link": lambda image: (shutil.rmtree(image), image.symlink_to("unmounted")),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("is_well", [False, True])
def test_damaged_image_fails_images_and_not_its_neighbours(root, damage, is_well):
    write_group(root, **{"well": {"images": [{"path": n} for n in "abc"]}} if is_well else {})
    for name in "abc":
        write_image(root / name)
    DAMAGE[damage](root / "b")
    opened = damacy.open(root)
    with pytest.raises(damacy.DamacyError, match=r"data/b\b|'b'"):
        opened.images  # noqa: B018
    assert opened["c"].levels[0].dims == ("y", "x")


def test_images_are_found_in_folders_that_are_no_groups(root):
    write_group(root).create_array("names", shape=(2,), dtype=str)
    for path in "a", "day/1/b", "z":
        write_image(root / path)
    (root / "z/.zgroup").unlink()
    write_files(root, {".git/HEAD": b"", "notes/a.txt": b""})
    (root / ".#lock").symlink_to("nobody")
    opened = damacy.open(root)
    assert paths_of(opened.images, opened) == ["a", "day/1/b", "z"]


def test_image_that_its_plate_does_not_list_is_named_in_a_warning(root, caplog):
    write_group(root, plate={"wells": [{"path": "A/1"}]})
    for well in "A/1", "A/2":
        write_group(root / well, well={"images": [{"path": "0"}]})
        write_image(root / well / "0")
    opened = damacy.open(root)
    assert paths_of(opened.images, opened) == ["A/1/0"]
    assert "leaves them out: 'A/2/0'" in caplog.text


@all_stores
def test_absent_level_or_label_fails_only_who_takes_it(root, store):
    write_image(root, levels=("0", "1"))
    write_group(root / "labels", labels=["gone", "cells"])
    for name in "cells", "unlisted":
        write_image(root / "labels" / name)
    shutil.rmtree(root / "1")
    with opener(store, root) as open_:
        image = open_()
        assert (len(image.levels), image.levels[0].shape) == (2, (2, 2))
        assert list(image.labels)[:2] == ["gone", "cells"]
        for name in "cells", "unlisted":
            assert image.labels[name].levels[0].dims == ("y", "x")
        with pytest.raises(damacy.DamacyError, match=r"'1'|/1/"):
            image.levels[1]
        with pytest.raises(damacy.DamacyError, match="gone"):
            image.labels["gone"]
        with pytest.raises(damacy.DamacyError, match="gone"):
            image["labels"].images  # noqa: B018


@pytest.mark.parametrize("key", [".zattrs", "0/.zattrs", "0/.zarray"])
def test_denial_of_a_file_that_exists_is_no_absence(root, key):
    write_image(root)
    with opener("web", root, [key]) as open_, pytest.raises(damacy.StorageError, match="403"):
        open_("0").dims  # noqa: B018


def test_absent_array_in_a_bucket_that_denies_absent_keys_is_a_denial(root):
    write_image(root)
    with opener("s3", root) as open_, pytest.raises(damacy.StorageError, match="403"):
        open_("1")


@pytest.mark.parametrize(
    ("key", "content", "name"),
    [
        ("a/attributes.json", b"{}", "N5"),
        ("a/info", b"{}", "Neuroglancer"),
        ("a", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("a", b"II*\0", "TIFF"),
    ],
)
@pytest.mark.parametrize("store", ["files", "web"])
def test_other_formats_are_named(root, store, key, content, name):
    write_files(root, {key: content})
    with opener(store, root) as open_, pytest.raises(damacy.NotFound) as caught:
        open_("a")
    assert name in str(caught.value).partition(";")[2]


@both_formats
@pytest.mark.parametrize("value", [np.float32(2.5), np.int64(2**62 + 1), np.True_, np.uint8(0)])
def test_array_of_no_axes_is_read(root, zarr_format, value):
    write_group(root, zarr_format).create_array("a", data=np.array(value))
    np.testing.assert_array_equal(damacy.open(root)["a"].read(), np.array(value), strict=True)


@both_formats
def test_array_that_lost_its_metadata_is_named_in_a_warning(root, zarr_format, caplog):
    group = write_group(root, zarr_format)
    for name in "kept", "lost":
        group.create_array(name, data=np.ones((2, 2)))
    (root / "lost" / (".zarray" if zarr_format == 2 else "zarr.json")).unlink()
    write_files(root, {"notes/today.txt": b""})
    assert list(damacy.open(root)) == ["kept"]
    (warning,) = caplog.messages
    assert "data/lost' is left out" in warning


@all_stores
def test_names_that_a_web_address_must_escape_are_opened(root, store):
    names = ["a%20b", "a b", "q?x", "h#1", "100%"]
    group = zarr.create_group(root)
    for number, name in enumerate(names):
        group.create_array(name, data=np.full(4, number + 1))
    zarr.consolidate_metadata(root)
    with opener(store, root) as open_:
        opened = open_()
        assert [opened[name].read()[0] for name in names] == [1, 2, 3, 4, 5]
