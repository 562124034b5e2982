import importlib
import json
import logging
import shutil

import numpy as np
import pytest
import zarr
from cli_support import call_damacy, error_of
from format_helpers import CRC32C, LITTLE, ZSTD, v3_document
from loopback_http import RangeServer
from pipeline_helpers import store, volume, write

from damacy.cli.verify import chunks, members


@pytest.mark.parametrize("shards", [None, (32, 32)])
def test_sound_array_passes_with_a_count_of_its_chunks(tmp_path, shards):
    write(tmp_path, volume((40, 48)), (16, 16), shards=shards, box=np.s_[16:])
    for spelling in tmp_path, f"{tmp_path}/zarr.json", f"{tmp_path.as_uri()}/":
        finished = call_damacy("verify", spelling)
        assert (finished.returncode, finished.stderr) == (0, "")
        assert finished.stdout.startswith(f"{tmp_path}: 9 chunks: 6 sound (")
        assert finished.stdout.endswith("3 absent (the fill value)\n")


def test_every_fault_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_SPAN_CHUNKS", 3)
    write(tmp_path, volume((32, 96)), (16, 16), (LITTLE, ZSTD, CRC32C), shards=(32, 32))
    shard = bytearray((tmp_path / "c/0/0").read_bytes())
    index = np.frombuffer(shard[-68:-4], "<u8").reshape(4, 2).tolist()
    for offset, _ in index[1], index[3]:
        shard[offset + 10] ^= 1
    store(tmp_path, {"c/0/0": shard, "c/0/2": (tmp_path / "c/0/2").read_bytes()[:-9]})
    finished = call_damacy("verify", tmp_path)
    *faults, summary = finished.stdout.splitlines()
    assert finished.returncode == 1
    assert sorted(fault.partition(": ")[0] for fault in faults) == [
        f"{tmp_path}/c/0/2",
        f"chunk (0, 1) of shard {tmp_path}/c/0/0 (bytes {index[1][0]} to {sum(index[1])})",
        f"chunk (1, 1) of shard {tmp_path}/c/0/0 (bytes {index[3][0]} to {sum(index[3])})",
    ]
    assert "12 chunks: 6 sound" in summary
    assert summary.endswith("6 DAMAGED or unreadable")


def test_each_array_of_a_folder_is_verified(tmp_path):
    write(tmp_path / "good", volume(), (16, 16))
    store(tmp_path, {"empty/zarr.json": json.dumps(v3_document(shape=[0, 6])).encode()})
    shutil.copytree(tmp_path / "good", tmp_path / "cut")
    store(tmp_path, {"cut/c/1/1": b"", "broken/zarr.json": b"{"})
    finished = call_damacy("verify", tmp_path)
    assert finished.returncode == 1
    assert f"chunk {tmp_path}/cut/c/1/1" in finished.stdout
    assert f"FAULT: {tmp_path}/broken/zarr.json" in finished.stdout
    assert finished.stdout.endswith("2 of 4 arrays have faults\n")


def group(**attributes):
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def pyramid(*levels):
    return {"datasets": [{"path": level} for level in levels]}


def faults_in(folder):
    finished = call_damacy("verify", folder)
    lines = finished.stdout.replace(f"{folder}", "~").splitlines()
    faults = [line[7:].partition(";")[0] for line in lines if line.startswith("FAULT: ")]
    assert finished.returncode == bool(faults), finished.stdout
    return sorted(faults)


@pytest.mark.parametrize("can_list_files", [True, False])
def test_chunks_without_metadata_are_a_fault(tmp_path, monkeypatch, can_list_files):
    write(tmp_path / "c/1", volume(), (16, 16))  # a plate's row may be named so
    unrelated = "notes/a.txt", "logs/2024/1/run.log", "src/c/main.c", "tiles/0.png", "days/01"
    store(tmp_path, {"zarr.json": group()} | dict.fromkeys(unrelated, b"text"))
    if not can_list_files:
        monkeypatch.setattr(members, "scheme_of", lambda uri: "s3")
    assert faults_in(tmp_path) == []
    lost = {"a": "c/2/0", "b": "c.0.0", "c/2": "0.0.0", "d/e": "3/1/0", "d/f": "c/0"}
    lost |= {"g": "4.10"} if can_list_files else {}
    store(tmp_path, {f"{path}/{key}": b"chunk" for path, key in lost.items()})
    assert faults_in(tmp_path) == [
        f"~/{path} holds chunks, such as {key}, but no zarr.json or .zarray"
        for path, key in lost.items()
    ]


@pytest.mark.parametrize("can_list", [True, False])
def test_declared_members_that_are_absent_are_faults(tmp_path, monkeypatch, can_list):
    write(tmp_path / "A/1/0/1", volume(), (16, 16))
    image = {"multiscales": [pyramid("0", "1"), pyramid("1", "other")]}
    documents = {
        "zarr.json": group(ome={"plate": {"wells": [{"path": "A/1"}, {"path": "B/1"}]}}),
        "A/1/zarr.json": group(ome={"well": {"images": [{"path": "0"}, {"path": "1"}]}}),
        "A/1/0/.zgroup": b'{"zarr_format": 2}',
        "A/1/0/.zattrs": json.dumps(image).encode(),
        "A/1/0/labels/zarr.json": group(ome={"labels": ["nuclei"]}),
    }
    store(tmp_path, documents)
    if not can_list:
        monkeypatch.setattr(members.Requests, "children", lambda *arguments: [])
    assert [fault.partition(" in its metadata")[0] for fault in faults_in(tmp_path)] == [
        "~ lists 'B/1'",
        "~/A/1 lists '1'",
        "~/A/1/0 lists '0'",
        "~/A/1/0 lists 'other'",
        "~/A/1/0/labels lists 'nuclei'",
    ]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_consolidated_members_are_declared_too(tmp_path, zarr_format):
    root = zarr.create_group(tmp_path, zarr_format=zarr_format)
    for name in "a", "b/c":
        root.create_array(name, data=np.arange(4))
    zarr.consolidate_metadata(tmp_path)
    assert faults_in(tmp_path) == []
    shutil.rmtree(tmp_path / "b/c")
    assert faults_in(tmp_path) == ["~ lists 'b/c' in its metadata, but has no such array or group"]


def test_arrays_of_other_types_are_not_checked_and_fail_the_run(tmp_path):
    root = zarr.create_group(tmp_path, zarr_format=2)
    root.create_array("names", shape=(2,), dtype=str)[:] = ["a", "b"]
    root.create_array("time", data=np.array(["2020-01-01"], "M8[s]"))
    for nothing_checked in tmp_path, tmp_path / "time":
        assert call_damacy("verify", nothing_checked).returncode == 1
    write(tmp_path / "values", volume(), (16, 16))
    finished = call_damacy("verify", tmp_path)
    assert (finished.returncode, finished.stdout.count("not checked: ")) == (1, 2)
    assert finished.stdout.endswith("0 of 3 arrays have faults, and 2 could not be checked\n")


def test_members_that_are_not_what_their_group_says_are_faults(tmp_path):
    write(tmp_path / "A/1/0/0", volume(), (16, 16))
    write(tmp_path / "A/1/1/0", volume(), (16, 16))
    documents = {
        "zarr.json": group(plate={"wells": [{"path": "A/1"}, {"path": "A/2"}, {"path": "../x"}]}),
        "A/1/zarr.json": group(well={"images": [{"path": "0"}, {"path": "1"}]}),
        "A/1/0/zarr.json": group(multiscales=[pyramid("0", "1")], labels=["cat", "dog"]),
        "A/1/0/1/zarr.json": group(),
        "A/1/1/zarr.json": group(),
        "A/2/zarr.json": group(),
    }
    store(tmp_path, documents)
    assert faults_in(tmp_path) == [
        "~ has an entry in its OME metadata that names no path inside it: {'path': '../x'}",
        "~ lists 'A/2' in its metadata, but that is no well",
        "~/A/1 lists '1' in its metadata, but that is no image",
        "~/A/1/0 lists '1' in its metadata, but that is no array",
    ]


def test_broken_links_and_damaged_attributes_are_faults(tmp_path):
    for name in "ab":
        zarr.create_array(tmp_path / name, data=np.arange(4), zarr_format=2)
    assert faults_in(tmp_path) == []
    (tmp_path / "b/.zattrs").write_text("")
    (tmp_path / "c").symlink_to("unmounted")
    assert faults_in(tmp_path) == [
        "cannot read ~/c/zarr.json: ~/c is a link to unmounted, which does not exist",
        "~/b/.zattrs: the metadata file is empty",
    ]


@pytest.mark.parametrize("series", [None, ["0", "1", "2"]])
def test_series_are_checked_on_a_web_server(tmp_path, series):
    documents = {"zarr.json": group(ome={"bioformats2raw.layout": 3})}
    documents["OME/zarr.json"] = group(ome={"series": series} if series else {})
    for name in "012":
        write(tmp_path / name / "0", volume(), (16, 16))
        documents[f"{name}/zarr.json"] = group(ome={"multiscales": [pyramid("0")]})
    store(tmp_path, documents)
    with RangeServer(tmp_path.parent) as server:
        url = f"{server.url}/{tmp_path.name}"
        finished = call_damacy("verify", url)
        assert (finished.returncode, finished.stdout.count("6 sound")) == (0, 3)
        shutil.rmtree(tmp_path / "1")
        assert faults_in(url) == ["~ lists '1' in its metadata, but has no such array or group"]


def test_group_that_cannot_be_listed_is_not_checked(tmp_path):
    write(tmp_path / "i/0", volume(), (16, 16))
    write(tmp_path / "i/labels/cells", volume(), (16, 16))
    documents = {"i/zarr.json": group(multiscales=[pyramid("0")]), "i/labels/zarr.json": group()}
    store(tmp_path, documents)
    with RangeServer(tmp_path) as server:
        finished = call_damacy("verify", f"{server.url}/i")
    assert finished.returncode == 1
    assert f"not checked: {server.url}/i/labels may have members" in finished.stdout


@pytest.mark.parametrize("command", ["verify", "inspect"])
@pytest.mark.parametrize("line_break", ["\n", "\r", "\x85", "\u2028", "\x1bE"])
def test_names_cannot_forge_lines(tmp_path, command, line_break):
    name = f"x{line_break}FORGED"
    write(tmp_path / name, volume(), (16, 16))
    write(tmp_path / f"{name} too", volume(), (16, 16))
    store(tmp_path, {f"{name} too/c/0/0": b"", f"{name} torn/zarr.json": b"{"})
    for path in tmp_path, tmp_path / name, tmp_path / f"{name} torn", tmp_path / f"{name} absent":
        finished = call_damacy(command, path)
        text = finished.stdout + finished.stderr
        assert "FORGED" in text and "\x1b" not in text
        assert not [line for line in text.splitlines() if line.lstrip().startswith("FORGED")]


def test_warnings_cannot_forge_lines(tmp_path, monkeypatch):
    def warn(*arguments):
        logging.getLogger("damacy").warning("about %s", "x\nFORGED")
        return True

    monkeypatch.setattr(importlib.import_module("damacy.cli.verify.command"), "_verify_array", warn)
    write(tmp_path, volume(), (16, 16))
    assert call_damacy("verify", tmp_path).stderr == "about x\\nFORGED\n"


def test_files_under_other_keys_are_not_taken_for_fill(tmp_path):
    write(tmp_path, volume(), (16, 16))
    for path in list(tmp_path.glob("c/*/*")):
        path.rename(tmp_path / f"{path.parent.name}.{path.name}")
    finished = call_damacy("verify", tmp_path)
    assert finished.returncode == 1
    assert finished.stdout.count("another key layout") == 1


def test_verify_stops_when_storage_keeps_failing(tmp_path):
    store(tmp_path, {"zarr.json": json.dumps(v3_document((1, 1), shape=[10**6] * 2)).encode()})
    (tmp_path / "c").symlink_to("unmounted")
    assert "stopped after 32 failed reads" in error_of(call_damacy("verify", tmp_path))


def test_progress_shows_in_a_log(tmp_path, monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("damacy.cli.verify.command"), "_PROGRESS_LINE_PERIOD_S", 0
    )
    write(tmp_path, volume(), (16, 16))
    assert call_damacy("verify", tmp_path).stderr.endswith("6 of 6 chunks\n")


def test_bad_input_is_refused_and_shows_no_secret(tmp_path):
    assert "holds no zarr.json or .zarray" in error_of(call_damacy("verify", tmp_path))
    for options in '{"secret_access_key": hush}', '{"secret": "hush"}', "key=hush":
        finished = call_damacy("verify", tmp_path, "--storage-options", options)
        assert finished.returncode == 2
        assert "hush" not in finished.stderr


@pytest.mark.parametrize(
    ("files", "verdict"),
    [
        ({"more/b.zarr.zip": b"PK"}, "not checked"),
        ({"b/snapshots/1CEC": b"", "b/manifests/7XQ0": b""}, "not checked"),
        ({"b/.zattrs": b'{"_ARRAY_DIMENSIONS": ["x"]}'}, "FAULT"),
    ],
    ids=["zip", "icechunk", "attributes"],
)
def test_array_that_is_no_member_is_not_passed_over(tmp_path, files, verdict):
    write(tmp_path / "a", volume((8, 8)), (8, 8))
    store(tmp_path, {"code.zip": b"PK"})
    assert call_damacy("verify", tmp_path).returncode == 0
    store(tmp_path, files)
    finished = call_damacy("verify", tmp_path)
    assert finished.returncode == 1
    assert f"{verdict}: {tmp_path}/" in finished.stdout
