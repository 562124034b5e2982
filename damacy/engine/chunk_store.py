"""Puts an engine's chunk store together: its ring, and the tiers that the Config asks for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from damacy.agent import Agent, Blob, Region, Transfer
from damacy.agent.arrays import Ints, Ints2
from damacy.agent.chunks.memory_cache import MemoryCache
from damacy.agent.chunks.pieces import Blobs, Reads
from damacy.agent.chunks.store import ChunkStore
from damacy.agent.chunks.tiers import MemoryTier
from damacy.agent.fair_share import memory_limit, memory_share
from damacy.agent.thread_limits import spare_bytes
from damacy.config import Config
from damacy.devices.interface import RING_WAVES, Device
from damacy.engine.disk_tier import disk_tier
from damacy.errors import OutOfMemory
from damacy.plan.compiled import header_reads
from damacy.plan.tables import Chunks
from damacy.store.catalog.files import ChunkFile, FileKey

if TYPE_CHECKING:
    from damacy.engine.sharing import Sharing

# A run of reads comes back only with its last wave, and gaps stay between runs. Without room for
# that, the readers of files idled a sixth of the time on an H200 with 16 cores.
_RING_SLACK = 1.5
_LEAST_RING_BYTES = 16 << 20
_MOST_RING_BYTES = 4 << 30  # 100 Gbit/s for a third of a second
_SHARES_OF_MEMORY = 8  # of which the ring may take one, since it cannot be swapped out


def open_chunk_store(
    config: Config, agent: Agent, device: Device, sharing: Sharing | None
) -> ChunkStore:
    tiers = disk_tier(config, agent)
    most = config.max_read_ahead_bytes or _default_ring_bound()
    if direct := device.direct:
        first_block, twin = direct.host, direct.region
    else:
        nbytes = (config.host_buffer_waves or RING_WAVES) * device.limits.input_bytes
        nbytes = int(nbytes * _RING_SLACK)
        first_block, twin = allocate(device, min(nbytes, most), "max_read_ahead_bytes"), None

    memory: MemoryTier | None = None
    if sharing:
        memory = sharing.node
        if sharing.peers:
            tiers.append(sharing.peers)
    elif config.host_cache_bytes:
        region = allocate(device, config.host_cache_bytes, "host_cache_bytes")
        memory = MemoryCache(agent.register(region))
    return ChunkStore(agent, first_block, partial(another_block, device), most, memory, tiers, twin)


def _default_ring_bound() -> int:
    usable = min(memory_share(), 2 * spare_bytes())  # a mapping counts for `ulimit -v` unused
    return int(max(min(usable / _SHARES_OF_MEMORY, _MOST_RING_BYTES), _LEAST_RING_BYTES))


def allocate(device: Device, nbytes: int, setting: str) -> Region:
    """Allocate pinned memory for a new engine, or raise OutOfMemory, which names the setting."""
    if device.label != "cpu" and nbytes > (limit := memory_limit()):  # the kernel would kill us
        raise OutOfMemory(
            f"cannot pin {nbytes} bytes of host memory, since the machine or the container has"
            f" {limit}; lower {setting}",
            "create",
        )
    try:
        return device.allocate_pinned(nbytes)
    except (OSError, OverflowError, OutOfMemory) as error:
        raise OutOfMemory(
            f"cannot allocate host memory ({error}); lower {setting}", "create"
        ) from error


def read_headers(
    store: ChunkStore,
    sharing: Sharing | None,
    keys: Sequence[FileKey],
    files: Sequence[ChunkFile],
    chunks: Chunks,
    blobs: Sequence[Blob],
    ranges: Ints2,
    rows: Ints,
    region: Region,
) -> Transfer:
    """Read blosc headers through the tiers, or each rank and job would ask storage for each."""
    collections = sharing.collections(keys, blobs, unless_direct=True) if sharing else ()
    source = Blobs(blobs, [file.cached_as for file in files], collections)
    reads = Reads(source, header_reads(chunks, rows, ranges), region)
    if sharing and sharing.node:
        reads = reads.take(sharing.node.copy(reads, store.read))
    return store.read(reads)


def another_block(device: Device, nbytes: int) -> Region:
    try:
        return device.allocate_pinned(nbytes)
    except (OSError, OutOfMemory) as error:
        raise MemoryError(str(error)) from error
