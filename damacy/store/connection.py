"""Opens storage for a few requests, outside an engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from damacy.agent import Agent, Settings
from damacy.config import LatencyModel
from damacy.diagnostics.stats import Recorder
from damacy.plugins import select_backend
from damacy.plugins.objects.options import StorageOptions
from damacy.store.requests import Requests

CONCURRENCY = 32


@contextmanager
def open_requests(options: Mapping[str, object] | None) -> Iterator[Requests]:
    with Agent(select_backend, Settings(storage_options=StorageOptions(options or {}))) as agent:
        requests = Requests(agent, CONCURRENCY, Recorder(), LatencyModel())
        try:
            yield requests
        finally:
            requests.stop()
