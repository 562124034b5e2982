"""Paths as people type them, and metadata as their editors save it."""

import json

import pytest
from format_helpers import assert_same_bits
from pipeline_helpers import CPU, read_whole, store, volume, write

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
def test_path(tmp_path, monkeypatch, spelling):
    values = write(tmp_path / NAME, volume(), (16, 16))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    uri = SPELLINGS[spelling](tmp_path / NAME)
    assert_same_bits(read_whole(CPU, uri, values.shape, dtype="u16"), values)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_saved_on_windows(tmp_path, encoding):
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


def test_archive(tmp_path):
    store(tmp_path, {"image.zip": b"PK"})
    with pytest.raises(damacy.NotFound, match="unpack it"):
        read_whole(CPU, tmp_path / "image.zip", (4, 4))
