"""The storage backends. Each is imported when a URI first needs it."""

from __future__ import annotations

import importlib

from damacy.agent import Backend, BackendUnavailable, Settings

__all__ = ["select_backend"]

_BACKENDS = {
    "": "files.posix.Posix",
    **dict.fromkeys(("s3", "s3a"), "objects.s3.S3"),
    **dict.fromkeys(("az", "abfs", "abfss"), "objects.azure.Azure"),
    **dict.fromkeys(("gs", "gcs"), "objects.gcs.Gcs"),
    **dict.fromkeys(("http", "https"), "objects.web.Web"),
    "node": "cluster.node.NodeBackend",
}


def select_backend(scheme: str, settings: Settings) -> type[Backend]:
    """Return the built-in backend for a URI scheme. Pass this function to `Agent`.

    Args:
        scheme: Such as "s3", or "" for a path.
        settings: With `gds`, paths are read with GPUDirect Storage.

    Raises:
        BackendUnavailable: No backend has this scheme.
    """
    if scheme not in _BACKENDS:
        known = ", ".join(f"{each}://" for each in _BACKENDS if each)
        raise BackendUnavailable(
            f"{scheme}:// URIs are not supported; give a path, or one of file://, {known}"
        )
    path = "files.gds.Gds" if settings.gds and not scheme else _BACKENDS[scheme]
    module, _, name = path.rpartition(".")
    backend: type[Backend] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return backend
