"""netCDF-C and numcodecs both write a shuffle of size 0, and mean different things by it."""

import json
import zlib

import numpy as np
import pytest
from cli_support import call_damacy
from pipeline_helpers import CPU, read_whole, store

import damacy

VALUES = np.arange(1000, 1060).reshape(5, 12)
DIMS = {"_ARRAY_DIMENSIONS": ["y", "x"]}
ROOT_SIGNATURE = {"_NCProperties": "version=2,netcdf=4.10.1,nczarr=2.0.0"}


def write_variable(root, dtype="<f4", size=0, attrs=DIMS, above=(), is_shuffled=True, sort=True):
    """Gives its path. Unless `sort` is set, the fields are in netCDF-C's order."""
    stored = VALUES.astype(dtype).view("u1").reshape(VALUES.size, -1)
    fields = {"zarr_format": 2, "shape": [5, 12], "dtype": dtype, "chunks": [5, 12]}
    fields |= {"fill_value": 0, "order": "C", "compressor": {"id": "zlib", "level": 4}}
    fields |= {"filters": [{"id": "shuffle", "elementsize": size}]}
    documents = {"g/v/.zarray": fields, "g/v/.zattrs": attrs, ".zattrs": dict(above)}
    documents |= {key: {"zarr_format": 2} for key in (".zgroup", "g/.zgroup")}
    files = {key: json.dumps(each, sort_keys=sort).encode() for key, each in documents.items()}
    chunk = zlib.compress((stored.T if is_shuffled else stored).tobytes())
    store(root, files | {"g/v/0.0": chunk})
    return root / "g/v"


@pytest.mark.parametrize(
    "options",
    [
        {"sort": False, "attrs": {}},
        {"sort": False, "dtype": ">i8"},
        {"size": "0", "dtype": "<i2"},
        {"attrs": {"_nczarr_array": {"storage": "chunked"}}},
        {"above": ROOT_SIGNATURE},
        {"attrs": {}, "is_shuffled": False},  # by numcodecs
    ],
    ids=str,
)
def test_shuffle_of_size_0_reads_as_its_writer_meant(tmp_path, options):
    write_variable(tmp_path, **options)
    np.testing.assert_array_equal(damacy.open(tmp_path)["g/v"].read(), VALUES)


def test_pipeline_and_demo_read_netcdfs_shuffle(tmp_path):
    path = write_variable(tmp_path, sort=False)
    np.testing.assert_array_equal(np.squeeze(read_whole(CPU, path, VALUES.shape)), VALUES)
    finished = call_damacy("demo", path, "--device", "cpu", "--seconds", "0.01")
    assert finished.returncode == 0, finished.stderr


def test_shuffle_of_size_0_by_an_unknown_writer_is_refused(tmp_path):
    with pytest.raises(damacy.DecodeError, match="set it to 4 if netCDF-C did"):
        damacy.open(write_variable(tmp_path))


@pytest.mark.parametrize(
    ("document", "key", "field"),
    [(".zattrs", "_nczarr_array", "dimension_references"), (".zarray", "_NCZARR_ARRAY", "dimrefs")],
)
def test_variable_in_a_subgroup_has_its_dimensions(tmp_path, document, key, field):
    path = write_variable(tmp_path, attrs={}, sort=False) / document
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: {field: ["/y", "/g/x"]}}))
    assert damacy.open(tmp_path)["g/v"].dims == ("y", "x")
