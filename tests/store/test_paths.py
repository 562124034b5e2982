"""Paths as people type them, and metadata as their editors save it."""

import json
import re

import numpy as np
import pytest
from format_helpers import assert_same_bits, v2_document, write_with_zarr
from pipeline_helpers import CPU, drain, pipeline_for, read_whole, store, volume, write

import damacy

NAME = "plate 1/50%25 größe #1?.zarr"
SPELLINGS = {
    "Path": lambda path: path,
    "relative": lambda path: f"./{NAME}",
    "home": lambda path: f"~/{NAME}",
    "slash": lambda path: f"{path}//",
    "escaped URL": lambda path: path.as_uri(),
    "unescaped URL": lambda path: f"file://{path}",
    "metadata file": lambda path: path / "zarr.json",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_path_is_read_as_people_type_it(tmp_path, monkeypatch, spelling):
    values = write(tmp_path / NAME, volume(), (16, 16))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    uri = SPELLINGS[spelling](tmp_path / NAME)
    assert_same_bits(read_whole(CPU, uri, values.shape, dtype="u16"), values)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_saved_on_windows_is_read(tmp_path, encoding):
    values = write(tmp_path, volume(), (16, 16))
    text = json.dumps(json.loads((tmp_path / "zarr.json").read_text()), indent=2)
    (tmp_path / "zarr.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_same_bits(read_whole(CPU, tmp_path, values.shape, dtype="u16"), values)


def test_group_lists_its_arrays(tmp_path):
    store(tmp_path, {"zarr.json": b'{"zarr_format": 3, "node_type": "group"}'})
    for name in "0", "labels/nuclei":
        write(tmp_path / name, volume(), (16, 16))
    with pytest.raises(damacy.NotFound, match=r"is a group.*: 0, labels/nuclei"):
        read_whole(CPU, tmp_path, (4, 4))


def test_tar_archive_is_refused_with_the_advice_to_unpack_it(tmp_path):
    store(tmp_path, {"image.tar": bytes(1024)})
    with pytest.raises(damacy.NotFound, match="unpack it"):
        read_whole(CPU, tmp_path / "image.tar", (4, 4))


@pytest.mark.parametrize("inside", ["c", "c/0", "c/0/1", "c/7"])
def test_path_inside_an_array_names_the_array(tmp_path, inside):
    store(tmp_path, {"zarr.json": b'{"zarr_format": 3, "node_type": "group"}'})
    write(tmp_path / "0", volume(), (16, 16))
    with pytest.raises(damacy.NotFound, match=re.escape(f"lies in, {tmp_path}/0") + "$"):
        read_whole(CPU, tmp_path / "0" / inside, (4, 4))
    with pytest.raises(damacy.NotFound, match="check the path"):
        read_whole(CPU, tmp_path / "1" / inside, (4, 4))


@pytest.mark.parametrize("name", ["zarr.json.txt", ".zarray.txt", "zarr.JSON"])
def test_misnamed_metadata_file_is_named(tmp_path, name):
    store(tmp_path, {name: b"{}"})
    with pytest.raises(damacy.NotFound, match=f"rename its {name}"):
        read_whole(CPU, tmp_path, (4, 4))


@pytest.mark.parametrize("name", [".zarray", ".zattrs"])
def test_v2_array_may_be_named_by_a_metadata_file(tmp_path, name):
    files, values = write_with_zarr(v2_document(), volume((8, 12)))
    store(tmp_path, files | {".zattrs": b"{}"})
    assert_same_bits(read_whole(CPU, tmp_path / name, values.shape, dtype="u16"), values)


def test_box_of_narrow_numpy_integers_does_not_overflow(tmp_path):
    values = write(tmp_path, volume((255, 255)), (100, 100))
    box = np.array([[200, 255], [1, 254]], np.uint8)
    with pipeline_for(CPU, (55, 253), dtype="u16") as pipeline:
        pipeline.push([damacy.Sample(tmp_path, box)])
        assert_same_bits(drain(CPU, pipeline)[0], values[200:, 1:254])
