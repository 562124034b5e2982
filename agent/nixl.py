"""NIXL itself: finding its libraries, and starting its plugins."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from damacy.agent.errors import AgentError, BackendUnavailable

_C_API = "libnixl_capi.so"
_import_lock = threading.Lock()
_environment_lock = threading.Lock()


class NixlError(AgentError):
    """NIXL failed a call. It does not say which range was at fault."""


def bindings() -> Any:
    """The bindings of one CUDA variant; two cannot share a process."""
    with _import_lock:
        return _import_bindings()


@functools.cache
def _import_bindings() -> Any:
    for variant in _variants_by_preference():
        name = f"{variant}._bindings"
        if name in sys.modules:
            return sys.modules[name]
        package = importlib.util.find_spec(variant)
        if package is None:
            continue
        # The package's own __init__ is skipped: it calls logging.config.dictConfig, which closes
        # every log handler of the user's program.
        spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
        if spec is None or spec.loader is None:
            continue
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except ImportError as error:
            raise BackendUnavailable(
                f"{variant} is installed but does not load: {error}"
            ) from error
        sys.modules[name] = module
        return module
    raise BackendUnavailable("NIXL is not installed; run: pip install --no-deps 'nixl-cu12>=1.5'")


def _variants_by_preference() -> list[str]:
    variants = ["nixl_cu12", "nixl_cu13"]  # the S3 plugin of cu13 needs a library that PyPI lacks
    if cupy := sys.modules.get("cupy"):
        matching = f"nixl_cu{cupy.cuda.driver.get_build_version() // 1000}"
        variants.sort(key=lambda variant: variant != matching)
    return sorted(variants, key=lambda variant: f"{variant}._bindings" not in sys.modules)


def c_api_path() -> str:
    """NIXL's C library, of the same variant. Through it, the caller decides about the GIL."""
    package = Path(bindings().__file__).parent
    bundled = package.with_name(f".{package.name}.mesonpy.libs") / _C_API
    return str(bundled) if bundled.exists() else _C_API


def load_plugin(name: str) -> None:
    """Raises NixlError with the reason, where NIXL would print an error that gives none."""
    plugin = Path(c_api_path()).parent / "plugins" / f"libplugin_{name}.so"
    if not plugin.is_absolute() or not plugin.exists() or os.environ.get("NIXL_PLUGIN_DIR"):
        return
    ctypes.CDLL(c_api_path())
    if name == "OBJ":  # a conda environment may have what it needs, off the search path
        with suppress(OSError):
            ctypes.CDLL(f"{sys.prefix}/lib/libcuobjclient.so.1")
    try:
        ctypes.CDLL(str(plugin))
    except OSError as error:
        raise NixlError(str(error)) from None


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """For settings that a plugin takes only from the environment, when it starts.

    They are not put in `os.environ`, where the program's own clients would find them.
    """
    with _environment_lock:
        try:
            for name, value in variables.items():
                os.putenv(name, value)
            yield
        finally:
            for name in variables:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)
