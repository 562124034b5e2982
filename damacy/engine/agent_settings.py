"""Turns a Config into the Settings of an agent: the engine's, or a rank group's."""

from __future__ import annotations

from damacy.agent import Settings
from damacy.config import Config
from damacy.plugins.objects.options import transfer_timeout


def agent_settings(config: Config) -> Settings:
    options = config.storage_options or {}
    return Settings(
        threads=config.n_io_threads,
        max_read_bytes=config.max_read_op_bytes or Settings.max_read_bytes,
        timeout_s=transfer_timeout(options),
        storage_options=options,
    )
