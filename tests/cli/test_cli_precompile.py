import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

from cli_support import call_damacy, error_of

import damacy

precompile = importlib.import_module("damacy.cli.precompile")  # the package has a function too


def test_loads_every_module_with_compiled_code(monkeypatch):
    loaded = set()
    monkeypatch.setattr(precompile, "importlib", SimpleNamespace(import_module=loaded.add))
    finished = call_damacy("precompile")
    assert (finished.returncode, "is kept in" in finished.stdout) == (0, True)
    package = Path(damacy.__file__).parent
    compiling = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for folder in (package, package / "agent", package / "plugins")  # rglob follows no link
        for path in folder.rglob("*.py")
        if "damacy.agent.arrays import" in path.read_text()
    }
    assert {"damacy.training.expand", "damacy.plugins.ucx"} < compiling <= loaded


def test_fails_where_nothing_can_be_kept(monkeypatch):
    uncached = SimpleNamespace(read_ranges=SimpleNamespace(stats=SimpleNamespace(cache_path=None)))
    monkeypatch.setitem(sys.modules, "damacy.plugins.files.capi", uncached)
    assert "set NUMBA_CACHE_DIR" in error_of(call_damacy("precompile"))
