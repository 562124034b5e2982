"""damacy precompile: compile now what a first run would, as when an image is built."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

import damacy
from damacy.cli.terminal import CommandError, print_line, spinner

_LEFT_OUT = {"damacy.__main__", "damacy.cli"}  # which hold no compiled code


def precompile() -> None:
    """Compile all code for the CPU, so that no later run has to. It needs no GPU and no data.

    For an image, run it as the user and with the NUMBA_CACHE_DIR that the image runs with.
    """
    with spinner("Compiling, which takes a few minutes the first time"):
        place = cache_place()
        if not place:
            raise CommandError(
                "compiled code cannot be kept; set NUMBA_CACHE_DIR to a writable folder"
            )
        for name in _modules(Path(damacy.__file__).parent, "damacy."):
            importlib.import_module(name)  # each compiles as it loads
    print_line(f"Compiled code is kept in {place}")


def cache_place() -> str | None:
    """Where Numba keeps compiled code, in words."""
    from damacy.plugins.files.capi import read_ranges

    if not (folder := read_ranges.stats.cache_path):  # type: ignore[attr-defined]
        return None
    return "the package" if folder.endswith("__pycache__") else str(Path(folder).parent)


def _modules(folder: Path, prefix: str) -> Iterator[str]:
    for module in pkgutil.iter_modules([str(folder)], prefix):
        if module.name not in _LEFT_OUT:
            yield module.name
            if module.ispkg:
                yield from _modules(folder / module.name.removeprefix(prefix), f"{module.name}.")
