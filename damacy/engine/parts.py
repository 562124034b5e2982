"""Builds what an engine's stages work with, and stops it again."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import partial

from damacy.agent import Agent, BackendUnavailable
from damacy.agent.agent import CLOSE_TIMEOUT_S
from damacy.agent.cache import ChunkCache
from damacy.agent.fair_share import core_share
from damacy.agent.workers import Workers
from damacy.config import Config
from damacy.devices.interface import Device
from damacy.diagnostics.replay.record import with_record
from damacy.diagnostics.stats import Recorder
from damacy.diagnostics.window import Setup
from damacy.engine.agent_settings import agent_settings
from damacy.engine.chunk_store import open_chunk_store, read_headers
from damacy.engine.doubts import Doubts
from damacy.engine.host_stage import HostStage
from damacy.engine.packer import Packer
from damacy.engine.planner import Planner
from damacy.engine.prepare import Preparer
from damacy.engine.read_ahead import ReadAhead
from damacy.engine.slots import Slots
from damacy.errors import InvalidArgument
from damacy.plugins import select_backend
from damacy.store.catalog.catalog import Catalog
from damacy.store.requests import Requests

_PLANNERS = 4
_METADATA_CONCURRENCY = 32


class EngineParts:
    """The agent, the stores, and the worker of each stage."""

    def __init__(self, config: Config, device: Device, recorder: Recorder) -> None:
        self._device, cpus = device, device.cpus
        self._agent = _start_agent(config, device)
        self.sharing = None
        if config.group:
            from damacy.engine.sharing import Sharing  # loads more compiled code

            self.sharing = Sharing(config, self._agent, device)
        sharing = self.sharing
        try:
            self.store = open_chunk_store(config, self._agent, device, sharing)
            self.packer = Packer(device)
        except BaseException:
            if sharing:
                sharing.close(time.monotonic(), reads_ended=True)
            self._agent.close()
            device.close(time.monotonic() + CLOSE_TIMEOUT_S)
            raise
        self.gpu_cache = ChunkCache(device.gpu_cache) if device.gpu_cache else None
        # After what may fail, which frees them.
        self.slots = Slots(device.slots, device.budget, device.label == "cpu")
        self.read_ahead = ReadAhead(config, self.slots, self.store.ring.most_bytes)
        concurrency = config.metadata_io_concurrency or _METADATA_CONCURRENCY
        recorder.setup = Setup(
            on_gpu=device.label != "cpu",
            host_cache_bytes=config.host_cache_bytes,
            gpu_cache_bytes=config.gpu_cache_bytes,
            metadata_io_concurrency=concurrency,
            pop_timeout_s=config.pop_timeout_s or math.inf,
        )
        recorder.count(
            gpu_bytes_committed=device.committed_bytes, read_ahead_bytes=self.store.ring.nbytes
        )
        requests = Requests(self._agent, concurrency, recorder, config.metadata_latency, cpus)
        if sharing:
            requests.mounts.on_pinned = sharing.agree_on_snapshot
        has_tiers = self.store.has_tiers or sharing
        headers = partial(read_headers, self.store, sharing) if has_tiers else None
        self.catalog = Catalog(requests, config, recorder, _PLANNERS, headers)
        self.planner = Planner(
            self.catalog,
            self._agent,
            device.limits,
            device.decoding,
            core_share(cpus),
            recorder,
            config.max_chunk_uncompressed_bytes,
            self.gpu_cache,
            sharing.collections if sharing else None,
            self.store.request_bytes if self.store.has_tiers else None,
        )
        self.with_record = partial(with_record, config, device.label, self.planner.pinned_uri)
        self.planners = Workers("plan", _PLANNERS, cpus)
        self._checksums = Workers("crc32c", core_share(cpus), cpus)
        self.host_stage = HostStage(device, recorder)
        self.doubts = Doubts(self.catalog, self.store, self.gpu_cache)
        self.preparer = Preparer(device, self.host_stage, self._checksums)

    def stop(self, deadline: float) -> bool:
        """Stop the device too. Returns whether all their threads had ended by the deadline."""
        self.packer.tables.close()
        parts = self.planners, self._checksums, self.host_stage, self.catalog, self.store
        if self.sharing:  # first, so that it takes no stopped read for a failed one
            self.sharing.stop()
        for part in *parts, self._device:
            part.stop()
        ended = [self._agent.close(deadline - time.monotonic())]
        ended += [part.join(deadline) for part in parts]
        if self.sharing:
            self.sharing.close(deadline, reads_ended=all(ended))
        return all(ended)


def _start_agent(config: Config, device: Device) -> Agent:
    settings = replace(
        agent_settings(config), cpus=device.cpus, gds=bool(device.direct), niceness=device.niceness
    )
    agent = Agent(select_backend, settings)
    if device.direct:
        try:
            agent.backend("/")
        except BackendUnavailable as error:
            agent.close()
            device.close(time.monotonic() + CLOSE_TIMEOUT_S)
            raise InvalidArgument(f"{error}, or set enable_gds=False", "create") from None
    return agent
