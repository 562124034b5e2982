import json
import logging
import shutil

import numpy as np
import pytest
import zarr
from training_data import numbered, save, write_plate, write_weather

import damacy
from damacy.diagnostics import progress
from damacy.engine import whole_arrays as slabs

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated")


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_plate_gives_its_images_and_labels(tmp_path, version):
    truth = write_plate(tmp_path, version, wells=("B/2", "A/1"))
    plate = damacy.open(tmp_path)
    assert [image.uri for image in plate.images] == [f"{tmp_path}/B/2/0", f"{tmp_path}/A/1/0"]
    image = plate.images[1]
    assert image is plate["A/1/0"] is plate["A"]["1"]["0"] and image.images == [image]
    assert [level.shape for level in image.levels] == [(1, 3, 12, 48, 56), (1, 3, 12, 24, 28)]
    for array in image.levels[0], damacy.open(f"{image.uri}/0/"):
        assert (array.dims, array.channels) == (tuple("tczyx"), ("Phase", "DAPI", "GFP"))
        assert (array.dtype, array.chunks) == (np.uint16, (1, 1, 8, 32, 32))
    assert list(image.labels) == ["nuclei"]
    np.testing.assert_array_equal(image.labels["nuclei"].levels[0].read()[0, 0], truth[1]["label"])

    shutil.rmtree(tmp_path / "A")
    with pytest.raises(damacy.NotFound, match="lists 'A/1'"):
        damacy.open(tmp_path).images  # noqa: B018


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("consolidated", [False, True])
def test_xarray_store_gives_its_variables(tmp_path, zarr_format, consolidated):
    write_weather(tmp_path, zarr_format, consolidated)
    store = damacy.open(tmp_path)
    assert list(store) == ["level", "sea_temperature", "temperature", "time", "wind"]
    assert store["sea_temperature"].dims == ("time", "latitude", "longitude")
    assert store["sea_temperature"].attrs["scale_factor"] == 0.01
    assert store["level"].read().tolist() == [250, 500, 850]


def test_a_bad_member_fails_only_who_asks_for_it(tmp_path):
    group = zarr.create_group(tmp_path)
    group.create_array("names", shape=(2,), dtype=str)
    group.create_array("scalar", data=np.array(7))
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/zarr.json").write_text("{")
    opened = damacy.open(tmp_path)
    assert opened["scalar"].read() == 7
    with pytest.raises(damacy.DtypeMismatch, match="names"):
        opened["names"]
    with pytest.raises(damacy.DecodeError, match="torn"):
        opened["torn"]
    with pytest.raises(KeyError, match="it holds 'names'"):
        opened["other"]
    with pytest.raises(damacy.NotFound, match="absent"):
        damacy.open([tmp_path / "scalar", tmp_path / "absent"])


def test_metadata_does_not_lead_out_of_the_store_or_around_a_loop(tmp_path):
    numbered(tmp_path / "outside")
    datasets = [{"path": "../outside"}, {"path": None}, 3]
    zarr.create_group(tmp_path / "g", attributes={"multiscales": [{"datasets": datasets}]})
    assert damacy.open(tmp_path / "g").levels == []
    (tmp_path / "g/again").symlink_to(".")
    with pytest.raises(damacy.BudgetExceeded, match="loop"):
        damacy.open(tmp_path / "g")


def test_many_arrays_keep_their_order_and_show_progress(tmp_path, monkeypatch, caplog):
    numbered(tmp_path / "first")
    document = json.loads((tmp_path / "first/zarr.json").read_text())
    for n in range(1100):
        (tmp_path / str(n)).mkdir()
        (tmp_path / f"{n}/zarr.json").write_text(json.dumps(document | {"shape": [n, 1]}))
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    with caplog.at_level(logging.INFO, "damacy"):
        arrays = damacy.open(tmp_path / str(n) for n in range(1100))
    assert [array.shape[0] for array in arrays] == list(range(1100))
    assert "1024 of 1100" in caplog.text


@pytest.mark.parametrize("slab_bytes", [12, 100, 700])
def test_array_is_read_whole_in_slabs(tmp_path, monkeypatch, slab_bytes):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", slab_bytes)
    uri, values = numbered(tmp_path / "a", (5, 7, 9))
    np.testing.assert_array_equal(damacy.open(uri).read(), values, strict=True)
    assert damacy.open(save(tmp_path / "b", values[:0])).read().shape == (0, 7, 9)


def test_the_keys_of_a_mapping_are_not_taken_for_paths(tmp_path, monkeypatch):
    data = write_weather(tmp_path)
    monkeypatch.chdir(tmp_path)
    for mapping in data.isel(time=[0]), damacy.open(tmp_path).isel(time=[0]):
        with pytest.raises(TypeError, match=r"not (Dataset|Group)"):
            damacy.open(mapping)


def test_secrets_stay_out_of_reprs(tmp_path):
    uri, _ = numbered(tmp_path / "a")
    array = damacy.open(uri, storage_options={"access_key_id": "id", "secret_access_key": "hush"})
    assert uri in repr(array) and "hush" not in repr(array) + repr(damacy.Tiles(array, (1, 1)))


def test_storage_options_are_checked_for_a_path_too(tmp_path):
    with pytest.raises(ValueError, match="bogus"):
        damacy.open(tmp_path, storage_options={"bogus": 1})
