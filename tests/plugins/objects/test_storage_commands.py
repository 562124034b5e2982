"""Commands reach a bucket as a pipeline does."""

import json

import pytest
from cli_support import call_damacy
from loopback_http import RangeServer
from pipeline_helpers import CPU, read_whole, volume, write

import damacy
from damacy.cli.doctor import store
from damacy.cli.doctor.check import Case


def test_each_command_takes_storage_options(tmp_path):
    write(tmp_path / "bucket/array", volume(), (16, 16), shards=(32, 48))
    shard, uri, file = tmp_path / "bucket/array/c/0/0", "s3://bucket/array", tmp_path / "options"
    content = shard.read_bytes()
    with RangeServer(tmp_path) as server:
        options = {"endpoint_url": server.url, "anonymous": True}
        file.write_text(json.dumps(options), "utf-16")  # as PowerShell saves it
        shard.write_bytes(bytes(8) + content[8:])
        with pytest.raises(damacy.DecodeError):
            read_whole(CPU, uri, (32, 48), storage_options=options, replay_dir=tmp_path / "records")
        (record,) = (tmp_path / "records").iterdir()
        for command in ("verify", uri), ("replay", record):
            finished = call_damacy(*command, "--storage-options", file)
            assert finished.returncode == 1
            assert f"chunk (0, 0) of shard {uri}/c/0/0 (bytes 0 to" in finished.stdout

        shard.write_bytes(content)
        for expected, *command in [
            ("6 sound", "verify", uri),
            ("equals what zarr-python reads", "replay", record, "--device", "cpu"),
            ("equal what zarr-python reads", "demo", f"{uri}/zarr.json", "--seconds", 0.01),
            ("32 x 48 uint16", "inspect", uri),
        ]:
            finished = call_damacy(*command, "--storage-options", json.dumps(options))
            assert (finished.returncode, expected in finished.stdout) == (0, True), finished
        *_, read = store.data(Case(uri, "cpu", False, options, 30.0))
        assert read.detail == "chunks are read by obstore"
