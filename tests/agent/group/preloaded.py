"""What the process that ranks are forked from has loaded. None of it starts a thread."""

import importlib

import botocore.session  # noqa: F401
import ranks  # noqa: F401

from damacy.agent.nixl import capi

MODULES = """engine.engine cpu.device feed sharing plugins.node plugins.posix plugins.s3
    training.binding training.crawl training.steps"""

for module in MODULES.split():
    importlib.import_module(f"damacy.{module}")
capi.library()
