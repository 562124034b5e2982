"""In a checkout, importing this builds the compiled modules again if their sources have changed."""

from __future__ import annotations

import fcntl
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

_ROOT = Path(__file__).parent.parent


def is_fresh(root: Path) -> bool:
    """Whether the sources and the results are those of the last build, as setup.py noted them."""
    try:
        noted = json.loads((root / "build/compiled.json").read_bytes())
        return all(zlib.crc32((root / path).read_bytes()) == noted[path] for path in noted)
    except (OSError, ValueError):
        return False


def build(root: Path) -> None:
    if not os.access(root, os.W_OK):
        raise ImportError(
            f"the compiled code in {root} is out of date, and that folder is read-only; as its"
            " owner, run `python setup.py build_ext --inplace` there"
        )
    (root / "build").mkdir(exist_ok=True)
    with (root / "build/lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of a job start together
        if is_fresh(root):
            return
        print(f"damacy: compiling what has changed in {root}", file=sys.stderr, flush=True)
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if result.returncode:
        raise ImportError(
            f"{result.stderr}\nThe compiled code in {root} is out of date, and does not build. Mend"
            " what is named above; the tools come with `pip install cython setuptools`"
        )


# A wheel holds no sources of compiled code.
if (_ROOT / "damacy/agent/compiled").is_dir() and not is_fresh(_ROOT):
    build(_ROOT)
