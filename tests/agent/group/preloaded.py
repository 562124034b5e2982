"""What the process that ranks are forked from has loaded. None of it starts a thread."""

# ruff: noqa: F401

import botocore.session
import ranks

import damacy.devices.cpu.device
import damacy.engine.engine
import damacy.engine.feed
import damacy.engine.sharing
import damacy.hierarchy.crawl
import damacy.plugins.cluster.etcd
import damacy.plugins.cluster.node
import damacy.plugins.cluster.ucx
import damacy.plugins.files.posix
import damacy.plugins.objects.s3
import damacy.training.binding
import damacy.training.steps
from damacy.agent.nixl import capi

capi.library()
