"""The build of the compiled modules, in a copy of the checkout."""

import ast
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import damacy
from damacy.fresh_build import is_fresh

ROOT = Path(__file__).parent.parent
STUBS = sorted(
    stub.relative_to(ROOT)
    for folder in ("damacy", "agent", "plugins")
    for stub in (ROOT / folder).rglob("compiled.pyi")
)
in_a_checkout = pytest.mark.skipif(Path(damacy.__file__).parents[1] != ROOT, reason="a wheel")


@pytest.fixture
def checkout(tmp_path):
    for name in "agent", "plugins", "damacy":
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=ignored)
    (tmp_path / "build").mkdir()
    for name in "setup.py", "pyproject.toml", "README.md", "build/compiled.json":
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def python_in(folder, script, **variables):
    environment = os.environ | {"PYTHONPATH": str(folder)} | variables
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@in_a_checkout
def test_an_edited_constant_reaches_compiled_code_at_the_next_import(checkout):
    assert is_fresh(checkout)
    untouched = (checkout / "damacy/plan/compiled.abi3.so").read_bytes()
    messages = checkout / "agent/group/messages.py"
    messages.write_text(messages.read_text().replace("NOBODY = -1", "NOBODY = -7"))
    script = (
        "import numpy as np; from damacy.agent.group.compiled import owners_of;"
        "row = np.zeros((1, 4), np.int64); print(*owners_of(row, 1, np.array([-1]), row))"
    )
    finished = python_in(checkout, script, CFLAGS="-O0")
    assert finished.stdout == "-7\n", finished.stderr
    assert is_fresh(checkout)
    assert (checkout / "damacy/plan/compiled.abi3.so").read_bytes() == untouched


@in_a_checkout
def test_a_missing_compiler_gets_a_message_that_says_what_to_install(checkout):
    (checkout / "damacy/devices/cuda/compiled.abi3.so").unlink()
    finished = python_in(checkout, "import damacy", CC="no-such-compiler")
    assert finished.returncode == 1
    assert "there is no no-such-compiler" in finished.stderr
    assert "apt install gcc python3-dev" in finished.stderr


@pytest.mark.parametrize("stub", STUBS, ids=str)
def test_a_stub_has_the_parameters_of_the_sources(stub):
    def parameters(paths):
        nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
        functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
        return {(each.name, *(arg.arg for arg in each.args.args)) for each in functions}

    declared = parameters([ROOT / stub])
    assert declared
    assert declared <= parameters((ROOT / stub).with_suffix("").glob("*.py"))
    name = ".".join(stub.with_suffix("").parts).removeprefix("damacy.")
    assert importlib.import_module(f"damacy.{name}").__file__.endswith(".abi3.so")
