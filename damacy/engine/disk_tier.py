"""Opens the disk cache that a Config asks for: for an engine, or for a rank's peers."""

from __future__ import annotations

import errno
import os

from damacy.agent import Agent, BackendUnavailable
from damacy.agent.chunks.tiers import Tier
from damacy.config import Config
from damacy.diagnostics.log import log
from damacy.errors import InvalidArgument
from damacy.plugins.disk.tier import DiskTier


def disk_tier(config: Config, agent: Agent) -> list[Tier]:
    if not config.disk_cache:
        return []
    folder = os.fspath(config.disk_cache)
    try:
        return [DiskTier(folder, config.disk_cache_bytes, agent)]
    except BackendUnavailable as error:
        raise InvalidArgument(str(error), "create") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            log.warning("going on without the disk cache in %r: %s", folder, error.strerror)
            return []
        raise InvalidArgument(
            f"disk_cache cannot be kept in {folder} ({error}); give a folder that you may write to",
            "create",
        ) from None
