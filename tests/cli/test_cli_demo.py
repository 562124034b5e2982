import math
import re
import signal
import subprocess

import numpy as np
import pytest
import zarr
from cli_support import COMMAND, call_damacy, environment, error_of

from damacy.cli.consumer import HostConsumer
from damacy.cli.crops import CropStream, SpotCheck, as_slices, choose_crop
from damacy.cli.demo import choose_batch_size, demo
from damacy.cli.terminal import CommandError


def write(path, values, **settings):
    zarr.create_array(path, data=values, **settings)
    return str(path)


def run_demo(*arguments):
    return call_damacy("demo", "--seconds", 0.05, *arguments)


def test_demo_streams_an_example_and_removes_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    finished = run_demo()
    assert finished.returncode == 0, finished.stderr
    assert re.search(r"Device +(the CPU|GPU \d)", finished.stdout)
    assert re.search(r"Checked +[1-9]\d* crops", finished.stdout)
    assert re.search(r"Rate +[\d,]+ crops/s", finished.stdout)
    assert not list(tmp_path.glob("damacy-*"))


@pytest.mark.parametrize(
    "values",
    [
        np.array([True]),
        np.arange(100, dtype=np.uint64) + np.uint64(2**63),
        np.where(np.eye(20), np.nan, 1.5).astype(np.float16),
        np.arange(900).reshape(20, 15, 3).astype(np.uint8),
        np.arange(4096, dtype=np.float32).reshape(1, 2, 8, 16, 16),
    ],
    ids=lambda values: f"{values.dtype}-rank{values.ndim}",
)
def test_demo_streams_any_rank_and_type(tmp_path, capsys, values):
    demo(write(tmp_path / "a", values), seconds=0.01)
    assert "all equal what zarr-python reads" in capsys.readouterr().out


def test_demo_streams_another_writers_array(corpus):
    finished = run_demo(corpus / "zarr-java/ome/v0.5/0")
    assert finished.returncode == 0, finished.stderr
    assert "all equal what zarr-python reads" in finished.stdout


@pytest.mark.parametrize(
    "shape", [(1,), (10**12,), (5, 5), (4000, 4000, 3), (100, 3, 50, 2048, 2048), (2,) * 12]
)
def test_the_crop_fits_the_array_and_stays_small(shape):
    crop = choose_crop(shape)
    assert all(1 <= side <= extent for side, extent in zip(crop, shape, strict=True))
    assert math.prod(crop) <= 2**20


def test_coarse_chunks_get_smaller_batches():
    assert choose_batch_size((64, 64, 64), (32, 64, 64), 2) > 1
    assert choose_batch_size((64, 64, 64), (37, 721, 1440), 4) == 1


def test_one_wrong_voxel_fails_the_check_and_nan_does_not(tmp_path):
    values = np.where(np.arange(50) % 2, np.nan, np.arange(50.0))
    stream = CropStream([write(tmp_path / "a", values)], values.shape, (10,), batch_size=3)
    check = SpotCheck(stream, HostConsumer())
    batches = [np.stack([values[as_slices(box)] for _, box in stream.batch(n)]) for n in (0, 1)]
    check.offer(0, batches[0])
    assert check.verify() == 1
    batches[1][:, 4] = -1
    check.offer(1, batches[1])
    with pytest.raises(CommandError, match="1 of 2 crops differ"):
        check.verify()


def test_a_damaged_chunk_is_one_message(tmp_path):
    uri = write(tmp_path / "a", np.arange(1000))
    (tmp_path / "a/c/0").write_bytes(b"not zstd")
    assert uri in error_of(run_demo(uri, "--device", "cpu"))


def test_a_path_is_neither_markup_nor_an_escape(tmp_path):
    uri = tmp_path / "[/bold]:smile:\x1b[2J"
    shown = r"[/bold]:smile:\x1b[2J"
    assert shown in error_of(run_demo(uri))
    finished = run_demo(write(uri, np.arange(10)))
    assert finished.returncode == 0, finished.stderr
    assert shown in finished.stdout
    assert "\x1b" not in finished.stdout + finished.stderr


def test_a_group_lists_its_arrays(tmp_path):
    zarr.create_group(tmp_path).create_array("labels/0", shape=(4,), dtype="uint8")
    assert re.search(r"is a group.* labels/0", error_of(run_demo(tmp_path)))


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [((), "u1", "nothing to crop"), ((3, 0), "u1", "nothing to crop"), ((3,), "c8", "complex64")],
)
def test_demo_refuses_what_cannot_be_cropped(tmp_path, shape, dtype, message):
    zarr.create_array(tmp_path, shape=shape, chunks=(1,) * len(shape), dtype=dtype)
    assert message in error_of(run_demo(tmp_path))


@pytest.mark.parametrize(("option", "value"), [("--device", "tpu"), ("--seconds", "nan")])
def test_a_bad_option_is_a_usage_error(option, value):
    finished = call_damacy("demo", option, value)
    assert finished.returncode == 2
    assert value in finished.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_signal_ends_the_demo_cleanly(tmp_path, number):
    # Both unwind alike, so one run with the example, which is slow to write, is enough.
    array = [write(tmp_path / "a", np.arange(100))] if number == signal.SIGINT else []
    with subprocess.Popen(
        [*COMMAND, "demo", "--seconds", "3600", *array],
        env=environment(TMPDIR=tmp_path),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert any(line.startswith("Device") for line in process.stdout)
            process.send_signal(number)
            _, stderr = process.communicate()
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert "Traceback" not in stderr
    assert not list(tmp_path.glob("damacy-*"))
