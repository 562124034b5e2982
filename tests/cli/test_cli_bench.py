import dataclasses
import json
import math
import os
import re
import sys
import tempfile

import numpy as np
import pytest
import zarr
from cli_support import call_damacy, error_of, shrunk

from damacy.cli.bench import cells, datasets
from damacy.cli.bench.command import bench
from damacy.cli.bench.loaders import TimedLoader
from damacy.cli.bench.measure import measure
from damacy.cli.bench.workloads import Size, WorkloadName, workload_of
from damacy.cli.isolation import call_isolated
from damacy.cli.synthetic import VOXELS
from damacy.cli.terminal import EXPECTED_ERRORS, CommandError

RAW = workload_of(WorkloadName.CAMERA_RAW, Size.SMALL)
QUICK = ["bench", "--workload", RAW.name, "--seconds", 0.05]


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A folder with a tiny workload, which the command then times without subprocesses."""

    def call(function, *arguments):
        try:
            return function(*arguments)
        except EXPECTED_ERRORS as error:
            raise CommandError(str(error)) from error

    monkeypatch.setattr(sys.modules[bench.__module__], "call_isolated", call)
    monkeypatch.setattr(
        sys.modules[bench.__module__], "workload_of", lambda name, size: shrunk(name)
    )
    datasets.write(tmp_path, shrunk(RAW.name))
    return tmp_path


def test_a_whole_run_removes_its_temporary_data(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(sys.modules[bench.__module__], "workload_of", lambda name, _: shrunk(name))
    finished = call_damacy(*QUICK, "--loader", "damacy", "--json")
    assert finished.returncode == 0, finished.stderr
    [outcome] = json.loads(finished.stdout)["outcomes"]
    assert outcome["crops_checked"] > 0
    assert not list(tmp_path.glob("damacy-*"))


def test_json_has_every_loader(data):
    finished = call_damacy(*QUICK, "--json", "--data", data)
    assert finished.returncode == 0, finished.stderr
    run = json.loads(finished.stdout)
    assert [each["loader"] for each in run["outcomes"]] == ["damacy", "tensorstore", "zarr"]
    for each in run["outcomes"]:
        samples = each["batches"] * shrunk(RAW.name).batch_size
        assert each["samples_per_s"] == pytest.approx(samples / each["seconds"])
        assert each["crops_checked"] > 0
        assert each["peak_host_bytes"] > 0
        assert (each["peak_gpu_bytes"] is None) == (run["device"] == "cpu")
    assert {"plan", "io"} <= set(run["outcomes"][0]["stage_ms_per_batch"])


def test_bench_reuses_its_data_and_prints_tables(data, monkeypatch):
    written = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    monkeypatch.setenv("COLUMNS", "30")
    finished = call_damacy(*QUICK, "--loader", "damacy", "--data", data)
    assert finished.returncode == 0, finished.stderr
    assert re.search(r"camera-raw +damacy +[\d,]+ +[\d.]+ +[\d.]+ +[\d.]+ [MG]iB", finished.stdout)
    assert "plan" in finished.stdout
    assert written == {path: path.stat().st_mtime_ns for path in data.rglob("*")}


def test_batch_size_holds_for_every_loader_on_the_same_data(data):
    written = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    assert shrunk(RAW.name).batch_size != 3
    finished = call_damacy(*QUICK, "--batch-size", 3, "--json", "--data", data)
    assert finished.returncode == 0, finished.stderr
    outcomes = json.loads(finished.stdout)["outcomes"]
    assert len(outcomes) == len(TimedLoader)
    for each in outcomes:
        assert each["samples_per_s"] == pytest.approx(3 * each["batches"] / each["seconds"])
    assert written == {path: path.stat().st_mtime_ns for path in data.rglob("*")}


def test_budget_reaches_damacy(data):
    too_small = "--batch-size", 4096, "--budget-mib", 1
    finished = call_damacy(*QUICK, *too_small, "--loader", "damacy", "--data", data)
    assert "max_gpu_memory_bytes=1048576 is too small" in error_of(finished)


@pytest.mark.parametrize("option", ["--batch-size", "--budget-mib"])
@pytest.mark.parametrize("mode", ["--step", "--rotate", "--sweep", "--cell=raw"])
def test_sizes_are_refused_where_they_would_be_ignored(option, mode):
    assert "do not go with" in error_of(call_damacy("bench", option, 2, mode))


def test_bench_says_that_tensorstore_is_missing(data, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(CommandError, match="tensorstore is not installed"):
        bench(loaders=[TimedLoader.TENSORSTORE])
    bench(workload_names=[RAW.name], seconds=0.01, data=data, as_json=True)
    stdout, stderr = capsys.readouterr()
    assert "tensorstore is not installed" in stderr
    assert [each["loader"] for each in json.loads(stdout)["outcomes"]] == ["damacy", "zarr"]


def test_a_loader_that_fails_is_reported_and_fails_the_run(data):
    damaged = datasets.array_paths(data, RAW)[0] / "zarr.json"
    damaged.write_text("?" * damaged.stat().st_size)
    finished = call_damacy(*QUICK, "--loader", "damacy", "--data", data, "--json")
    assert "damacy on camera-raw" in error_of(finished)
    assert str(damaged.parent) in json.loads(finished.stdout)["outcomes"][0]["error"]


@pytest.mark.parametrize("name", WorkloadName)
def test_damacy_reads_each_kind_of_workload(tmp_path, name):
    workload = shrunk(name)
    datasets.write(tmp_path, workload)
    uris = [str(path) for path in datasets.array_paths(tmp_path, workload)]
    assert not np.array_equal(zarr.open_array(uris[0])[...], zarr.open_array(uris[1])[...])
    assert measure(TimedLoader.DAMACY, workload, uris, "cpu", 0.01).crops_checked > 0


@pytest.fixture
def tiny_cells(monkeypatch):
    monkeypatch.setattr(cells, "_PLANE", (32, 32))
    monkeypatch.setattr(cells, "_LEAST_ARRAY_BYTES", 256 << 10)
    monkeypatch.setattr(cells, "_CROPS", {"patches": ((4, 8, 8), 4)})
    monkeypatch.setattr(cells, "_MOST_ARRAYS", 2)


@pytest.mark.usefixtures("tiny_cells")
def test_sweep_times_each_codec_and_content(tmp_path):
    finished = call_damacy(
        "bench", "--cell", "*/32k", "--seconds", 1e-3, "--data", tmp_path, "--json"
    )
    assert finished.returncode == 0, finished.stderr
    results = json.loads(finished.stdout)["cells"]
    assert len({each["cell"] for each in results}) == 7 * 3
    for each in results:
        rates = each["samples_per_s"]
        assert each["ratio"] == pytest.approx(rates["damacy"] / rates["tensorstore"])
        assert each["crops_checked"] >= 16

    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    again = call_damacy("bench", "--cell", "zstd/32k/noise", "--seconds", 1e-3, "--data", tmp_path)
    assert again.returncode == 0, again.stderr
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == written


@pytest.mark.usefixtures("tiny_cells")
def test_sweep_names_and_profiles_its_worst_cell_and_keeps_no_data(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # Long enough to pass the batches that lie ready, whose decoding the profile would lack.
    printed = call_damacy("bench", "--cell", "gzip/32K", "--seconds", 0.3).stdout
    ratios = dict(re.findall(r"(gzip/\S+) +[\d,]+ +[\d,]+ +([\d.]+) +\d+%", printed))
    assert len(ratios) == 3
    worst = re.search(r"Worst: (\S+),", printed)[1]
    assert ratios[worst] == min(ratios.values(), key=float)
    assert re.search(rf"{worst}: [\d.]+ busy cores; GB/s read .* decode [\d.]+", printed)
    assert not list(tmp_path.iterdir())


def test_sweep_spans_the_stated_sizes_and_its_crops_fit():
    sizes = set()
    for cell in cells.matching_cells([]):
        layout, itemsize = cell.layout, VOXELS[cell.volume_content].itemsize
        sizes.add(np.prod(layout.chunk) * itemsize)
        assert np.all(np.greater_equal(layout.shape, cell.crop_shape))
        assert not np.any(np.mod(layout.shard or layout.chunk, layout.chunk))
    assert (min(sizes), max(sizes) // 10**6, len(sizes)) == (32 << 10, 150, 4)


def test_rotation_times_both_methods_and_checks_a_crop(data, monkeypatch):
    workload = dataclasses.replace(shrunk(WorkloadName.CAMERA_BLOSC_ZSTD), crop_shape=(4, 8, 8))
    monkeypatch.setattr(sys.modules[bench.__module__], "workload_of", lambda *_: workload)
    finished = call_damacy("bench", "--rotate", "--seconds", 0.01, "--data", data)
    assert finished.returncode == 0, finished.stderr
    ours, theirs = (
        float(re.search(rf"{method} +([\d,]+)", finished.stdout)[1].replace(",", ""))
        for method in ("rotate and zoom", "margin and grid_sample")
    )
    ratio = float(re.search(r"Ratio: (\d+\.\d+)", finished.stdout)[1])
    assert ratio == pytest.approx(ours / theirs, rel=0.1, abs=0.01)


def test_step_is_timed_fed_and_on_a_kept_batch(data, monkeypatch):
    workload = shrunk(WorkloadName.CAMERA_ZSTD)
    monkeypatch.setattr(sys.modules[bench.__module__], "workload_of", lambda *_: workload)
    finished = call_damacy("bench", "--step", "--seconds", 0.01, "--data", data)
    assert finished.returncode == 0, finished.stderr
    row = re.search(r"camera-zstd +(\d+) +([\d.]+) +-?[\d.]+%", finished.stdout)
    assert int(row[1]) == (1 << 19) // math.prod(workload.crop_shape)
    assert float(row[2]) > 0


def test_sweep_refuses_a_pattern_that_matches_nothing():
    assert "{raw,zstd," in error_of(call_damacy("bench", "--cell", "brotli"))


def test_incomplete_data_is_written_again_around_other_files(tmp_path):
    workload = shrunk(WorkloadName.CAMERA_ZSTD)
    datasets.write(tmp_path, workload)
    assert not datasets.is_missing(tmp_path, workload)
    assert datasets.is_missing(tmp_path, dataclasses.replace(workload, content="sparse"))

    array = datasets.array_paths(tmp_path, workload)[0]
    expected = zarr.open_array(array)[...]
    (array / "notes.txt").write_text("mine")
    os.truncate(array / "c/0/0/0", 10)
    assert datasets.is_missing(tmp_path, workload)
    datasets.write(tmp_path, workload)
    assert not datasets.is_missing(tmp_path, workload)
    np.testing.assert_array_equal(zarr.open_array(array)[...], expected)
    assert (array / "notes.txt").read_text() == "mine"


def test_bench_refuses_a_folder_that_it_did_not_write(tmp_path):
    theirs = datasets.array_paths(tmp_path, RAW)[0]
    theirs.mkdir(parents=True)
    assert "did not write" in error_of(call_damacy(*QUICK, "--data", tmp_path))
    assert set(tmp_path.rglob("*")) == {theirs, theirs.parent}


def test_bench_refuses_data_that_the_disk_cannot_hold(tmp_path):
    with pytest.raises(CommandError, match="--data"):
        datasets.check_room(tmp_path / "new", [dataclasses.replace(RAW, n_arrays=10**12)])


def test_a_subprocess_that_dies_is_an_error():
    with pytest.raises(CommandError, match="status 3"):
        call_isolated(os._exit, 3)


def test_an_error_in_a_subprocess_keeps_its_message(tmp_path):
    with pytest.raises(CommandError, match=r"No such file.*absent"):
        call_isolated(os.listdir, tmp_path / "absent")
