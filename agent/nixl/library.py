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
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from damacy.agent.errors import BackendUnavailable, NixlStatus, nixl_error
from damacy.agent.errors import NixlError as NixlError

_C_API = "libnixl_capi.so"
_UCX_WARNING = "NIXL_UCX_WARNING_TIMEOUT"
_import_lock = threading.Lock()
_environment_lock = threading.Lock()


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
            with environment(_log_level()):
                module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
        except ImportError as error:
            raise BackendUnavailable(
                f"{variant} is installed but does not load: {error}"
            ) from error
        sys.modules[name] = module
        return module
    raise BackendUnavailable("NIXL is not installed; run: pip install --no-deps 'nixl-cu12>=1.5'")


def _log_level() -> dict[str, str]:
    """NIXL reads it once, as it loads. By default it prints each failed request, retried or not."""
    if os.environ.get("NIXL_LOG_LEVEL"):
        return {}
    return {"NIXL_LOG_LEVEL": "WARN" if os.environ.get(_UCX_WARNING) else "FATAL"}


def ucx_warning_timeout_s() -> float:
    """How long a UCX transfer may stay in progress before that is worth a warning."""
    text = os.environ.get(_UCX_WARNING, "").strip() or "5000"
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise BackendUnavailable(f"{_UCX_WARNING} must be a number of milliseconds, not {text!r}")
    return int(text) / 1000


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


def plugin_path(name: str) -> Path | None:
    """Where NIXL looks for a plugin. None for a build of NIXL whose place is unknown."""
    library = Path(c_api_path())
    folder = os.environ.get("NIXL_PLUGIN_DIR")
    if folder is None and not library.is_absolute():
        return None
    return Path(library.parent / "plugins" if folder is None else folder, f"libplugin_{name}.so")


def load_plugin(name: str) -> None:
    """Raises NixlError with the reason, where NIXL would fail without one."""
    plugin = plugin_path(name)
    if not plugin or not os.path.exists(plugin):  # it may be built in
        return
    if name == "OBJ":  # a conda environment may have what it needs, off the search path
        with suppress(OSError):
            ctypes.CDLL(f"{sys.prefix}/lib/libcuobjclient.so.1")
    try:
        ctypes.CDLL(os.path.abspath(plugin))
    except OSError as error:
        cause = f"its plugin does not load: {error}"
        raise nixl_error(NixlStatus.NOT_FOUND, name, "start", cause) from None


def start_failure(status: NixlStatus | Exception, name: str) -> NixlError:
    """For a backend that NIXL would not create."""
    plugin = plugin_path(name)
    if not plugin or os.path.exists(plugin):
        return nixl_error(status, name, "start", "run `damacy doctor` to see NIXL's reason")
    if (folder := os.environ.get("NIXL_PLUGIN_DIR")) is None:
        cause = f"there is no {plugin}; install NIXL again"
    else:
        cause = f"NIXL_PLUGIN_DIR={folder!r} holds no {plugin.name}; correct it, or unset it"
    return nixl_error(NixlStatus.NOT_FOUND, name, "start", cause)


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """For settings that a plugin takes only from the environment, when it starts.

    They are not put in `os.environ`, where the program's own clients would find them.
    """
    with _environment_lock if variables else nullcontext():
        try:
            for name, value in variables.items():
                if value is None:
                    os.unsetenv(name)
                else:
                    os.putenv(name, value)
            yield
        finally:
            for name in variables:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)
