import os
import subprocess
import sys
from pathlib import Path

import damacy

COMMAND = [sys.executable, "-m", "damacy"]


def environment(**variables):
    """The subprocess imports the damacy under test, installed or not."""
    paths = [str(Path(damacy.__file__).parent.parent), os.environ.get("PYTHONPATH")]
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}
    forcing_colour = ("FORCE_COLOR", "TTY_COMPATIBLE", "PY_COLORS", "GITHUB_ACTIONS")
    inherited = {name: value for name, value in os.environ.items() if name not in forcing_colour}
    return inherited | {name: str(value) for name, value in changes.items()}


def run_damacy(*arguments, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
    )


def error_of(finished):
    """The message of a run that failed cleanly."""
    assert finished.returncode == 1, finished.stderr
    assert "Traceback" not in finished.stderr
    assert finished.stderr.count("Error: ") == 1, finished.stderr
    return finished.stderr.partition("Error: ")[2]
