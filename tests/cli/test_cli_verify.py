import importlib
import json
import shutil

import numpy as np
import pytest
from cli_support import call_damacy, error_of
from format_helpers import CRC32C, LITTLE, ZSTD, v3_document
from pipeline_helpers import store, volume, write

from damacy.cli.diagnosis import chunks


@pytest.mark.parametrize("shards", [None, (32, 32)])
def test_sound_array(tmp_path, shards):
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


def test_folder_of_arrays(tmp_path):
    write(tmp_path / "good", volume(), (16, 16))
    store(tmp_path, {"empty/zarr.json": json.dumps(v3_document(shape=[0, 6])).encode()})
    shutil.copytree(tmp_path / "good", tmp_path / "cut")
    store(tmp_path, {"cut/c/1/1": b"", "broken/zarr.json": b"{"})
    finished = call_damacy("verify", tmp_path)
    assert finished.returncode == 1
    assert f"chunk {tmp_path}/cut/c/1/1" in finished.stdout
    assert f"not checked: {tmp_path}/broken/zarr.json" in finished.stdout
    assert finished.stdout.endswith("2 of 4 arrays have faults\n")


def test_files_under_other_keys_are_not_taken_for_fill(tmp_path):
    write(tmp_path, volume(), (16, 16))
    for path in list(tmp_path.glob("c/*/*")):
        path.rename(tmp_path / f"{path.parent.name}.{path.name}")
    finished = call_damacy("verify", tmp_path)
    assert finished.returncode == 1
    assert finished.stdout.count("another key layout") == 1


def test_stops_when_storage_keeps_failing(tmp_path):
    store(tmp_path, {"zarr.json": json.dumps(v3_document((1, 1), shape=[10**6] * 2)).encode()})
    (tmp_path / "c").symlink_to("unmounted")
    assert "stopped after 32 failed reads" in error_of(call_damacy("verify", tmp_path))


def test_progress_shows_in_a_log(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module("damacy.cli.verify"), "_PROGRESS_LINE_PERIOD_S", 0)
    write(tmp_path, volume(), (16, 16))
    assert call_damacy("verify", tmp_path).stderr.endswith("6 of 6 chunks\n")


def test_bad_input(tmp_path):
    assert "holds no zarr.json or .zarray" in error_of(call_damacy("verify", tmp_path))
    for options in '{"secret_access_key": hush}', '{"secret": "hush"}', "key=hush":
        finished = call_damacy("verify", tmp_path, "--storage-options", options)
        assert finished.returncode == 2
        assert "hush" not in finished.stderr
