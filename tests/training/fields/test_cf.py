"""CF decoding, against what xarray makes of the same store."""

import base64
import dataclasses
import struct

import numpy as np
import pytest
import xarray
import zarr
from training_data import loader_for

import damacy
from damacy import Field, Tiles

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")

PACKED = {"scale_factor": 0.25, "add_offset": -3.5}
MANY = list(range(-9, 4))


def encoded(value):
    return base64.b64encode(struct.pack("<d", value)).decode()


# The Zarr version, the type, the array's fill value and its attributes.
VARIABLES = [
    *((2, f"i{size}", -2, {"_Unsigned": "true", **PACKED}) for size in (1, 2, 4, 8)),
    *((2, f"u{size}", 256**size - 2, {"_Unsigned": "false"}) for size in (1, 2, 4)),
    (2, "u8", None, {"_Unsigned": "false", "missing_value": [-1, 3]}),
    (3, "i8", 0, {"_Unsigned": "true", "_FillValue": -2}),
    (2, ">i2", -1, {"_Unsigned": "true", "missing_value": [65534, -3, 2]}),
    (2, "i1", None, {"_Unsigned": "true"}),
    (2, "i1", -1, {"_Unsigned": "false"}),
    (2, "u1", 255, {"_Unsigned": "true"}),
    (2, "i1", None, {"_Unsigned": "True"}),
    (2, "f4", -1, {"_Unsigned": "true"}),
    (3, "i2", -4, {"_Unsigned": "true", "_FillValue": -1, "scale_factor": [0.5]}),
    (3, "u1", 200, {"_Unsigned": "false", "_FillValue": 7}),
    (2, "i2", -3, {"_FillValue": -4}),
    (2, "i2", None, {"_FillValue": -4}),
    (2, "f4", np.nan, {"_FillValue": -4}),
    (2, "f8", -3, {"missing_value": -4.0, **PACKED}),
    (2, "f2", 0, {"missing_value": [1, 2, np.nan]}),
    (2, "i4", 5, {"missing_value": MANY, "add_offset": 1e6}),
    (3, "f4", -9, {"missing_value": MANY, "_FillValue": encoded(6)}),
    (3, "f8", 1, {"_FillValue": encoded(np.nan), "missing_value": 2}),
    (3, "f4", np.inf, {"_FillValue": encoded(np.inf)}),
    (3, "i2", 3, {"missing_value": [1.5, 100_000, 2]}),
    (3, "u2", 3, {"valid_range": [2, 5], **PACKED}),
]


def write(path, version, dtype, fill_value, attributes):
    """Its last chunks are absent."""
    dims = ["y", "x"]
    naming = {"dimension_names": dims} if version == 3 else {}
    attributes = attributes | ({} if naming else {"_ARRAY_DIMENSIONS": dims})
    array = zarr.create_group(path, zarr_format=version).create_array(
        "v", shape=(9, 7), chunks=(3, 4), dtype=dtype, fill_value=fill_value, **naming
    )
    array.attrs.update(attributes)
    array[:6] = np.arange(-21, 21).reshape(6, 7).astype(dtype)
    return str(path / "v")


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cf")
    uris = [write(folder / str(number), *each) for number, each in enumerate(VARIABLES)]
    options = {"chunks": None, "consolidated": False}
    return uris, [xarray.open_zarr(uri[:-2], **options)["v"].values for uri in uris]


@pytest.mark.parametrize("cache", [0, 1 << 20], ids=["uncached", "cached"])
def test_decoded_values_equal_xarrays(device, variables, cache):
    uris, decoded = variables
    fields = {
        "wide": Field("image", decode_cf=True, dtype="float64"),
        "normalised": Field("image", decode_cf=True, mean=2, std=4, missing=-100),
        "voxel": Field("image", decode_cf=True, select={"y": 2, "x": 3}),
    }
    setting = "host_cache_bytes" if device.setting == "cpu" else "gpu_cache_bytes"
    tiles = Tiles(uris, (9, 7))
    with loader_for(tiles, len(uris), device, fields=fields, **{setting: cache}) as loader:
        for (batch,) in loader, loader:
            for row, values in enumerate(decoded):
                values, which = values.astype(np.float64), str(VARIABLES[row])
                normalised = np.where(np.isnan(values), -100, (values - 2) / 4).astype("f4")
                np.testing.assert_array_equal(batch["wide"][row], values, which)
                np.testing.assert_array_equal(batch["normalised"][row], normalised, which)
                np.testing.assert_array_equal(batch["voxel"][row], np.float32(values[2, 3]), which)


def test_a_missing_value_is_rounded_to_the_arrays_type(tmp_path):
    zarr.create_array(tmp_path, data=np.float32([1, 1e20]), attributes={"missing_value": 1e20})
    (batch,) = loader_for(Tiles(tmp_path, (2,)), fields={"image": Field(decode_cf=True)})
    np.testing.assert_array_equal(batch["image"], [[1, np.nan]])


def test_too_many_missing_values_are_refused(tmp_path):
    uri = write(tmp_path, 3, "i2", 0, {"missing_value": list(range(257))})
    with pytest.raises(damacy.DecodeError, match="257 missing values"):
        loader_for(Tiles(uri, (9, 7)), fields={"image": Field(decode_cf=True)})


@pytest.mark.parametrize(
    "variable",
    [
        (3, "i2", 0, {"scale_factor": 0.5}),
        (3, "i2", 0, {"add_offset": 9}),
        (3, "i1", 0, {"_Unsigned": "true"}),
        (3, "f4", 0, {"missing_value": -9}),
        (2, "f4", -9, {}),
    ],
    ids=str,
)
def test_statistics_of_a_packed_array_need_decode_cf(tmp_path, variable):
    tiles = Tiles([write(tmp_path / "a", 3, "i2", 0, {}), write(tmp_path / "b", *variable)], (9, 7))
    with pytest.raises(damacy.InvalidArgument, match=r"b/v is packed.*decode_cf=True"):
        loader_for(tiles, fields={"image": Field(mean=1)})
    (batch,) = loader_for(tiles, fields={"image": Field(mean=1, decode_cf=False)})
    assert batch["image"][:, 0, 0].tolist() == [-22, -22]


@pytest.mark.parametrize(
    "variable",
    [(2, "i2", 0, {}), (2, "f4", np.nan, {}), (3, "i2", 7, {"scale_factor": 1, "add_offset": 0})],
    ids=str,
)
def test_statistics_of_a_plain_array_need_no_decode_cf(tmp_path, variable):
    (batch,) = loader_for(Tiles(write(tmp_path, *variable), (9, 7)), fields={"image": Field(std=2)})
    np.testing.assert_array_equal(batch["image"][0, 3], np.arange(7) / 2)


@pytest.mark.parametrize("number", [0, 4, 9, 20, 23, 27])
def test_foreground_is_where_the_decoded_mask_is_positive(variables, number):
    uri, decoded = variables[0][number], variables[1][number]
    (batch,) = loader_for(damacy.RandomCrops(uri, (1, 1), 1000, foreground="image"), 1000)
    assert np.unique(batch.origin, axis=0).tolist() == np.argwhere(decoded > 0).tolist()


def test_attributes_that_were_denied_are_not_taken_for_absent(tmp_path):
    denial = damacy.StorageError("access to .zattrs is denied")
    array = dataclasses.replace(damacy.open(write(tmp_path, 2, "i2", 0, {})), _attrs_denial=denial)
    with pytest.raises(damacy.StorageError, match="denied"):
        loader_for(Tiles(array, (9, 7)), fields={"image": Field(decode_cf=True)})
