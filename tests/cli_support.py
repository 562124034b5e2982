import dataclasses
import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

import damacy
from damacy.cli import main
from damacy.cli.bench.workloads import Size, workload_of

COMMAND = [sys.executable, "-m", "damacy"]


def _without_colour():
    forcing_colour = ("FORCE_COLOR", "TTY_COMPATIBLE", "PY_COLORS", "GITHUB_ACTIONS")
    return {name: value for name, value in os.environ.items() if name not in forcing_colour}


def environment(**variables):
    """The subprocess imports the damacy under test, installed or not, and the tests' helpers."""
    roots = Path(damacy.__file__).parents[1], Path(__file__).parent
    paths = [*map(str, roots), os.environ.get("PYTHONPATH")]
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}
    return _without_colour() | {name: str(value) for name, value in changes.items()}


def run_damacy(*arguments, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
    )


def call_damacy(*arguments):
    """As `run_damacy`, but in this process, which spares seconds of imports."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        mock.patch.object(sys, "argv", ["damacy", *map(str, arguments)]),
        mock.patch.dict(os.environ, _without_colour(), clear=True),
        mock.patch("signal.signal"),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    status = ended.value.code or 0
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def error_of(finished):
    """The message of a run that failed cleanly."""
    assert finished.returncode == 1, finished.stderr
    assert "Traceback" not in finished.stderr
    assert finished.stderr.count("Error: ") == 1, finished.stderr
    return finished.stderr.partition("Error: ")[2]


def shrunk(name):
    """A benchmark's workload, with arrays of one chunk."""
    workload = workload_of(name, Size.SMALL)
    layout = workload.layout
    shape = layout.chunk
    layout = dataclasses.replace(layout, shape=shape, shard=layout.shard and shape)
    crop = tuple(min(extent, 8) for extent in shape)
    return dataclasses.replace(workload, layout=layout, n_arrays=3, crop_shape=crop, batch_size=2)
