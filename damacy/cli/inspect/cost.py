"""Estimates what random crops of an array cost, from the pipeline's own plans for some.

Planning reads shard indexes, file sizes and blosc headers, but no chunk's data.
"""

from __future__ import annotations

import copy
import itertools
import math
from dataclasses import dataclass

import numpy as np

from damacy.agent.compiled import lay_out, merge_reads, total_length
from damacy.cli.crops import CropStream, Shape
from damacy.cli.inspect.chunk_shape import chunks_touched
from damacy.cli.inspect.decoders import GpuChoice
from damacy.config import Config
from damacy.diagnostics.stats import Recorder
from damacy.dtype import Dtype
from damacy.engine.feed import Feed
from damacy.engine.planner import PlannedBatch, Planner
from damacy.formats.metadata import ArrayMetadata, Compression
from damacy.plan.compiled import choose_ranges
from damacy.plan.decoding import Decoding, host_decoding
from damacy.plan.tables import Chunks, Limits, Plan, Route
from damacy.sample import Sample
from damacy.store.catalog.catalog import Catalog
from damacy.store.catalog.files import ChunkFile
from damacy.store.catalog.layouts import LayoutReader
from damacy.store.requests import Requests

_MAX_CROPS = 32
_CHUNKS_TO_SAMPLE = 1024  # each may take a request
_AMPLE = 1 << 60
_LIMITS = Limits(
    input_bytes=_AMPLE,
    work_bytes=_AMPLE,
    chunks=_AMPLE,
    lone_input_bytes=_AMPLE,
    lone_decoded_bytes=_AMPLE,
    lone_total_bytes=_AMPLE,
)
_BATCH_SIZES = 1, 8, 64


@dataclass(frozen=True)
class Cost:
    read: float  # bytes per byte wanted, in the array's own type
    decoded: float
    absent: float  # shares of the chunks touched
    on_host: dict[int, float]  # beside a GPU, by the size of a batch


def sample_crops(uri: str, metadata: ArrayMetadata, crop: Shape) -> list[Sample]:
    affordable = _CHUNKS_TO_SAMPLE / chunks_touched(metadata.shape, metadata.chunk_shape, crop)
    stream = CropStream([uri], metadata.shape, crop, min(math.ceil(affordable), _MAX_CROPS))
    return list(itertools.starmap(Sample, stream.batch(0)))


class Estimator:
    def __init__(self, requests: Requests) -> None:
        config, recorder = Config(samples_per_batch=1, sample_shape=(1,)), Recorder()
        self._agent = requests.agent
        catalog = Catalog(requests, config, recorder, threads=1)
        self._planner = Planner(catalog, requests.agent, _LIMITS, host_decoding(), 1, recorder)
        self._layouts = LayoutReader(requests.agent, 1)

    def cost(self, uri: str, metadata: ArrayMetadata, crop: Shape) -> Cost:
        """Each crop is planned alone: in a large dataset, those of a batch seldom share a chunk."""
        feed = Feed(1, crop, Dtype.coerce(metadata.dtype))
        batches = []
        for sample in sample_crops(uri, metadata, crop):
            feed.add(sample, "inspect")
            batches.append(self._planner.plan(feed.take_request()))
        wanted = sum(batch.request.nbytes for batch in batches)
        read = sum(map(self._bytes_read, batches))
        plans = [self._with_headers(batch) for batch in batches]
        chunks = np.concatenate([_as_decoded(plan, host_decoding()) for plan, _ in plans])
        if (
            metadata.encoding.compression is Compression.NONE
            and not metadata.encoding.shuffle_bytes
        ):
            chunks["decoded_bytes"] = 0
        decoded = chunks["decoded_bytes"].clip(max=batches[0].arrays[0].chunk_bytes)  # unpadded
        return Cost(
            read=read / wanted,
            decoded=int(decoded.sum()) / wanted,
            absent=float(np.mean(chunks["route"] == Route.ABSENT)),
            on_host={size: _host_share([plan for plan, _ in plans], size) for size in _BATCH_SIZES},
        )

    def _bytes_read(self, batch: PlannedBatch) -> int:
        """With the gaps that merged reads span."""
        _, table, parts, _ = batch.pieces
        _, reads, _ = lay_out(table, parts, 0, len(table), np.empty(0, np.int64), False)
        return total_length(merge_reads(reads, self._agent.settings.max_read_bytes)[0])

    def _with_headers(self, batch: PlannedBatch) -> tuple[Plan, list[ChunkFile]]:
        """A blosc chunk that is fetched whole may still be decoded in part.

        The files hold the layouts. They are copies, or later plans would find layouts that a
        pipeline never asks for.
        """
        plan = batch.plan._replace(chunks=batch.plan.chunks.copy())
        files = [ChunkFile(f.uri, f.extent, copy.copy(f.index)) for f in batch.files]
        if batch.arrays[0].is_blosc:
            whole = np.flatnonzero(plan.chunks["route"] == Route.WHOLE)
            for _ in self._layouts.attach(plan.arrays, plan.chunks, whole, files):
                pass
        return plan, files


def _as_decoded(plan: Plan, decoding: Decoding) -> Chunks:
    chunks = plan.chunks.copy()
    for need in "n_ranges", "n_streams", "fetched_bytes", "decoded_bytes", "host_bytes":
        chunks[need] = 0
    choose_ranges(plan.arrays, chunks, plan.placements, plan.axes, _LIMITS, decoding, 1)
    return chunks


def _host_share(plans: list[Plan], batch_size: int) -> float:
    """Each plan is of one crop."""
    choice = GpuChoice(batch_size)
    chunks = np.concatenate([_as_decoded(plan, choice.decoding) for plan in plans])
    on_host = np.count_nonzero(chunks["host_bytes"]) + choice.chunks_on_host
    return float(on_host) / max(int(np.count_nonzero(chunks["n_ranges"])), 1)
