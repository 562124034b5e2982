"""The storage backends. Each is imported when a URI first needs it."""

from __future__ import annotations

from damacy.agent import Backend, BackendUnavailable, Settings

__all__ = ["select_backend"]


def select_backend(scheme: str, settings: Settings) -> type[Backend]:
    if not scheme:
        from damacy.plugins.posix import Posix

        return Posix
    raise BackendUnavailable(f"{scheme}:// URIs are not supported; give a path or a file:// URI")
